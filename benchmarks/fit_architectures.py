"""Show that each large architecture can fit a small batch of real images.

python benchmarks/fit_architectures.py fashion-mnist cifar10
"""

import sys

import torch
import torch.nn.functional as F

from fedlib.cohort import default_device
from fedlib.data import Dataset, load_dataset
from fedlib.models import build, label
from fedlib.seeds import drawing_from, stream, torch_stream

LARGE = ("vgg5", "resnet18", "resnet50", "densenet121", "dla")
IMAGES, MOST_STEPS, GOAL = 8, 100, 0.2


def fit(name: str, dataset: Dataset) -> tuple[int, float, float, int]:
    """Adam until the loss is below GOAL: the steps, the first and last loss, the right answers."""
    rng, device = stream(0, "fit", name), default_device()
    batch = stream(0, "batch").choice(len(dataset), IMAGES, replace=False)
    x, y = dataset.images(batch).to(device), dataset.labels(batch).to(device)
    module = build(name, dataset.shape, dataset.classes, rng).to(device)
    optimiser = torch.optim.Adam(module.parameters(), lr=3e-4, fused=True)
    losses = []
    with drawing_from(torch_stream(rng, device)):
        while True:
            logits = module(x)
            loss, right = F.cross_entropy(logits, y), int((logits.argmax(1) == y).sum())
            losses.append(loss.item())
            if (losses[-1] < GOAL and right == IMAGES) or len(losses) > MOST_STEPS:
                return len(losses) - 1, losses[0], losses[-1], right
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()


def main(names: list[str]) -> int:
    print("dataset,model,steps,first_loss,last_loss,right,images")
    fitted = True
    for dataset in map(load_dataset, names or ["fashion-mnist", "cifar10"]):
        for name in LARGE:
            steps, first, last, right = fit(name, dataset)
            row = f"{dataset.name},{label(name)},{steps},{first:.2f},{last:.2f},{right},{IMAGES}"
            print(row, flush=True)
            fitted &= last < GOAL and right == IMAGES
    return 0 if fitted else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
