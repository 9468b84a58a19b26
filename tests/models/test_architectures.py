import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedlib.data import load_dataset
from fedlib.errors import InputError
from fedlib.models import ARCHITECTURES, build, flops, label, named_layers

GREY, COLOUR = (1, 28, 28), (3, 32, 32)
SMALL = ["cnn", "lenet", "vgg-small"]


def make(name, shape, classes=10, seed=0):
    return build(name, shape, classes, np.random.default_rng(seed))


def parameters(module):
    return sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize(
    ("shape", "classes", "count", "P", "L"),
    [
        (GREY, 10, 2_266_448, 85_822, 5),
        (COLOUR, 10, 4_749_904, 121_278, 7),
        (COLOUR, 100, 4_765_024, 128_928, 7),
    ],
)
def test_the_cnn_has_the_published_flops(shape, classes, count, P, L):
    cnn = make("cnn", shape, classes)
    assert (flops(cnn, shape), parameters(cnn)) == (count, P)
    assert sum(hasattr(layer, "weight") for layer in cnn.children()) == L


def test_flops_by_hand_and_without_side_effects():
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
    # 16 outputs of 18 products, a bias and two for BatchNorm; then 16 x 3 products.
    assert flops(module, (2, 4, 4)) == 2 * (16 * (18 + 1 + 2) + 48)
    assert module.training and module[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count", "features"),
    [
        ("cnn-wide", COLOUR, 10, 128 * 28 + 2 * 128 * 1153 + 2049 * 10, 2048),
        ("vgg5", GREY, 26, 3_624_640 + 513 * 26, 512),
        ("resnet18", COLOUR, 10, 11_173_962 + 2 * (64 * 64 * 9 + 128), 512),  # one block more
        ("resnet50", COLOUR, 10, 23_520_842, 2048),
        ("densenet121", COLOUR, 10, 1_000_618, 384),
        ("dla", COLOUR, 10, 16_291_386, 512),
    ],
)
def test_the_large_networks_have_their_known_sizes(name, shape, classes, count, features):
    module = make(name, shape, classes).eval()
    assert module(torch.zeros(1, *shape)).shape == (1, classes)
    head = module.get_submodule(named_layers(name)["last_layer"])
    assert (parameters(module), parameters(head)) == (count, (features + 1) * classes)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_network_takes_the_other_kind_of_image_in_an_odd_size(name):
    shape = (3 if name.startswith("vgg") else 1, 17, 34)
    module = make(name, shape, 7).eval()
    assert module(torch.zeros(1, *shape)).shape == (1, 7)
    assert all(parameters(module.get_submodule(part)) for part in named_layers(name).values())


@pytest.mark.parametrize("name", SMALL)
def test_the_small_networks_fit_a_batch_of_real_digits(name):
    digits = load_dataset("digits")
    x, y = digits.images(range(20)), digits.labels(range(20))
    module = make(name, digits.shape).eval()  # no dropout, so that nothing here is random
    for _ in range(100):
        gradients = torch.autograd.grad(F.cross_entropy(module(x), y), list(module.parameters()))
        with torch.no_grad():
            for weight, gradient in zip(module.parameters(), gradients, strict=True):
                weight -= 0.003 * gradient.sign()
    assert module(x).argmax(1).equal(y)


def test_the_spine_reads_the_halves_in_turn():
    module, seen = make("vgg-small", (1, 8, 8)).eval(), []
    for i in range(1, 5):
        step = module.get_submodule(f"fc_spinal_layer{i}")
        step.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    x = torch.linspace(-1, 1, 64).view(1, 1, 8, 8)
    assert module(x).exp().sum().item() == pytest.approx(1)
    halves = module.l2(module.l1(x)).flatten(1).chunk(2, dim=1)
    assert seen[0][0].equal(halves[0])
    for i in (1, 2, 3):
        assert seen[i][0].equal(torch.cat([halves[i % 2], seen[i - 1][1]], dim=1))


def test_vgg_convolutions_start_with_the_authors_variance():
    weight = make("vgg5", GREY).l3[0].weight
    assert weight.var().item() == pytest.approx(2 / (9 * 256), rel=0.02)


def test_only_the_generator_decides_the_initial_weights():
    before = torch.get_rng_state()
    a, b, c = (make("lenet", GREY, seed=seed).fc3.weight for seed in (1, 1, 2))
    assert a.equal(b) and not a.equal(c) and torch.get_rng_state().equal(before)


@pytest.mark.parametrize("name", SMALL)
def test_tiny_images_are_taken_down_to_four_pixels(name):
    assert make(name, (3, 4, 9))(torch.zeros(2, 3, 4, 9)).shape == (2, 10)
    with pytest.raises(InputError, match="at least 4 x 4 pixels, and these are 3 x 9"):
        make(name, (3, 3, 9))


def test_an_unknown_architecture_lists_the_valid_ones():
    assert label("vgg5") == "VGG-5 (Spinal FC)"
    with pytest.raises(InputError, match="Did you mean 'resnet50'"):
        make("resnet-50", GREY)
