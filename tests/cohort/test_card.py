"""Our own kernels for a card against PyTorch's layers in float64, and graphs against plain passes.

Without a card, Triton's interpreter runs the same kernels on the CPU.
"""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_dense_block import Frozen, Layer, compare, network
from test_fused import close
from torch import nn

from fedlib import cohort, models
from fedlib.cohort.batches import Batch
from fedlib.cohort.devices import deterministic
from fedlib.cohort.graphs import Graphs
from fedlib.cohort.network import Question
from fedlib.seeds import drawing_from, stream

pytest.importorskip("triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        if not os.environ.get("TRITON_INTERPRET"):
            pytest.skip("the card runs them")
        monkeypatch.setattr("fedlib.cohort.stacking.runs_triton", lambda device: True)
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"  # TF32 would hide a small fault
    yield request.param
    conv.fp32_precision = before


def ours(net):
    """What our kernels run: "conv" for a convolution, and its number of units for a block."""
    found = []
    for operation, _ in net._stacked._program.values():
        if type(operation).__name__ == "CardDenseBlock":
            found.append(len(operation.units))
        elif getattr(operation, "func", len).__module__.endswith("card_convolution"):
            found.append("conv")
    return found


@pytest.mark.parametrize(
    ("channels", "middle", "growth", "sizes", "image", "counts"),
    [
        (4, 8, 4, (1, 3), (4, 4), [5, 3]),
        (3, 5, 2, (3, 1), (3, 5), [4]),
        (56, 20, 12, (1, 3), (6, 6), [15, 2]),  # several tiles of pixels and of channels
    ],
)
def test_a_dense_block_matches_pytorch(device, channels, middle, growth, sizes, image, counts):
    def make():
        body = [Layer(channels + i * growth, middle, growth, sizes) for i in range(2)]
        return network(body, channels, image)

    assert ours(compare(make, image, counts, device)) == ["conv", 4]


def test_a_block_takes_in_the_transition_after_it_and_may_have_frozen_layers(device):
    def make():
        transition = [nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 72, 1, bias=False)]
        return network([Frozen(4, 8, 4), Layer(8, 8, 4), *transition, nn.AvgPool2d(2)], 4, (4, 4))

    assert ours(compare(make, (4, 4), [5, 3], device)) == ["conv", 5]


@pytest.mark.parametrize(
    ("layer", "covered"),
    [
        ({"kernel_size": 5}, True),
        ({"kernel_size": 2, "padding": 1}, True),
        ({"kernel_size": 1, "bias": False}, True),
        ({"kernel_size": 3, "stride": 2}, False),
        ({"kernel_size": 3, "padding": "same"}, False),
        ({"kernel_size": 1, "padding": 1}, False),
        ({"kernel_size": (3, 1)}, False),
    ],
)
def test_a_convolution_matches_pytorch(device, layer, covered):
    def make():
        return network([nn.Conv2d(4, 20, **layer)], 4, (7, 6))

    assert ours(compare(make, (7, 6), [4, 2, 3], device)) == ["conv"] * (1 + covered)


def test_images_that_all_models_share_get_the_sum_of_their_gradients(device):
    with drawing_from(torch.Generator().manual_seed(0)):
        modules = [network([], 4, (4, 4)).to(device) for _ in range(2)]
        x = torch.randn(3, 1, 4, 4).to(device).requires_grad_()
    net = cohort.Network(modules[0], x.detach())
    tensors = net.views(torch.stack([net.flatten(module) for module in modules]), net.owner)
    (found,) = torch.autograd.grad(net.outputs(tensors, x[None]).logits.square().sum(), x)
    (expected,) = torch.autograd.grad(sum(module(x).square().sum() for module in modules), x)
    close(found.cpu(), expected.cpu().double())


def test_one_nan_reaches_the_head_of_its_client_alone(device):
    with drawing_from(torch.Generator().manual_seed(0)):
        module = network([Layer(4, 8, 4), Layer(8, 8, 4)], 4, (4, 4))
        pool = cohort.Pool(torch.randn(9, 1, 4, 4).to(device), torch.arange(9).to(device) % 3)
    net = cohort.Network(module, pool.x)
    rows = net.flatten(module).repeat(2, 1)
    healthy = train(net, rows, pool, [5, 4], 5)
    rows[1, net.layers["1.first.2"].start] = torch.nan
    trained = train(net, rows, pool, [5, 4], 5)
    assert cohort.diverged(trained[:, net.layers[net.head]]) == [1]
    assert torch.equal(trained[0], healthy[0])


def train(net, rows, pool, sizes, batch_size, epochs=1):
    shards = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    rngs, step = [stream(0, i) for i in range(len(sizes))], cohort.sgd(0.01, 0.9)
    with deterministic():
        options = {"batch_size": batch_size, "epochs": epochs}
        return cohort.train(net, rows, pool, shards, rngs, step, **options).models


def test_a_shape_is_recorded_at_its_third_pass_until_the_room_is_full(monkeypatch):
    recording = SimpleNamespace(graph=SimpleNamespace(pool=list), replay=lambda question: "graph")
    monkeypatch.setattr("fedlib.cohort.graphs._Graph", lambda *given: recording)
    graphs = Graphs()

    def passes(clients):
        real = torch.ones(clients, 2, dtype=torch.bool)
        batch = Batch(torch.ones(clients, 2, 5), real.long(), [2] * clients, real)
        question = Question(torch.ones(clients, 20), {}, batch, [])  # 50 floats for each client
        return [graphs.answer(lambda question: "plain", question, room=200) for _ in range(3)]

    assert passes(3) == ["plain", "plain", "graph"]
    assert passes(2) == ["plain"] * 3
    assert passes(1) == ["plain", "plain", "graph"]
    assert passes(3) == ["graph"] * 3


def test_only_a_dense_block_lowers_the_estimate_of_memory(device):
    def written(*body):
        net = cohort.Network(network(body, 4, (4, 4)), torch.ones(1, 1, 4, 4).to(device))
        return net.training_floats(1) - 8 * net.size

    # Per pixel: the image has 1 channel, the stem 4, and the flattened features as many as come
    # before them. The logits are 3. The layer's six modules give 4 + 4 + 8 + 8 + 8 + 4.
    assert written() == 16 * (1 + 4 + 4) + 3
    assert written(Layer(4, 8, 4)) == 16 * (1 + 4 + 36 // 3 + 8) + 3


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cnn", "densenet121"])
def test_replayed_graphs_train_exactly_as_plain_passes_do(name, monkeypatch):
    x = torch.randn(60, 3, 32, 32, generator=torch.Generator().manual_seed(0)).cuda()
    pool, sizes = cohort.Pool(x, torch.arange(60).cuda() % 10), [30, 19, 11]
    module = models.build(name, (3, 32, 32), 10, stream(0))
    net = cohort.Network(module, x)
    rows = net.flatten(module).repeat(3, 1)
    replayed = train(net, rows, pool, sizes, 8, epochs=5)
    assert len(net._graphs._recorded) == 4  # one, two and three clients, and the short last batches
    monkeypatch.setattr("fedlib.cohort.network._RECORDED_FLOATS", 0)
    assert torch.equal(replayed, train(net, rows, pool, sizes, 8, epochs=5))
