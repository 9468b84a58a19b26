import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedlib.cohort import Network, Pool
from fedlib.data import load_dataset
from fedlib.errors import InputError
from fedlib.experiments.markets import MarketJob
from fedlib.experiments.markets import job as module
from fedlib.experiments.privacy import AuditJob
from fedlib.models import build
from fedlib.oneshot.training import train_clients
from fedlib.runs import job as jobs
from fedlib.runs.job import Workspace

JOB = MarketJob(
    "digits",
    seed=0,
    partition="iid-dq",
    m=5,
    samples=60,
    epochs=3,
    batch_size=16,
    lr=0.05,
    validation_images=None,
    probabilities=True,
    layers=("layer_1", "rnd_layer"),
)


def run(job, folder, progress=lambda fraction: None, cohort=2):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "cohort_size", lambda net, batch_size: cohort)
        patch.setattr(jobs, "CHECKPOINT_SECONDS", 0)
        job.run(Workspace(folder, torch.device("cpu"), progress, None))
    return job.load(folder)


def outputs(state, indices, name="lenet"):
    data = load_dataset("digits")
    model = build(name, data.shape, data.classes, np.random.default_rng(0)).eval()
    model.load_state_dict(state)
    return model(data.images(indices)).detach().log_softmax(1).numpy()


def mean_answers(market, weights):
    states = [load_file(file) for file in market.files]
    mean = {
        key: sum(float(w) * state[key] for w, state in zip(weights, states, strict=True))
        / float(sum(weights))
        for key in states[0]
    }
    return outputs(mean, market.test.indices).argmax(1).tolist()


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    return run(JOB, tmp_path_factory.mktemp("market"))


def test_training_is_pytorchs_sgd_with_cosine_decay_and_the_earliest_best_epoch():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(30, 1, 2, 2, generator=generator, dtype=torch.float64)
    y = (x.flatten(1).sum(1) > 0).long()
    plain = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)).double()
    for parameter in plain.parameters():
        nn.init.normal_(parameter, generator=generator)
    net = Network(plain, x)
    shards = [np.arange(20)], [np.arange(20, 30)], [np.random.default_rng(0)]
    sgd = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
    start = net.flatten(plain)[None]
    uploads = train_clients(net, start, Pool(x, y), *shards, epochs=16, batch_size=20, **sgd)

    optimiser = torch.optim.SGD(plain.parameters(), **sgd)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 16)
    rows, scores = [], []
    for _ in range(16):
        optimiser.zero_grad()
        nn.functional.cross_entropy(plain(x[:20]), y[:20]).backward()
        optimiser.step()
        schedule.step()
        rows.append(net.flatten(plain))
        scores.append((plain(x[20:]).argmax(1) == y[20:]).sum().item() / 10)
    assert scores.count(max(scores)) > 1 and np.argmax(scores) > 0
    assert uploads.score_curves[0].tolist() == scores
    torch.testing.assert_close(uploads.models[0], rows[np.argmax(scores)])


def test_every_record_follows_from_the_checkpoint_in_plain_pytorch(market):
    y = load_dataset("digits").y
    for i, (file, split) in enumerate(zip(market.files, JOB.splits(), strict=True)):
        state = load_file(file)
        soft = outputs(state, market.test.indices)
        assert market.test.labels[i].tolist() == soft.argmax(1).tolist()
        np.testing.assert_allclose(market.test.log_probabilities[i], soft, rtol=2e-3, atol=1e-3)
        assert market.scores[i] == np.mean(outputs(state, split.val).argmax(1) == y[split.val])
        assert market.own_accuracy[i] == np.mean(
            outputs(state, split.test).argmax(1) == y[split.test]
        )
        assert market.sizes[i] == market.counts[i].sum() == len(split.train)
        assert market.upload_bytes[i] == sum(tensor.nbytes for tensor in state.values())
        head = torch.cat([state["fc3.weight"].flatten(), state["fc3.bias"]])
        assert market.vectors()[i].tolist() == head.tolist()
        first = torch.cat([state["conv1.weight"].flatten(), state["conv1.bias"]])
        assert market.vectors("layer_1")[i].tolist() == first.tolist()
        assert set(market.test.indices[market.test.owners == i]) == set(split.test)
        assert set(market.validation.indices[market.validation.owners == i]) == set(split.val)


def test_market_csv_lists_the_checkpoints(market):
    listing = pd.read_csv(market.folder / "market.csv")
    assert listing.file.tolist() == [file.name for file in market.files]
    assert listing.score.tolist() == pytest.approx(market.scores)
    assert listing["size"].tolist() == market.sizes.tolist()


def test_the_averages_span_all_cohorts(market):
    assert market.averages["FedAvg"].tolist() == mean_answers(market, market.sizes)
    assert market.averages["MeanAvg"].tolist() == mean_answers(market, [1] * 5)


def test_a_resumed_market_is_identical_and_retrains_nothing(market, tmp_path):
    epochs_begun = itertools.count(1)

    def kill(fraction):  # after the first epoch of the second of three cohorts
        if next(epochs_begun) > JOB.epochs:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(JOB, tmp_path, kill)
    fractions = []
    resumed = run(JOB, tmp_path, fractions.append)
    assert len(fractions) == 2 * JOB.epochs - 1 and fractions[-1] == pytest.approx(1)
    for file in [*market.files, market.folder / "market.csv"]:
        assert (resumed.folder / file.name).read_bytes() == file.read_bytes()
    np.testing.assert_equal(dict(resumed.averages), dict(market.averages))
    np.testing.assert_equal(resumed.test.labels, market.test.labels)


@pytest.mark.parametrize("done", [2, 3])
def test_a_market_killed_between_epochs_keeps_its_momentum_orders_and_masks(tmp_path, done):
    job = replace(JOB, model="vgg-small", m=2, layers=())  # it has dropout

    def kill(fraction):
        if fraction > (done - 0.5) / job.epochs:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "resumed", kill)
    fractions = []
    resumed, whole = run(job, tmp_path / "resumed", fractions.append), run(job, tmp_path / "whole")
    assert len(fractions) == job.epochs - done
    assert [f.read_bytes() for f in resumed.files] == [f.read_bytes() for f in whole.files]
    np.testing.assert_equal(resumed.loss_curves, whole.loss_curves)


def test_the_official_test_images_are_dealt_to_no_one_to_train_on(tmp_path):
    data, file = load_dataset("digits"), str(tmp_path / "parted.npz")
    x, y = data.pixels, data.y
    np.savez(file, x_train=x[:300], y_train=y[:300], x_test=x[300:400], y_test=y[300:400])
    job = replace(JOB, dataset=file, partition="noniid-lds", samples=None, official_test=True)
    splits = job.splits()
    assert sorted(np.concatenate([np.r_[s.train, s.val] for s in splits])) == list(range(300))
    assert np.concatenate([s.test for s in splits]).tolist() == list(range(300, 400))


def test_a_diverged_client_is_named_and_never_averaged_in(tmp_path, monkeypatch):
    initial = MarketJob._initial

    def poisoned(self, name, client):
        model = initial(self, name, client)
        if client == 3:
            model.fc1.weight.data.fill_(np.nan)
        return model

    monkeypatch.setattr(MarketJob, "_initial", poisoned)
    with pytest.warns(UserWarning, match="diverged: client 3"):
        market = run(replace(JOB, shared_start=True), tmp_path)
    assert (market.diverged, market.clients.tolist()) == ((3,), [0, 1, 2, 4])
    assert set(market.validation.owners) == {-1, 0, 1, 2, 3}
    assert len(pd.read_csv(market.folder / "market.csv")) == 4
    assert len(set(market.averages["FedAvg"])) > 1
    assert market.averages["FedAvg"].tolist() == mean_answers(market, market.sizes)


def test_a_market_where_everyone_diverges_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"Every client .* Lower lr"):
        run(replace(JOB, m=2, lr=1e30), tmp_path)


def test_a_mixed_market_alternates_and_has_no_average(tmp_path):
    job = replace(JOB, model=("lenet", "vgg-small"), m=4, epochs=1, test_images=20)
    market = run(job, tmp_path)
    assert market.architectures == ("lenet", "vgg-small") * 2
    assert [len(vector) for vector in market.vectors()] == [850, 1290] * 2
    assert market.test.labels.shape == (4, 20)
    assert not market.averages
    answers = outputs(load_file(market.files[3]), market.test.indices, "vgg-small").argmax(1)
    assert market.test.labels[3].tolist() == answers.tolist()


def test_the_oracle_trains_on_the_union_and_shares_the_test_set(market, tmp_path):
    oracle = run(replace(JOB, oracle=True, checkpoints=False), tmp_path)
    assert oracle.counts.tolist() == [market.counts.sum(axis=0).tolist()]
    assert oracle.test.indices.tolist() == market.test.indices.tolist()
    assert oracle.files == [] and not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("shared", [False, True])
def test_clients_start_apart_unless_told_to_share(shared, tmp_path):
    first, second = run(replace(JOB, m=2, epochs=1, lr=0, shared_start=shared), tmp_path).vectors()
    assert np.array_equal(first, second) == shared


def test_an_unknown_layer_lists_the_known_ones(market, tmp_path):
    with pytest.raises(InputError, match="layer_1, last_layer, rnd_layer"):
        run(replace(JOB, layers=("fs_layer1",)), tmp_path)
    with pytest.raises(InputError, match="last_layer, layer_1, rnd_layer"):
        market.vectors("fs_layer1")


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4), (3, 8)])
def test_a_market_resumed_with_other_cohorts_has_the_same_models(tmp_path, before, after):
    job = MarketJob("digits", 0, "homo", 8, samples=40, epochs=1, batch_size=16, lr=0.01)

    def stop_in_the_second_cohort(fraction):
        if fraction > before / 8 + 0.01:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "resumed", stop_in_the_second_cohort, before)
    resumed, whole = run(job, tmp_path / "resumed", cohort=after), run(job, tmp_path / "whole")
    assert [file.name for file in resumed.files] == [f"client-{i}.safetensors" for i in range(8)]
    assert len((tmp_path / "resumed/market/market.csv").read_text().splitlines()) == 1 + 8
    np.testing.assert_allclose(np.stack(resumed.vectors()), np.stack(whole.vectors()), atol=1e-5)


def test_a_last_layer_without_a_bias_counts_as_having_zeros(tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch import nn\n"
        "def net(shape, classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(256, classes, bias=False))\n"
    )
    job = replace(JOB, model=f"{tmp_path / 'own.py'}:net", m=2, epochs=1, layers=())
    market = run(job, tmp_path / "market")
    assert np.array_equal(market.head_biases, np.zeros((2, 10)))

    audit = AuditJob(job)
    audit.run(Workspace.at(tmp_path / "audit", locate=lambda job: tmp_path / "market"))
    assert np.array_equal(audit.load(tmp_path / "audit").head_biases, np.zeros((2, 10)))


def test_a_market_trains_in_bfloat16_and_its_uploads_are_tested_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("fedlib.cohort.precision.has_bfloat16", lambda: True)
    usual = run(replace(JOB, epochs=1), tmp_path / "usual")
    short = run(replace(JOB, epochs=1, precision="bfloat16"), tmp_path / "short")
    assert np.abs(short.loss_curves - usual.loss_curves).max() > 1e-4
    np.testing.assert_allclose(short.loss_curves, usual.loss_curves, rtol=0.03)
    for file, answers in zip(short.files, short.test.log_probabilities, strict=True):
        of_file = outputs(load_file(file), short.test.indices)
        np.testing.assert_allclose(answers, of_file, rtol=1e-3)  # they are kept as float16
