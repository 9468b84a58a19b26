import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedlib.data.sources import LABELS
from fedlib.errors import InputError
from fedlib.experiments.distillation import DenseJob
from fedlib.experiments.markets import MarketJob
from fedlib.experiments.papers import published
from fedlib.experiments.profile import load_profile
from fedlib.models import build, label
from fedlib.models.resnet import resnet50
from fedlib.oneshot.augmentation import augment
from fedlib.oneshot.dense import (
    Dense,
    Generator,
    Recipe,
    Teacher,
    boundary_loss,
    divergence,
)
from fedlib.runs import job as jobs
from fedlib.runs.compute import compute
from fedlib.runs.notebook import find

SMALL = Recipe(rounds=3, steps=2, batch=8, latent=8, width=2, generator_lr=0.03, padding=1)
MARKET = MarketJob("digits", 0, "homo", 2, samples=300, epochs=5, batch_size=16, lr=0.05)


def test_the_published_generator():
    network = Generator((3, 32, 32), latent=256, width=64)
    convolutions = [m.weight.shape[:2] for m in network.modules() if isinstance(m, nn.Conv2d)]
    assert network.project.weight.shape == (128 * 8 * 8, 256)
    assert convolutions == [(128, 128), (64, 128), (3, 64)]
    assert network.project.weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert network.blocks[0].weight.mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 10, 17)])
def test_images_have_the_clients_shape(shape):
    images = Generator(shape, latent=4, width=2)(torch.randn(3, 4))
    assert images.shape == (3, *shape) and images.min() > 0 and images.max() < 1


def test_the_teacher_averages_logits_and_sums_batch_norm_gaps():
    clients = [nn.Sequential(nn.BatchNorm2d(2, eps=1e-12), nn.Flatten()) for _ in range(2)]
    clients[1][0].running_mean += torch.tensor([3.0, 4.0])
    teacher = Teacher(clients)
    x = torch.tensor([[1.0, 2], [5, 6]]).view(2, 2, 1, 1)  # means (3, 4), variances (4, 4)
    logits, loss = teacher.with_bn_loss(x)
    assert float(loss) == pytest.approx(5 + 0 + 2 * math.hypot(3, 3))
    torch.testing.assert_close(logits, x.flatten(1) - torch.tensor([1.5, 2]))
    assert clients[0][0].running_mean.tolist() == [0, 0]
    assert not clients[0][0]._forward_pre_hooks


def test_divergence_is_pytorchs():
    teacher, student = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0)).double()
    plain = F.kl_div(
        (student / 20).log_softmax(1), (teacher / 20).softmax(1), reduction="batchmean"
    )
    torch.testing.assert_close(divergence(teacher, student, 20).mean(), 400 * plain)


def test_the_boundary_loss_counts_only_disagreements():
    teacher = torch.tensor([[0.9, 0.1], [0.8, 0.2]]).log()
    student = torch.tensor([[0.6, 0.4], [0.2, 0.8]]).log()
    assert float(boundary_loss(teacher, student)) == pytest.approx(-0.6 * math.log(4) / 2)


def test_augment_gives_every_crop_and_mirror_and_nothing_else():
    image = torch.arange(1.0, 25).view(2, 3, 4)
    crops = [F.pad(image, [1] * 4)[:, i : i + 3, j : j + 4] for i in range(3) for j in range(3)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops])
    found = augment(image.expand(400, 2, 3, 4), 1, torch.Generator().manual_seed(0))
    assert torch.equal(found.unique(dim=0), expected.unique(dim=0))


def test_a_round_draws_only_from_its_generator_and_keeps_its_best_batch():
    models = [build("lenet", (1, 8, 8), 3, np.random.default_rng(seed)) for seed in range(2)]
    dense = Dense(Teacher(models[:1]), (1, 8, 8), 3, torch.zeros(1), torch.ones(1), SMALL)
    before = torch.get_rng_state()
    totals = []
    for steps in range(1, 9):
        longer = replace(dense, recipe=replace(SMALL, steps=steps, generator_lr=0.3))
        totals.append(
            float(longer.synthesise(models[1], torch.Generator().manual_seed(0))[2].sum())
        )
    assert totals == sorted(totals, reverse=True) and totals[-1] < totals[0]
    assert torch.equal(torch.get_rng_state(), before)
    assert all(weight.grad is None for model in models for weight in model.parameters())


def test_recomputing_large_networks_changes_no_image(monkeypatch):
    models = [build("lenet", (1, 8, 8), 3, np.random.default_rng(seed)) for seed in range(3)]
    recipe = replace(SMALL, steps=4)
    dense = Dense(Teacher(models[:2]), (1, 8, 8), 3, torch.zeros(1), torch.ones(1), recipe)
    kept = dense.synthesise(models[2], torch.Generator().manual_seed(0))
    monkeypatch.setattr("fedlib.oneshot.dense._LARGE", 0)
    torch.testing.assert_close(dense.synthesise(models[2], torch.Generator().manual_seed(0)), kept)


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that are alive."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.nbytes > 2**20:
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.alive.values()))
        return result


def test_five_resnet50_teachers_at_the_published_batch_fit_24_gb():
    with torch.device("meta"):
        teacher = Teacher([resnet50((3, 32, 32), 100)] * 5)
        x = torch.empty(256, 3, 32, 32, requires_grad=True)
    with PeakMemory() as memory:
        logits, bn_loss = teacher.with_bn_loss(x)
        (logits.sum() + bn_loss).backward(inputs=[x])
    assert 5e9 < memory.peak < 16e9  # which leaves room for the weights and the generator


def test_the_student_learns_real_digits_without_seeing_one():
    recipe = replace(load_profile("smoke").dense.recipe, rounds=7, steps=8)
    (result,), _ = compute([DenseJob(MARKET, recipe)])
    assert result.teacher_accuracy > 80 and result.student_accuracy > 40


def test_a_resumed_run_is_the_unbroken_one(tmp_path, monkeypatch):
    job = DenseJob(MARKET, SMALL)
    (market, unbroken), _ = compute([MARKET, job])
    monkeypatch.setattr(jobs, "CHECKPOINT_SECONDS", 0)
    seen = []

    def progress(fraction):
        seen.append(fraction)
        if len(seen) == 2:
            raise KeyboardInterrupt

    work = jobs.Workspace(tmp_path, torch.device("cpu"), progress, lambda _: market.folder.parent)
    with pytest.raises(KeyboardInterrupt):
        job.run(work)
    job.run(work)
    assert len(seen) == 3
    np.testing.assert_equal(vars(job.load(tmp_path)), vars(unbroken))


def test_a_diverged_student_is_announced():
    with pytest.warns(UserWarning, match="DENSE diverged on the homo market"):
        compute([DenseJob(MARKET, replace(SMALL, student_lr=1e30))])


@pytest.mark.parametrize("bad", [{"rounds": 0}, {"batch": 1}, {"temperature": math.nan}])
def test_a_setting_out_of_range_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Recipe(**bad)


def test_the_paper_profile_is_table_8():
    planned = find("07").listing({"profile": "paper"}).parts["students"]
    ours = {(LABELS[c.dataset], label(*c.model), c.partition, c.m) for c in planned}
    table = published("dedes_table8").replace("noniid-l4", "noniid-lk")
    assert ours == set(table[["dataset", "model", "partition", "m"]].itertuples(False, None))
    assert len(planned) == 3 * len(ours)
    for job in planned.values():
        market, recipe = job.market, job.recipe
        assert (market.epochs, market.lr, market.samples, market.k) == (200, 0.1, None, None)
        assert (recipe.rounds, recipe.steps, recipe.batch, recipe.temperature) == (200, 30, 256, 20)
