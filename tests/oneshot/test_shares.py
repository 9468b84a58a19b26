import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fedlib.errors import InputError
from fedlib.oneshot.privacy import share_error
from fedlib.oneshot.shares import (
    FROZEN,
    estimate_shares,
    power_law_shares,
    signals,
    smoothed_counts,
)

COUNTS = torch.tensor([120, 0, 60, 0, 100, 20, 0, 0])


def trained_head(counts, width, steps):
    """Softmax regression on ReLU features of Gaussian classes."""
    rng = torch.Generator().manual_seed(0)
    y = torch.repeat_interleave(counts)
    centres = torch.randn(len(counts), width, generator=rng)
    h = (centres[y] + torch.randn(len(y), width, generator=rng)).relu() * (16 / width) ** 0.5
    weight = (2 * torch.rand(len(counts), width, generator=rng) - 1) / width**0.5
    bias = torch.zeros(len(counts))
    for _ in range(steps):
        residual = F.one_hot(y, len(counts)) - (h @ weight.T + bias).softmax(dim=1)
        weight, bias = weight + 0.3 * residual.T @ h / len(y), bias + 0.3 * residual.mean(dim=0)
    return weight, bias


def test_two_classes_by_hand():
    # The mean row is (1, 0), so the rows have learnt (2, -1) and (-2, 1). The noise is 2 * 1/2.
    layer = [torch.tensor([[3.0, -1], [-1, 1]])], [torch.tensor([2.0, 0])]
    energy, offset = signals(*layer)
    assert energy[0].tolist() == pytest.approx([1.6, 0.4])
    assert offset[0].tolist() == pytest.approx([5**-0.5, -(5**-0.5)])
    assert FROZEN == (2.5, 2.0, 0.3, 0.25)  # docs/coverage.md reports on exactly these
    gap = math.log((1 + 5**2.5) / (1 + 1.25**2.5)) + 0.6 / 5**0.5
    gap *= 1 - 0.25**2 / (gap / 2) ** 2
    assert float(estimate_shares(*layer)[0, 0]) == pytest.approx(1 / (1 + math.exp(-gap)))


def test_the_power_law_by_hand():
    # The energies of this layer are as 4 to 1, and its offsets are 2 / √5 apart.
    layer = [torch.tensor([[3.0, -1], [-1, 1]])], [torch.tensor([2.0, 0])]
    odds = 4**3.1 * math.exp(0.36 * 2 / 5**0.5)
    assert power_law_shares(*layer)[0].tolist() == pytest.approx(
        [odds / (1 + odds), 1 / (1 + odds)]
    )


def test_the_power_law_gives_an_empty_layer_equal_shares():
    assert power_law_shares([torch.zeros(4, 3)]).tolist() == [[0.25] * 4]


@pytest.mark.parametrize(("width", "steps"), [(32, 100), (256, 30), (256, 400)])
def test_shares_are_recovered_at_any_width_and_training_length(width, steps):
    weight, bias = trained_head(COUNTS, width, steps)
    shares = estimate_shares([weight], [bias])
    assert share_error(shares, COUNTS[None]) < 0.2  # a uniform guess misplaces 0.56
    assert shares[0, COUNTS == 0].sum() < 0.05


def test_an_untrained_layer_is_uniform():
    weight, bias = trained_head(COUNTS, 512, steps=0)
    layers = [weight, torch.zeros(8, 3), torch.ones(8, 1)]
    torch.testing.assert_close(estimate_shares(layers, [bias] * 3), torch.full((3, 8), 1 / 8))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scale_does_not_matter_and_classes_have_no_order(scale):
    weight, bias = trained_head(COUNTS, 32, 50)
    changed = estimate_shares([scale * weight.flip(0)], [scale * bias.flip(0)])
    torch.testing.assert_close(changed.flip(1), estimate_shares([weight], [bias]))


def test_models_of_any_width_type_and_bias_are_estimated_independently():
    (w0, b0), (w1, _) = trained_head(COUNTS, 32, 50), trained_head(COUNTS.flip(0), 64, 50)
    together = estimate_shares([w0.double().numpy(), w1.half()], [b0.numpy(), None])
    alone = torch.cat([estimate_shares(w0[None], b0[None]), estimate_shares([w1])])
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("weights", "biases", "message"),
    [
        ([np.ones((3, 2)), np.ones((4, 2))], None, "Model 1's .* 3 classes"),
        ([np.ones((3, 2))], [np.ones(2)], "Model 0's .* 3 classes"),
        ([np.ones((3, 2)), np.full((3, 2), np.nan)], None, "Model 1's .* NaN"),
        ([np.ones((3, 2))], [np.full(3, np.inf)], "Model 0's .* infinite"),
        ([np.ones((3, 2))], [], "1 weights and 0 biases"),
    ],
)
def test_bad_layers_are_named(weights, biases, message):
    with pytest.raises(InputError, match=message):
        estimate_shares(weights, biases)


def test_counts_get_half_a_sample():
    assert smoothed_counts(torch.tensor([[0.75, 0.25, 0]]), [8]).tolist() == [[6.5, 2.5, 0.5]]
