from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedlib.cohort import Outputs
from fedlib.oneshot.augmentation import augmented_loss, crop


def test_a_crop_by_hand():
    images = torch.tensor([[1.0, 2], [3, 4]]).expand(2, 1, 2, 2)
    top, left = torch.tensor([[0], [1]]), torch.tensor([[1], [2]])
    found = crop(images, 1, top, left, mirror=torch.tensor([[False], [True]]))
    assert found[:, 0].tolist() == [[[0, 0], [1, 2]], [[0, 2], [0, 4]]]


def test_the_loss_shows_each_client_the_crops_of_its_own_draws():
    x = torch.arange(1.0, 101).view(10, 10).expand(2, 2, 1, 10, 10)
    # Down, across and mirror. A half is the middle of the nine places, and so no shift.
    draws = torch.tensor([[[0.5, 0.5, 0.9], [0.5, 0.5, 0.1]], [[0, 0.5, 0.9], [0.5, 0.999, 0.9]]])
    seen = []

    def run(images):
        seen.append(images[:, :, 0])
        return [Outputs(None, torch.zeros(2, 2, 3))]

    batch = SimpleNamespace(x=x, y=torch.zeros(2, 2).long(), rand=lambda n: draws, run=run)
    assert augmented_loss(batch).numpy() == pytest.approx(np.full((2, 2), np.log(3)))
    (same, mirrored), (lowered, moved_left) = seen[0]
    image = x[0, 0, 0]
    assert torch.equal(same, image) and torch.equal(mirrored, image.flip(1))
    assert torch.equal(lowered[4:], image[:6]) and not lowered[:4].any()
    assert torch.equal(moved_left[:, :6], image[:, 4:]) and not moved_left[:, 6:].any()
