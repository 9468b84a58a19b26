import numpy as np
import pytest

from fedlib.models import build, named_layers
from fedlib.userfiles.selecting.heads import classifiers, named


def linear(**layers):
    """Shapes from layer=(inputs, outputs), with __ for a dot."""
    shapes = {}
    for name, (inputs, outputs) in layers.items():
        name = name.replace("__", ".")
        shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
    return shapes


@pytest.mark.parametrize("name", ["cnn", "lenet", "vgg-small"])
@pytest.mark.parametrize("classes", [2, 6, 10, 16, 32, 84, 120, 128])  # many equal another width
def test_our_own_classifiers_are_found(name, classes):
    module = build(name, (1, 16, 16), classes, np.random.default_rng(0))
    (found,) = classifiers({key: tuple(t.shape) for key, t in module.state_dict().items()})
    assert found.startswith(named_layers(name)["last_layer"])


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (linear(z=(64, 32), a=(32, 10)), "a"),
        (linear(fc=(64, 32), decide=(32, 10)), "decide"),  # shapes outrank a usual name
        (linear(fc2=(64, 32), fc1=(32, 10)), "fc1"),
        (linear(net__2=(64, 10), net__9=(10, 10), net__10=(10, 10)), "net.10"),
        (linear(fc1=(10, 64), fc2=(64, 10)), "fc2"),
        (linear(only=(8, 8)) | {"embedding.weight": (500, 8)}, "only"),
        (linear(blocks__0__qkv=(8, 24), blocks__1__qkv=(8, 24), head=(8, 5)), "head"),
        ({"c1.weight": (8, 3, 3, 3), "c2.weight": (5, 8, 1, 1)}, "c2"),
    ],
)
def test_the_classifier_is_found_in_any_key_order(shapes, expected):
    assert classifiers(shapes) == classifiers(dict(reversed(shapes.items()))) == [expected]


@pytest.mark.parametrize(
    "heads",
    [
        {"fc": (32, 10), "aux": (32, 10)},
        {"head": (32, 10), "age": (32, 3)},
        {"heads__0": (32, 10), "heads__1": (32, 10)},
        {"task__0__fc": (32, 10), "task__1__fc": (32, 10)},
    ],
)
def test_two_heads_are_never_guessed_between(heads):
    found = classifiers(linear(body=(64, 32), **heads))
    assert sorted(found) == sorted(name.replace("__", ".") for name in heads)


@pytest.mark.parametrize("classes", [1, 2, 3, 10])
def test_a_vits_classifier_is_found_though_it_has_as_many_outputs_as_an_image_has_channels(classes):
    shapes = linear(classifier=(16, classes))
    shapes |= {"embeddings.cls_token": (1, 1, 16), "embeddings.projection.weight": (16, 3, 4, 4)}
    for block in (0, 1):
        widths = {"intermediate__dense": (16, 64), "output__dense": (64, 16), "qkv": (16, 48)}
        shapes[f"layer.{block}.relative_position_bias_table"] = (49, 3)
        shapes |= linear(**{f"layer__{block}__{name}": pair for name, pair in widths.items()})
    assert classifiers(shapes) == ["classifier"]


def test_a_name_may_omit_the_prefix_or_add_weight():
    shapes = linear(model__fc=(4, 3), model__aux_fc=(4, 3))
    assert named(shapes, ["head", "fc"]) == named(shapes, ["model.fc.weight"]) == ["model.fc"]
