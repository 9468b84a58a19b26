"""The dense block on a CPU against PyTorch's own layers in float64, one client at a time."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from test_fused import close
from test_trainer import assert_matches_training_alone
from torch import nn

from fedlib import cohort, models
from fedlib.cohort.batches import Batch
from fedlib.cohort.dense_block import DenseBlock
from fedlib.cohort.devices import torch_threads
from fedlib.cohort.network import Question
from fedlib.seeds import drawing_from, stream


class Layer(nn.Module):
    def __init__(self, inputs, middle=5, growth=3, sizes=(1, 3), **second):
        super().__init__()
        first_conv = nn.Conv2d(inputs, middle, sizes[0], padding=sizes[0] // 2, bias=False)
        second = {"padding": sizes[1] // 2, "bias": False} | second
        self.first = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), first_conv)
        self.second = nn.Sequential(
            nn.BatchNorm2d(middle), nn.ReLU(), nn.Conv2d(middle, growth, sizes[1], **second)
        )

    def forward(self, x):
        return torch.cat([self.second(self.first(x)), x], dim=1)


class NewChannelsLast(Layer):
    def forward(self, x):
        return torch.cat([x, self.second(self.first(x))], dim=1)


class Frozen(Layer):
    def train(self, mode=True):
        return super().train(False)


class ReadTwice(Layer):
    """Its input has another reader, so it must stay a tensor of its own."""

    def forward(self, x):
        return torch.cat([super().forward(x), x], dim=1)


def network(body, channels, image):
    head = [nn.Flatten(), nn.LazyLinear(3)]
    module = nn.Sequential(nn.Conv2d(1, channels, 3, padding=1), *body, *head)
    module(torch.ones(2, 1, *image))
    return module


def depths(net):
    """The number of layers in each of a network's dense blocks."""
    operations = [operation for operation, _ in net._stacked._program.values()]
    return [len(each.units) // 2 for each in operations if isinstance(each, DenseBlock)]


def compare(make, image, counts, device="cpu"):
    """Check gradients, running statistics and predictions, and return the network."""
    with drawing_from(torch.Generator().manual_seed(0)):
        clients = [make() for _ in counts]
        for module in clients:
            for norm in (part for part in module.modules() if isinstance(part, nn.BatchNorm2d)):
                nn.init.normal_(norm.weight)
                nn.init.normal_(norm.bias)
        x = torch.randn(len(counts), max(counts), 1, *image)
        y = torch.randint(3, x.shape[:2])
    net = cohort.Network(clients[0], x[0].to(device))
    assert net.stacked
    rows = torch.stack([net.flatten(module) for module in clients])
    buffers = {key: view.clone() for key, view in net.views(rows, net.buffers).items()}
    real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    batch = Batch(x.to(device), y.to(device), counts, real.to(device))
    losses, gradients = net.gradient(Question(rows[:, : net.P], buffers, batch, []))
    predicted = cohort.predict(net, rows, batch.x[0])

    for g, count in enumerate(counts):
        module = copy.deepcopy(clients[g]).double()
        close(predicted[g].cpu(), module.eval()(x[0].double()))
        loss = F.cross_entropy(module.train()(x[g, :count].double()), y[g, :count])
        expected = torch.autograd.grad(loss, list(module.parameters()))
        close(losses[g].cpu(), loss)
        close(gradients[g].cpu(), torch.cat([part.flatten() for part in expected]))
        for key, buffer in module.named_buffers():
            close(buffers[key][g].cpu(), buffer)
    return net


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_drawn_blocks_match_pytorch(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    channels, middle, growth, depth = draw(2, 20), draw(1, 35), draw(1, 19), draw(1, 3)
    sizes = [data.draw(st.sampled_from([1, 3])) for _ in range(2)]
    image = draw(1, 6), draw(2, 6)
    counts = data.draw(st.lists(st.sampled_from([3, 4, 19]), min_size=1, max_size=3))

    def make():
        body = [Layer(channels + i * growth, middle, growth, sizes) for i in range(depth)]
        return network(body, channels, image)

    assert depths(compare(make, image, counts)) == [depth]


@pytest.mark.parametrize(
    "odd",
    [
        lambda: Layer(7, bias=True),
        lambda: Layer(7, padding=2, dilation=2),
        lambda: Layer(7, sizes=(1, 5)),
        lambda: NewChannelsLast(7),
    ],
)
def test_a_layer_that_the_kernels_cannot_run_is_left_to_pytorch(odd):
    def make():
        return network([Layer(4), odd(), Layer(10)], 4, (4, 4))

    assert depths(compare(make, (4, 4), [5, 3])) == [1, 1]


def test_frozen_layers_keep_their_statistics_among_layers_that_train():
    def make():
        return network([Frozen(4), Layer(7), Frozen(10), Layer(13)], 4, (4, 4))

    assert depths(compare(make, (4, 4), [5, 3])) == [4]


def test_a_block_ends_where_something_else_reads_its_output():
    def make():
        return network([Layer(4), ReadTwice(7)], 4, (4, 4))

    assert depths(compare(make, (4, 4), [5])) == [1, 1]


def test_densenet_121_has_its_four_blocks():
    module = models.build("densenet121", (3, 32, 32), 10, stream(0))
    assert depths(cohort.Network(module, torch.ones(1, 3, 32, 32))) == [6, 12, 24, 16]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("pool", [(2,), (3, 2, 1)])
def test_pooling_before_a_pointwise_convolution_changes_nothing(bias, pool):
    def make(channels):
        return network([nn.Conv2d(4, 2, 1, bias=bias), nn.AvgPool2d(*pool)], 4, (8, 8))

    assert assert_matches_training_alone(make, [7, 12], 4).stacked


def two_clients():
    with drawing_from(torch.Generator().manual_seed(0)):
        module = network([Layer(4), Layer(7)], 4, (4, 4))
        pool = cohort.Pool(torch.randn(90, 1, 4, 4), torch.arange(90) % 3)
    net = cohort.Network(module, pool.x)
    return net, net.flatten(module).repeat(2, 1), pool


def train(net, rows, pool):
    shards, rngs = np.split(np.arange(90), [50]), [stream(0, 0), stream(0, 1)]
    return cohort.train(net, rows, pool, shards, rngs, cohort.sgd(0.01), batch_size=45).models


def test_threads_give_the_same_models():
    world = two_clients()
    with torch_threads(1):
        alone = train(*world)
    with torch_threads(3):
        shared = train(*world)
    dense = slice(world[0].layers["1.first.0"].start, world[0].layers["2.second.2"].stop)
    torch.testing.assert_close(alone[:, dense], shared[:, dense], atol=1e-6, rtol=0)


@pytest.mark.parametrize("layer", ["1.first.0", "1.first.2", "2.second.2"])
def test_one_nan_reaches_the_head_of_its_client_alone(layer):
    net, rows, pool = two_clients()
    healthy = train(net, rows, pool)
    rows[1, net.layers[layer].start] = torch.nan
    trained = train(net, rows, pool)
    assert cohort.diverged(trained[:, net.layers[net.head]]) == [1]
    assert torch.equal(trained[0], healthy[0])


def test_samples_with_other_channels_never_enter_the_kernels():
    module = nn.Sequential(Layer(2), nn.Flatten(), nn.Linear(5 * 16, 3))
    net = cohort.Network(module, torch.ones(2, 2, 4, 4))
    with pytest.raises(ValueError, match="shape that it was made for"):
        cohort.predict(net, net.flatten(module)[None], torch.ones(2, 3, 4, 4))
