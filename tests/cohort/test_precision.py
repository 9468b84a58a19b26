"""Training in bfloat16 against training in float32."""

from pathlib import Path

import numpy as np
import pytest
import torch
from test_trainer import Everything, rngs, world
from torch import nn

from fedlib import cohort
from fedlib.cohort import Network, precision, sgd
from fedlib.cohort.precision import has_bfloat16
from fedlib.errors import InputError
from fedlib.models.densenet import DenseLayer


@pytest.fixture(autouse=True)
def any_processor(monkeypatch):
    """PyTorch imitates bfloat16 where a processor lacks it, so these tests run everywhere."""
    monkeypatch.setattr(precision, "has_bfloat16", lambda: True)


def small_cnn(channels):
    """In float32, our own kernels run its convolution."""
    block = [nn.Conv2d(channels, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(16 * 9, 3))


def small_densenet(channels):
    """In float32, our own kernels run its dense block."""
    body = [nn.Conv2d(channels, 8, 3), DenseLayer(8), DenseLayer(20), nn.AvgPool2d(3)]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(32 * 4, 3))


def trained(kind, sizes, **options):
    """The network, and what one step adds to each model."""
    net, _, models, pool, shards = world(kind, sizes, 3, torch.float32, **options)
    streams = rngs(range(len(sizes)))
    out = cohort.train(net, models, pool, shards, streams, sgd(0.1), batch_size=64)
    return net, out.models - models


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("sizes", [[48], [48, 41, 33]], ids=["alone", "unequal"])
@pytest.mark.parametrize("kind", [Everything, small_cnn, small_densenet])
def test_a_step_in_bfloat16_is_near_the_step_in_float32(kind, sizes, stack):
    _, usual = trained(kind, sizes, stack=False)
    net, short = trained(kind, sizes, stack=stack, precision="bfloat16")
    assert net.stacked == stack
    assert short.dtype == torch.float32
    for part in (slice(net.P), slice(net.P, None)):  # the weights, and BatchNorm's statistics
        error = (short - usual)[:, part].norm(dim=1) / usual[:, part].norm(dim=1)
        assert (error > 1e-5).all(), "float32 would have come nearer"
        assert (error < 0.15).all()


def test_a_layer_keeps_eight_bits_and_its_answer_is_a_float32():
    module = nn.Sequential(nn.Linear(1, 2, bias=False))
    weights = torch.tensor([[1 + 2**-7, 1 + 2**-9]])
    x = torch.ones(1, 1)
    short = cohort.predict(Network(module, x, precision="bfloat16"), weights, x)
    assert short.dtype == torch.float32
    np.testing.assert_array_equal(short, [[[1 + 2**-7, 1]]])
    np.testing.assert_array_equal(cohort.predict(Network(module, x), weights, x)[0], weights)


def test_networks_of_two_precisions_never_share_a_cohort():
    module, x = nn.Sequential(nn.Linear(1, 2)), torch.ones(1, 1)
    assert Network(module, x).signature != Network(module, x, precision="bfloat16").signature


def test_bfloat16_is_refused_where_it_is_not_offered(monkeypatch):
    with pytest.raises(InputError, match="only on a CPU"):
        precision.check_precision("bfloat16", torch.device("cuda"))
    with pytest.raises(InputError, match="bfloat16"):
        precision.check_precision("float16", torch.device("cpu"))
    monkeypatch.setattr(precision, "has_bfloat16", lambda: False)
    with pytest.raises(InputError, match=r"lacks the instructions.*Use float32"):
        Network(nn.Linear(1, 2), torch.ones(1, 1), precision="bfloat16")


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="only Linux lists them there")
def test_the_processor_has_bfloat16_if_it_lists_the_instructions():
    assert has_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())
