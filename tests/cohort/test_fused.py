"""The fused CPU block against PyTorch's own layers, one client at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from fedlib import cohort, models
from fedlib.cohort.batches import Batch
from fedlib.cohort.devices import torch_threads
from fedlib.cohort.fused import Block, linear
from fedlib.cohort.layers import Pass
from fedlib.seeds import drawing_from, stream


def both_ways(x, counts, make, training=True, whole=False):
    """Compare outputs, gradients and running statistics. Whole numbers give exact ties."""
    with drawing_from(torch.Generator().manual_seed(0)):
        clients = [make().train(training) for _ in counts]
        for module in clients:
            for key, tensor in module.state_dict().items():
                if tensor.is_floating_point():
                    drawn = (
                        torch.randint(-1, 2, tensor.shape) if whole else torch.randn_like(tensor)
                    )
                    tensor.copy_(drawn.abs() + 0.5 if key.endswith("var") else drawn)
    first = clients[0]
    block = Block("0", first[0], *(("1", first[1]) if len(first) > 1 else ()))
    tensors = {
        key: torch.stack([module.state_dict()[key] for module in clients])
        for key in first.state_dict()
    }
    leaves = {key: tensors[key].requires_grad_() for key, _ in first.named_parameters()}
    x, real = x.requires_grad_(), torch.arange(x.shape[1]) < torch.tensor(counts)[:, None]
    out = block(Pass(tensors, len(counts), Batch(x, real.long(), counts, real)), x)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    dx, *grads = torch.autograd.grad(out, [x, *leaves.values()], dout, materialize_grads=True)

    exact = x.detach().double().requires_grad_()
    for g, (module, count) in enumerate(zip(copy.deepcopy(clients), counts, strict=True)):
        expected = F.max_pool2d(module.double()(exact[g % len(x), :count]).relu(), 2)
        expected.backward(dout[g, :count].double())
        close(out[g, :count], expected)
        assert not out[g, count:].any()
        for grad, parameter in zip(grads, module.parameters(), strict=True):
            close(grad[g], parameter.grad)
        for key, buffer in module.named_buffers():
            close(tensors[key][g], buffer)
    close(dx, exact.grad)


def close(got, expected):
    atol = 1e-4 * max(1, expected.abs().max().item())
    torch.testing.assert_close(got, expected, atol=atol, rtol=0, check_dtype=False)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("mode", ["plain", "ties", "norm", "frozen norm"])
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_drawn_shapes_match_pytorch(lanes, mode, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    inputs, outputs, bias = draw(1, 19), draw(1, 40), bool(draw(0, 1))
    size, padding = (3, draw(1, 5)), (draw(0, 2), draw(0, 2))  # each height is compiled apart
    sums = [2 * draw(1, 4) + (mode != "norm" and draw(0, 1)) for _ in range(2)]
    image = [n + k - 1 - 2 * p for n, k, p in zip(sums, size, padding, strict=True)]
    assume(min(image) >= 1)
    counts = data.draw(st.lists(st.integers(2, 5), min_size=1, max_size=3))
    shape = (len(counts) if draw(0, 1) else 1, max(counts), inputs, *image)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(2))

    def make():
        conv = nn.Conv2d(inputs, outputs, size, padding=padding, bias=bias)
        return nn.Sequential(conv, *([nn.BatchNorm2d(outputs)] if "norm" in mode else []))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedlib.cohort.tiles.host_lanes", lambda: lanes)
        whole = mode == "ties"
        both_ways(x.round() if whole else x, counts, make, mode != "frozen norm", whole)


def federation(name, shape, **options):
    x = torch.randn(60, *shape, generator=torch.Generator().manual_seed(0))
    module = models.build(name, shape, 10, stream(0))
    net = cohort.Network(module, x, **options)
    return net, net.flatten(module).repeat(3, 1), cohort.Pool(x, torch.arange(60) % 10)


def train(net, rows, pool):
    shards = [torch.arange(*ends).numpy() for ends in ((0, 30), (30, 41), (41, 60))]
    rngs = [stream(0, client) for client in range(3)]
    return cohort.train(net, rows, pool, shards, rngs, cohort.sgd(0.002), batch_size=16).models


NETWORKS = [
    ("cnn", (1, 28, 28)),
    ("cnn", (3, 32, 32)),
    ("lenet", (1, 16, 16)),
    ("vgg-small", (1, 28, 28)),
]


@pytest.mark.parametrize(("name", "shape"), NETWORKS)
def test_the_small_networks_are_fused_and_train_as_the_plain_loop_does(name, shape):
    net, rows, pool = federation(name, shape)
    plain, _, _ = federation(name, shape, stack=False)
    assert net.fused
    trained = train(net, rows, pool)
    torch.testing.assert_close(trained, train(plain, rows, pool), atol=2e-4, rtol=0)
    close(cohort.predict(net, trained, pool.x), cohort.predict(plain, trained, pool.x))


def test_blocks_lead_into_a_convolution_that_pytorch_runs(monkeypatch):
    net, rows, pool = federation("cnn-wide", (3, 18, 20))
    plain, _, _ = federation("cnn-wide", (3, 18, 20), stack=False)
    ran, run = set(), Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda self, *a: ran.add(self.name) or run(self, *a))
    trained = train(net, rows, pool)
    assert ran == {"conv1", "conv2"} and not net.fused
    torch.testing.assert_close(trained, train(plain, rows, pool), atol=2e-4, rtol=0)
    close(cohort.predict(net, trained, pool.x), cohort.predict(plain, trained, pool.x))


@pytest.mark.parametrize(("name", "shape"), NETWORKS[::2])
@pytest.mark.parametrize("where", ["weight", "pixel"])
def test_one_nan_reaches_the_divergence_check_of_its_client_alone(name, shape, where):
    net, rows, pool = federation(name, shape)
    healthy = train(net, rows, pool)
    if where == "weight":
        rows[1, 0] = torch.nan
    else:
        pool.x[35, 0, 3, 3] = torch.nan
    trained = train(net, rows, pool)
    assert cohort.diverged(trained) == cohort.diverged(trained[:, net.layers["fc3"]]) == [1]
    assert torch.equal(trained[[0, 2]], healthy[[0, 2]])


@pytest.mark.parametrize(
    "x", [torch.ones(2, 3, 28, 28), torch.ones(2, 1, 4, 4), torch.ones(2, 1, 28, 28).double()]
)
def test_samples_of_another_shape_never_enter_the_kernel(x):
    net, rows, _ = federation("cnn", (1, 28, 28))
    with pytest.raises(ValueError, match="shape that the network was made for"):
        cohort.predict(net, rows, x)


@pytest.mark.parametrize(
    ("conv", "pool"),
    [
        ({"stride": 2}, {}),
        ({"dilation": 2}, {}),
        ({"groups": 2}, {}),
        ({"padding": "same"}, {}),
        ({}, {"stride": 1}),
        ({}, {"padding": 1}),
        ({}, {"ceil_mode": True}),
    ],
)
def test_what_the_kernel_does_not_cover_is_stacked_without_it(conv, pool):
    x = torch.ones(2, 2, 9, 9)
    body = nn.Sequential(nn.Conv2d(2, 4, 3, **conv), nn.ReLU(), nn.MaxPool2d(2, **pool))
    module = nn.Sequential(body, nn.Flatten(), nn.Linear(body(x)[0].numel(), 3))
    assert not cohort.Network(module, x).fused


@pytest.mark.parametrize("lanes", [8, 16])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 70), st.integers(1, 70))
def test_our_linear_layer_is_a_batched_product(lanes, clients, outputs, inputs, batch):
    with drawing_from(torch.Generator().manual_seed(0)):
        weight = torch.randn(clients, outputs, inputs, requires_grad=True)
        x = torch.randn(clients, batch, inputs, requires_grad=True)
        dout = torch.randn(clients, outputs, batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedlib.cohort.tiles.host_lanes", lambda: lanes)
        ours, theirs = (
            (out, *torch.autograd.grad(out, [weight, x], dout))
            for out in (linear("fc", Pass({"fc.weight": weight}, clients), x.mT), weight @ x.mT)
        )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "shape"), [NETWORKS[0], NETWORKS[3]])
def test_threads_change_only_rounding(name, shape, monkeypatch):
    monkeypatch.setattr("fedlib.cohort.threads._FEWEST", 1)
    with torch_threads(1):
        alone = train(*federation(name, shape))
    with torch_threads(2):
        torch.testing.assert_close(train(*federation(name, shape)), alone, atol=1e-4, rtol=0)
        assert torch.get_num_threads() == 2
