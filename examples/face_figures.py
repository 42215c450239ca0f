"""The figures of the face experiment."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fastrbm

_SHOWN_FACES = 10


def _epochs(history: fastrbm.History) -> range:
    return range(1, len(history.loss) + 1)


def ladder(adaptive: fastrbm.History, fixed: fastrbm.History) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    left, *others = figure.subplots(1, 3)
    left.plot(_epochs(adaptive), adaptive.betas, color="0.3")
    left.set(title="The adaptive ladder", xlabel="epoch", ylabel="β")
    for axes, name, history in zip(others, ("adaptive", "fixed"), (adaptive, fixed), strict=True):
        pairs = [f"{i + 1}-{i + 2}" for i in range(len(history.swap_rates[0]))]
        axes.plot(_epochs(history), history.swap_rates, label=pairs, linewidth=1)
        axes.set(title=f"Swaps per attempt, {name} ladder", xlabel="epoch", ylim=(-0.02, 1.02))
    others[-1].legend(title="rungs, hottest first", loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def activities(runs: Mapping[str, Sequence[Tensor]]) -> Figure:
    figure = Figure(figsize=(12, 2.2 * len(runs)), layout="constrained")
    grid = figure.subplots(len(runs), 3, sharex=True, sharey=True)
    for row, (name, layers) in zip(grid, runs.items(), strict=True):
        for layer, (axes, means) in enumerate(zip(row, layers, strict=True), 1):
            image = axes.imshow(
                means, cmap="RdBu_r", vmin=0, vmax=1, aspect="auto", interpolation="nearest"
            )
            axes.set_title(f"{name}: layer {layer}", fontsize=9)
    figure.supxlabel("hidden unit")
    figure.supylabel("face")
    figure.colorbar(image, ax=grid, label="mean-field activity")
    return figure


def learning_rate(history: fastrbm.History) -> Figure:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(_epochs(history), history.learning_rate)
    axes.set(title="The adaptive rate in joint training", xlabel="epoch", ylabel="learning rate")
    axes.set_ylim(bottom=0)
    return figure


def completions(methods: Mapping[str, Tensor]) -> Figure:
    figure = Figure(figsize=(12, 1.1 * len(methods)), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(len(methods)), methods.items(), strict=True):
        side = math.isqrt(rows.shape[1])
        some = rows[:: max(1, len(rows) // _SHOWN_FACES)][:_SHOWN_FACES].view(-1, side, side)
        axes.imshow(torch.cat(list(some), dim=1), cmap="gray", vmin=0, vmax=255)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(textwrap.fill(name, 11), rotation=0, ha="right", va="center")
    return figure
