"""The distillation notebook's picture."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedlib.data import Dataset
from fedlib.report import panels, plain

_CLASSES = 10


def gallery(
    data: Dataset, synthetic: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> tuple[Figure, pd.DataFrame]:
    """A column per class: a real image, then the last of each named set of images and labels.

    Also returns each image's mean pixel, which stands for the plotted numbers.
    """
    classes = min(_CLASSES, data.classes)
    firsts = np.unique(data.y, return_index=True)[1][:classes]
    real = data.images(firsts).numpy() * data.std[:, None, None] + data.mean[:, None, None]
    rows = {"real": (real, data.y[firsts]), **synthetic}
    channels, height, width = data.shape
    sheet = np.ones((len(rows), height + 1, classes, width + 1, 3))
    plotted = []
    for row, (name, (images, labels)) in enumerate(rows.items()):
        for label, image in dict(zip(labels.tolist(), images, strict=True)).items():
            if label < classes:
                pixels = image[: 3 if channels == 3 else 1].transpose(1, 2, 0)
                sheet[row, :height, label, :width] = pixels.clip(0, 1)
                plotted.append({"images": name, "class": label, "mean_pixel": image.mean()})
    fig, (ax,) = panels(1, figsize=(1.2 + 0.7 * classes, 0.4 + 0.7 * len(rows)))
    picture = sheet.reshape(len(rows) * (height + 1), -1, 3)
    edges = (-0.5, classes - 0.5, len(rows) - 0.5, -0.5)
    ax.imshow(picture, extent=edges, interpolation="nearest")
    ax.set_xticks(range(classes), map(plain, data.class_names[:classes]), fontsize=7)
    ax.set_yticks(range(len(rows)), map(plain, rows))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return fig, pd.DataFrame(plotted).sort_values("class", kind="stable")
