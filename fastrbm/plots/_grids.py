"""Filters and samples: a grid of images, or for other data a heat map."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from fastrbm import _data
from fastrbm._arguments import count
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.piaf import PIAF
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.scaled import Scaled
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.plots import _figures, _images
from fastrbm.storage.atomic import PathLike

_MOST_LABELS, _LONGEST_LABEL = 40, 24


@torch.no_grad()
def filters(
    model: Any,
    *,
    shape: Sequence[int] | None = None,
    n: int = 64,
    columns: Sequence[str] | None = None,
    ax: Axes | None = None,
    path: PathLike | None = None,
) -> Figure:
    """Draw the weights between the visibles and the ``n`` strongest hidden units, strongest first.

    They are those of the first layer of the machine beneath any wrappers. A real visible's are
    measured in its standard deviation, so the data's units do not matter. A categorical site's
    are shown by their norm, in the gauge of `fix_gauge`.

    Args:
        model: Any model, or a fitted `RBMTransformer`.
        shape: That of an image, as for `samples`. So are ``columns`` and ``ax``.
    """
    model, notes = getattr(model, "model_", model), []
    while isinstance(model, Scaled | PIAF | Recurrent):
        if isinstance(model, Scaled) and columns is None:
            columns = model.columns
        if isinstance(model, PIAF):
            notes.append("on the flow's output")
        model = model.base
    weights = _first_weights(model)
    if isinstance(model, BoltzmannMachine) and len(model.tensors().weights) > 1:
        notes.append("of the first layer")
    order = weights.nan_to_num().norm(dim=1).argsort(descending=True, stable=True)[: count("n", n)]
    which = f"the {n} strongest of {len(weights)}" if n < len(weights) else "strongest first"
    title, weights = f"{' '.join(['Filters', *notes])}: {which}", weights[order]
    largest = weights.nan_to_num().abs().amax(1, keepdim=True).clamp(min=1e-30)
    if (images := _images.as_images(weights / largest, shape)) is not None:
        key = "red positive, blue negative" if images.shape[-1] == 1 else "grey is zero"
        ax = _grid(ax, images, "RdBu_r", -1, 1, f"{key}; each to its own scale")
    else:
        limit, domain = largest.max().item(), model.domain
        key = "weight" if domain.discrete else "weight, in standard deviations"
        key = "norm of a site's weights" if domain.categories else key
        colours, low = ("Reds", 0.0) if domain.categories else ("RdBu_r", -limit)
        ax = _heat_map(ax, weights, columns, colours, low, limit, key)
        ax.set_ylabel("hidden unit")
        stride = -(-len(order) // (_MOST_LABELS // 2))
        ax.set_yticks(range(0, len(order), stride), map(str, order[::stride].tolist()))
    ax.set_title(title)
    return _figures.saved(_root(ax), path)


def samples(
    rows: Any,
    *,
    shape: Sequence[int] | None = None,
    n: int = 64,
    columns: Sequence[str] | None = None,
    ax: Axes | None = None,
    path: PathLike | None = None,
) -> Figure:
    """Draw the first ``n`` rows, as images if they are such and else as a heat map.

    Args:
        rows: ``(rows, n_visible)``, or images that have their shape already. NaN is left blank.
        shape: ``(height, width)``, with 3 channels before or after for colour, or ``(n_visible,)``
            for no image. By default rows that make a square of 8 x 8 or more are images.
        columns: Names for the columns of a heat map.
        ax: Axes of your own figure to draw in.
    """
    if hasattr(rows, "tocsr"):
        rows = rows.tocsr()
    if getattr(rows, "ndim", 0) > 1 and not getattr(rows, "is_sparse", False):
        columns = getattr(rows, "columns", None) if columns is None else columns
        rows = rows[: count("n", n)]  # Before anything copies a large data set
    rows = torch.atleast_2d(_data.as_real("rows", _data.with_gaps(rows)))[: count("n", n)]
    if not rows.numel():
        raise ValueError(f"rows is empty: its shape is {tuple(rows.shape)}.")
    shape = rows.shape[1:] if shape is None and rows.ndim > 2 else shape
    rows = rows.detach().flatten(1).cpu().double()
    rows = rows.where(rows.isfinite(), torch.nan)
    lows, highs = _images.bounds(rows)
    low, high = lows.min().item(), highs.max().item()
    if in_unit_range := low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    if (images := _images.as_images(rows, shape)) is not None:
        low, high = (min(low, 0.0), max(high, 0.0)) if low == high else (low, high)
        ax = _grid(ax, images, "gray", low, high, f"black is {low:.3g}, white {high:.3g}")
    else:
        if not in_unit_range:
            rows = (rows - lows) / (highs - lows).clamp(min=1e-300)
        key = "value" if in_unit_range else "0 is a column's least, 1 its greatest"
        ax = _heat_map(ax, rows, columns, "viridis", 0, 1, key)
        ax.set_ylabel("row")
    ax.set_title("Samples")
    return _figures.saved(_root(ax), path)


def _first_weights(model: Any) -> Tensor:
    """Return a row for each hidden unit."""
    if isinstance(model, SpikeSlabRBM):
        weight, log_variance = model.weight, cast(Tensor | None, model.log_precision)
    elif isinstance(model, BoltzmannMachine):
        (weight, *_), _, log_variance = model.tensors()
    else:
        raise TypeError(
            f"model must be a fastrbm model or a fitted RBMTransformer, not {type(model).__name__}."
        )
    # A spike-and-slab RBM's weights are fields, not shifts, so its precision divides them.
    rows = weight.detach().cpu().double().T
    if n_categories := model.domain.categories:
        sites = rows.reshape(len(rows), -1, n_categories)
        return (sites - sites.mean(2, keepdim=True)).square().sum(2).sqrt()
    return rows if log_variance is None else rows * torch.exp(-0.5 * log_variance.cpu().double())


def _grid(ax: Axes | None, images: Tensor, colours: str, low: float, high: float, key: str) -> Axes:
    picture = _images.mosaic(images)
    if ax is None:
        aspect = min(max(picture.shape[0] / picture.shape[1], 0.15), 1.3)
        ax = _figures.new(6, 0.6 + 6 * aspect).subplots()
    if picture.shape[-1] == 1:
        plane = picture[..., 0].numpy()
        ax.imshow(plane, cmap=colours, vmin=low, vmax=high, interpolation="nearest")
    else:
        opaque = ~picture.isnan().any(-1, keepdim=True)
        shades = ((picture - low) / (high - low)).nan_to_num().clamp(0, 1)
        ax.imshow(torch.cat([shades, opaque], -1).numpy(), interpolation="nearest")
    # Between grey images, the gaps have a colour that none of them has.
    grey = colours == "gray" and picture.shape[-1] == 1
    ax.set(xlabel=key, xticks=[], yticks=[], facecolor="#7f9db5" if grey else "0.2")
    return ax


def _heat_map(
    ax: Axes | None,
    rows: Tensor,
    columns: Sequence[str] | None,
    colours: str,
    low: float,
    high: float,
    key: str,
) -> Axes:
    if columns is not None and len(columns) != rows.shape[1]:
        raise ValueError(f"columns must have {rows.shape[1]} names, not {len(columns)}.")
    ax = _figures.new(8, 5.5).subplots() if ax is None else ax
    image = ax.imshow(rows.numpy(), cmap=colours, vmin=low, vmax=high, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=key)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if columns is None:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set_xlabel("column")
    else:
        stride = -(-len(columns) // _MOST_LABELS)
        names = [str(name)[:_LONGEST_LABEL] for name in list(columns)[::stride]]
        # A name with two dollar signs is no formula.
        ax.set_xticks(range(0, len(columns), stride), names, rotation=90, parse_math=False)
    return ax


def _root(ax: Axes) -> Figure:
    return ax.figure.figure
