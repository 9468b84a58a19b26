import pandas as pd
import pytest
from cells import Session, skip_rendering

from fedlib.experiments.profile import load_profile
from fedlib.runs.notebook import find


def test_each_dataset_has_its_own_network_training_and_seeds(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: smoke\n"
        "coverage:\n"
        "  other_data:\n"
        "    - {alphas: [0.2], seed_count: 2, training: {epochs: 7}}\n"
        "    - {alphas: [0.4], model: [cnn-wide], shared_start: true, m: 3}\n"
    )

    def listed(**given):
        jobs = find("19").listing({"profile": str(tmp_path / "mine.yaml"), **given}).jobs
        return sorted((j.alpha, j.seed, j.model[0], j.m, j.shared_start, j.epochs) for j in jobs)

    assert listed() == [
        (0.2, 0, "lenet-plain", 10, False, 7),
        (0.2, 1, "lenet-plain", 10, False, 7),
        (0.4, 0, "cnn-wide", 3, True, 200),
    ]
    assert listed(epochs=2, seeds=[5]) == [
        (0.2, 5, "lenet-plain", 10, False, 2),
        (0.4, 5, "cnn-wide", 3, True, 2),
    ]


def test_the_short_run_differs_from_papers_only_in_epochs_and_batch():
    shorts, fulls = (load_profile(name).coverage.other_data for name in ("paper-cpu", "paper"))
    changes = {"cifar10": {"epochs": 100, "batch_size": 128}, "mnist": {"epochs": 200}}
    assert [short.dataset for short in shorts] == list(changes)
    for short, full in zip(shorts, fulls, strict=True):
        longer = short.training.model_copy(update=changes[short.dataset])
        assert short.model_copy(update={"training": longer}) == full


def test_a_gain_is_a_difference_within_one_market(tmp_path, monkeypatch):
    skip_rendering(monkeypatch)
    Session(find("19"), profile="smoke", seeds=[0, 1], out=tmp_path).run()
    votes, gains = (
        pd.read_csv(tmp_path / f"tables/{id}.csv").set_index(["alpha", "seed", "method"]).value
        for id in ("coverage_other", "coverage_other_gains")
    )
    assert len(gains) == 2 * 2 * 5
    for (alpha, seed, method), gain in gains.items():
        plain = votes[alpha, seed, "Mean probability"]
        assert gain == pytest.approx(votes[alpha, seed, method] - plain, abs=1e-4)

    variants = pd.read_csv(tmp_path / "tables/coverage_other_variants.csv")
    assert len(variants) == 2 * 4
    for row in variants.itertuples():
        ahead = [
            votes[a, row.seed, row.method] - votes[a, row.seed, "Coverage"] for a in (0.1, 0.5)
        ]
        assert row.value == pytest.approx(sum(ahead) / 2, abs=1e-4)


def test_a_profile_without_other_data_saves_no_table(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: smoke\ncoverage: {other_data: []}")
    Session(find("19"), profile=str(tmp_path / "mine.yaml"), out=tmp_path / "out").run()
    assert (tmp_path / "out/manifest.json").exists()
    assert not list(tmp_path.glob("out/tables/*"))
