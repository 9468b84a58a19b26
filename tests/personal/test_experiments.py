"""Jobs, profiles, tuning and the tables."""

import re
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from click.testing import CliRunner
from pydantic import ValidationError
from torch.testing import assert_close

from fedlib.data import load_dataset
from fedlib.experiments import search, tuning
from fedlib.experiments.federations import (
    FederationCase,
    History,
    PersonalJob,
    federation_case,
    tidy,
    tuned_method,
)
from fedlib.experiments.federations.settings import PersonalSection
from fedlib.experiments.papers import published
from fedlib.experiments.profile import load_profile
from fedlib.personal import METHODS, make_method
from fedlib.runs import job as job_module
from fedlib.runs.compute import compute
from fedlib.runs.job import Workspace
from fedlib.runs.keys import job_code
from fedlib.runs.notebook import find
from fedlib.runs.profile import NAMES

ROOT = Path(__file__).parents[2]
CASE = FederationCase("digits", "overlap", 4, 0.5, "lenet", 3, 1, 8, seed=0, samples=40, train=10)


def listed(profile, *parts):
    jobs = find("09").listing({"profile": profile}).parts
    return [job for part in parts for job in jobs[part]]


def history(correct, count, **more):
    defaults = {"down": 2_000_000, "up": 0, "diverged": [], "note": None, "layers": ["fc"]}
    return History(np.array([3]), np.array([correct]), np.array(count), **defaults | more)


@pytest.mark.parametrize("killed_after", [2, 3])
def test_a_killed_job_ends_as_an_unbroken_one(tmp_path, monkeypatch, killed_after):
    monkeypatch.setattr(job_module, "CHECKPOINT_SECONDS", 0)
    job, rounds = PersonalJob(CASE, make_method("pfedla", lr=0.1), evaluations=3), []

    class Dying(Workspace):
        def checkpoint(self, state):
            super().checkpoint(state)
            if len(rounds) == killed_after:
                raise KeyboardInterrupt

    arguments = tmp_path, torch.device("cpu"), rounds.append, None
    with pytest.raises(KeyboardInterrupt):
        job.run(Dying(*arguments))
    job.run(Workspace(*arguments))
    assert len(rounds) == 3
    (unbroken,), _ = compute([job])
    for name, value in vars(job.load(tmp_path)).items():
        assert np.array_equal(value, getattr(unbroken, name)), name
    assert_close(unbroken.self_weights[-1], np.einsum("ili->il", unbroken.weights))
    assert_close(unbroken.first_weights[-1], unbroken.weights[0])


def test_a_federation_holds_each_clients_own_images_once():
    federation, dataset = CASE.federation(), load_dataset("digits")
    for own, split in zip(federation.splits, CASE.splits(), strict=True):
        assert len(own.train) == 10
        for part in ("train", "val", "test"):
            images = federation.pool.x[getattr(own, part)]
            assert torch.equal(images, dataset.images(getattr(split, part)))
    used = np.concatenate([part for split in federation.splits for part in vars(split).values()])
    assert sorted(used) == list(range(len(federation.pool.x)))


def test_the_released_manuals_method_runs_uncached_and_reduces_to_fedavg():
    cell = (ROOT / "tests" / "released" / "fedprox.py").read_text()
    scope = {"__name__": __name__}
    exec(compile(cell, "cell", "exec", dont_inherit=True), scope)
    job = PersonalJob(CASE, scope["FedProx"](lr=0.1))
    assert job.method.label == "FedProx" and not job_code(job)
    free = replace(job, method=replace(job.method, mu=0))
    (a, b), _ = compute([free, replace(job, method=make_method("fedavg", lr=job.method.lr))])
    assert np.array_equal(a.correct, b.correct) and a.up == b.up


def test_paper_holds_the_published_settings():
    jobs, rates = listed("paper", "few", "many"), {"emnist-digits": 0.005, "fashion-mnist": 0.005}
    rates |= {"cifar10": 0.01, "cifar100": 0.01}
    schedules = {(10, 1.0, 600, 10), (100, 0.1, 2500, 20)}
    sizes = dict.fromkeys(rates, (200, 70, 0.4, 30))  # these are ours, as is the dominance
    sizes |= {"cifar10": (400, 140, 0.4, 60), "cifar100": (800, 280, 0.4, 120)}
    dominance = {("cifar100", "split2"): 24}
    assert {job.case for job in jobs} == {
        FederationCase(
            *(dataset, split, clients, share, "cnn", rounds, epochs, 32, seed, *sizes[dataset]),
            dominance=dominance.get((dataset, split), 4),
        )
        for dataset in rates
        for split in ("split1", "split2")
        for clients, share, rounds, epochs in schedules
        for seed in (0, 1, 2)
    }
    for job in jobs:
        assert job.method.lr == (0.005 if job.method.label == "pFedHN" else rates[job.case.dataset])
    methods = {job.method.label: job.method for job in jobs}
    assert (methods["pFedMe"].personal_lr, methods["pFedMe"].lam) == (0.01, 15)
    assert (methods["pFedMe"].beta, methods["FedFomo"].M) == (1, 5)
    theirs = published("pfedla_table1")[["clients", "participation", "M"]]
    ours = {(j.case.clients, j.case.participation, j.method.M) for j in listed("paper", "top_m")}
    assert ours == set(theirs.itertuples(index=False, name=None))
    assert {job.case.clients for job in find("10").listing({"profile": "paper"}).jobs} == {8}


def test_paper_cpu_is_a_part_of_paper_with_the_same_client_at_both_scales(tmp_path):
    def listed(profile):
        given = {"profile": profile, "dataset": "digits", "parts": ["few", "many"]}
        return set(find("09").listing(given).jobs)

    part, whole = listed("paper-cpu"), listed("paper")
    assert {job.case for job in part} < {job.case for job in whole}
    assert {job.method.label for job in part - whole} == {"Pooled"}
    assert Counter(job.case.clients for job in part) == {10: 11 * 2 * 3, 100: 5}

    data = str(tmp_path / "data.npz")
    x = np.zeros((40_000, 4, 4), np.uint8)
    np.savez(data, x_train=x, y_train=np.arange(len(x)) % 10)
    profile = load_profile("paper-cpu")
    for setup, split in product(
        (profile.personal.few, profile.personal.many), ("split1", "split2")
    ):
        case = replace(federation_case(profile, setup, "fashion-mnist", split, 0), dataset=data)
        assert {(len(s.train), len(s.test)) for s in case.splits()} == {(70, 30)}


def test_paper_cpu_differs_from_paper_only_in_the_schedules_that_it_calls_short():
    whole = set(listed("paper", "few", "many", "top_m"))
    fewer_rounds = set()
    for job in listed("paper-cpu", "few", "many", "top_m"):
        rounds, evaluations = (600, 60) if job.case.clients == 10 else (2500, 50)
        in_full = replace(job, case=replace(job.case, rounds=rounds), evaluations=evaluations)
        if (job.case.dataset, job.case.clients) == ("cifar10", 100):
            assert (job.case.epochs, job.method.lr) == (1, 0.05)
            case, method = replace(job.case, epochs=20), replace(job.method, lr=0.01)
            in_full = replace(job, case=case, method=method)
        assert in_full in whole or job.method.label == "Pooled"
        if job.case.rounds < rounds:
            fewer_rounds.add((job.case.dataset, job.case.clients))
    assert fewer_rounds == {("cifar100", 10), ("emnist-digits", 100)}


def test_the_committed_results_profile_only_swaps_emnist_for_its_sample():
    for number in ("09", "10", "17"):
        on_sample, official = (
            find(number).listing({"profile": profile}).jobs
            for profile in (str(ROOT / "results/studies/paper-cpu-sample.yaml"), "paper-cpu")
        )
        assert {repr(job).replace("-sample", "") for job in on_sample} == set(map(repr, official))


def test_the_unknowns_are_the_candidates_that_came_nearest_to_locals_published_accuracy():
    tables = ROOT / "results/paper-cpu/tables"
    sizes = pd.read_csv(tables / "pfedla_client_size_fit.csv").query("nearest")
    (dominance,) = pd.read_csv(tables / "pfedla_dominance.csv").query("nearest").dominance
    names = {"EMNIST sample": "emnist-digits", "FashionMNIST": "fashion-mnist"}
    cases = {job.case for job in listed("paper", "few") if job.case.partition == "split2"}
    assert {(case.dataset, case.train) for case in cases} == {
        (names.get(row.dataset, row.dataset.lower()), row.train) for row in sizes.itertuples()
    }
    assert {case.dominance for case in cases if case.dataset == "cifar100"} == {dominance}


def test_the_recorded_validation_accuracy_is_that_of_a_run_scored_on_validation_data():
    job = PersonalJob(CASE, make_method("pfedla", lr=0.1))
    tested, validated = compute([job, replace(job, part="val")])[0]
    assert tested.validation == pytest.approx((validated.correct[-1] / validated.count).mean())


def test_the_reported_seeds_never_become_the_tuning_seeds():
    assert find("16").listing({"seeds": [0, 1]}).profile.personal.tuning.seeds == (100,)


@pytest.mark.parametrize("name", NAMES)
def test_every_method_meets_the_same_federations(name):
    profile, jobs = load_profile(name), listed(name, "few", "many")
    for dataset, own in profile.on_each_dataset().items():
        for setup in filter(None, (own.personal.few, own.personal.many)):
            cases = {}
            for job in jobs:
                if (job.case.dataset, job.case.clients) == (dataset, setup.clients):
                    by_name = setup.rounds_of.get(job.case.partition, {})
                    own_rounds = {METHODS[name]: n for name, n in by_name.items()}
                    assert job.case.rounds == own_rounds.get(type(job.method), setup.rounds)
                    case = replace(job.case, rounds=setup.rounds)
                    cases.setdefault(type(job.method), set()).add(case)
            assert set(cases) == {METHODS[name] for name in own.personal.methods_at(setup)}
            everyone = set.union(*cases.values())
            first_seed = {case for case in everyone if case.seed == 0}
            for method, met in cases.items():
                only_one = method in [METHODS[name] for name in setup.one_seed]
                assert met == (first_seed if only_one else everyone)
    assert not set(profile.seeds) & set(profile.personal.tuning.seeds)


@pytest.mark.parametrize("name", ["quick", "standard"])
def test_the_settings_are_the_winners_of_the_recorded_trials(name):
    section = load_profile(name).personal
    trials = pd.read_csv(ROOT / "results" / "studies" / f"pfedla-tuning-{name}.csv")
    assert set(trials.groupby(["scale", "method"]).size()) == {6}
    for row in trials[trials.chosen].itertuples():
        settings = {key: float(value) for key, value in re.findall(r"(\w+)=(\S+)", row.settings)}
        assert getattr(section, row.scale).tuned[row.method] == settings


def test_unpublished_settings_are_those_that_four_trials_at_the_published_rate_chose():
    trials = pd.read_csv(ROOT / "results" / "studies" / "pfedla-tuning-paper-cpu.csv")
    names = {"FashionMNIST": "fashion-mnist", "EMNIST Digits sample": "emnist-digits-sample"}
    for (label, name), own in trials.groupby(["dataset", "method"]):
        dataset = names.get(label, label.lower())
        profile = load_profile("paper-cpu").on(dataset)
        method = tuned_method(profile, profile.personal.few, dataset, name)
        ((key, value),) = profile.personal.few.tuned[name].items()
        assert own.settings[own.validation_pct.idxmax()] == f"{key}={value:g} lr={method.lr}"
        assert len(own) == 4 and own.settings.str.endswith(f" lr={method.lr}").all()

    # No result is reported on a dataset under a setting that was tuned on another.
    final = pd.read_csv(ROOT / "results/paper-cpu/tables/pfedla_final.csv").query("clients == 10")
    tuned = {METHODS[name].label: name for name in load_profile("paper").personal.few.tuned}
    reported = final[final.method.isin(tuned)].replace("EMNIST sample", "EMNIST Digits sample")
    untuned = {*zip(reported.dataset, reported.method.map(tuned), strict=True)}
    untuned -= {*zip(trials.dataset, trials.method, strict=True)}
    assert not untuned


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": ["fedprox"]}, "Unknown method 'fedprox'"),
        ({"model": "alexnet"}, "Unknown architecture"),
        ({"fixed": {"pfedme": {"lam": -1}}}, "lam is -1"),
        ({"few": {"clients": 10, "rounds": 5, "participation": 2}}, "participation"),
    ],
)
def test_bad_profile_values_are_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        PersonalSection.model_validate({"heatmap": {"clients": 8, "rounds": 1}} | changes)


def test_the_search_gives_each_method_eight_trials_on_validation_data_only():
    asked = []

    def pretend(jobs):
        """Accuracy rises with the rate, but clients diverge above 0.25."""
        asked.extend(jobs)
        rates = [job.method.lr for job in jobs]
        return [history([lr], [1], diverged=[(1, 0)] * (lr > 0.25)) for lr in rates]

    trials = tuning.tune_scale(load_profile("smoke"), "few", list(METHODS), pretend)
    for name, kind in METHODS.items():
        assert len({job.method for job in asked if type(job.method) is kind}) == 8, name
    assert {(job.part, job.case.seed) for job in asked} == {("val", 100)}
    assert {job.case.partition for job in asked} == {"split1", "split2"}
    assert 0.15 < search.best(trials, "local").settings["lr"] <= 0.25


def test_a_search_in_which_every_trial_diverges_chooses_nothing():
    def pretend(jobs):
        return [history([1], [1], diverged=[(1, 0)]) for _ in jobs]

    with pytest.raises(ValueError, match="Every trial of local diverged"):
        search.tune_methods({"local": make_method("local")}, [CASE], pretend)


def test_a_long_run_tries_gentler_hypernetwork_rates():
    def rates(rounds):
        method = make_method("pfedla")
        return [c["hyper_lr"] for c in search.spread(method, method.search_space(100, rounds))]

    assert (rates(40), rates(200)) == ([3, 15, 75, 375], [0.6, 3, 15, 75])


def test_tune_prints_a_profile_that_holds_its_choice(tmp_path):
    arguments = ["--profile", "smoke", "--scale", "few", "--method", "local"]
    result = CliRunner().invoke(tuning.tune, [*arguments, "--trials", tmp_path / "trials.csv"])
    (tmp_path / "mine.yaml").write_text(result.stdout)
    trials = pd.read_csv(tmp_path / "trials.csv")
    (winner,) = trials[trials.chosen].itertuples()
    assert winner.validation_pct == trials.validation_pct.max()
    lr = load_profile(tmp_path / "mine.yaml").personal.few.tuned["local"]["lr"]
    assert winner.settings == f"lr={lr:g}" and yaml.safe_load(result.stdout)["extends"] == "smoke"


def test_curves_and_the_final_table_agree_on_the_means():
    results = {PersonalJob(CASE, make_method("local")): history([1, 0], [1, 9], diverged=[(2, 1)])}
    assert tidy.final(results).set_index("metric").value.to_dict() == {
        **{"accuracy_pct": 50, "weighted_accuracy_pct": 10, "worst_tenth_pct": 0},
        **{"down_mb": 2, "up_mb": 0},
    }
    assert tidy.curves(results).value.tolist() == [50]
    assert tidy.caption("", results).endswith("diverged updates of clients 1.")


def test_a_caption_names_the_federations_that_have_fewer_seeds():
    def caption(*runs):
        cases = [replace(CASE, clients=clients, seed=seed) for clients, seed in runs]
        jobs = [PersonalJob(case, make_method("local")) for case in cases]
        return tidy.caption("", dict.fromkeys(jobs, history([1], [1])))

    assert caption((4, 0), (4, 1), (8, 0)).endswith("taking part. With 8 clients, only seed 0.")
    assert caption((4, 0), (4, 1), (8, 0), (8, 1)).endswith("taking part.")
    assert "only" not in caption()


def test_a_caption_names_the_method_that_has_a_schedule_of_its_own():
    rounds = {"fedbn": 20, "local": 5, "fedavg": 5}
    cases = {name: replace(CASE, rounds=n, epochs=1) for name, n in rounds.items()}
    jobs = [PersonalJob(case, make_method(name)) for name, case in cases.items()]
    assert tidy.caption("", dict.fromkeys(jobs, history([1], [1]))).endswith(
        "20 rounds of 1 epoch with 50% taking part (FedBN on Digits under overlap) or "
        "5 rounds of 1 epoch with 50% taking part (Digits)."
    )


def test_agreement_leaves_the_diagonal_out_of_the_correlation():
    distance = abs(np.subtract.outer(range(4), range(4)))
    by_distance = np.array([[0.5, 0.2, 0.1, 0.05], [0.5, 0.05, 0.1, 0.2], [0.25] * 4])
    alpha = by_distance[:, distance].transpose(1, 0, 2)
    run = history([1], [1], weights=alpha, layers=["near", "far", "flat"])
    frame = tidy.weights({PersonalJob(replace(CASE, train=None), make_method("pfedla")): run})
    assert (frame.shared_classes == 4 - abs(frame.client - frame.peer)).all()
    table = tidy.agreement(frame).pivot(index="metric", columns="layer", values="value")
    assert table.near.to_dict() == pytest.approx(
        {"rank_correlation": 1, "self_largest_pct": 100, "self_margin": 0.3, "self_weight": 0.5}
    )
    assert table.far.rank_correlation == pytest.approx(-1)
    assert np.isnan(table.flat.rank_correlation) and table.flat.self_largest_pct == 0


def test_levelling_compares_the_last_two_quarters_of_each_curve():
    curves = {"rising": [0, 0, 0, 0, 1, 3, 6, 8], "level": [9, 1, 5, 5], "too short": [1, 2, 3]}
    rows = [
        {"method": name, "round": number, "metric": "accuracy_pct", "value": value}
        for name, values in curves.items()
        for number, value in enumerate(values, 1)
    ]
    found = tidy.levelling(pd.DataFrame(rows), "gain")
    assert found.to_numpy().tolist() == [["rising", 8, "gain", 7 - 2], ["level", 4, "gain", 0]]
