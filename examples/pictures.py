"""The picture that the examples draw."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

import fastrbm
from fastrbm import plots


def save_samples_and_filters(model: fastrbm.RBM, data: Tensor, samples: Tensor, path: Path) -> None:
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plots.samples(data, ax=left)
    plots.samples(samples, ax=middle)
    plots.filters(model, ax=right)
    left.set_title("Test images")
    middle.set_title("Samples, from a random start")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
