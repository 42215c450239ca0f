"""Samples beside the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fastrbm import SampleQuality, _memory
from fastrbm._arguments import count
from fastrbm.plots import _figures
from fastrbm.quality import sets
from fastrbm.storage.atomic import PathLike

_BINS = 50
# Subspace iteration converges faster with a few directions to spare.
_SPARE, _ITERATIONS = 16, 12


def pca_overlay(
    samples: Any,
    data: Any,
    *,
    n_categories: int | None = None,
    data_weight: Any = None,
    components: Sequence[int] = (1, 2),
    n: int = 5000,
    path: PathLike | None = None,
) -> Figure:
    """Draw samples over the data on two of the data's principal components, with histograms.

    Args:
        samples: As for `sample_quality`. So are ``data``, ``n_categories`` and ``data_weight``.
        components: The two to draw, counted from 1.
        n: The most rows of each set to use. Of more, it takes a fixed random choice.
    """
    samples, data, weight = sets.pair(samples, data, n_categories, data_weight)
    n, width = count("n", n, least=2), data.shape[1] * (n_categories or 1)
    if not isinstance(components, Sequence) or len(components) != 2:
        raise TypeError(f"components must be two numbers such as (1, 2), not {components!r}.")
    chosen = [count(f"components[{i}]", k) - 1 for i, k in enumerate(components)]
    generator = torch.Generator().manual_seed(0)
    data = data[sets.shuffled(len(data), weight, generator)[:n]]
    samples = samples[sets.shuffled(len(samples), None, generator)[:n]]
    if max(chosen) >= min(len(data), width):
        raise ValueError(
            f"components asks for number {max(chosen) + 1}, but {len(data)} rows of {width} values "
            f"have only {min(len(data), width)}."
        )
    n_bytes = 8 * width * (len(data) + len(samples))
    _memory.require(n_bytes, data.device, "The principal components", "Make n smaller.")
    theirs, ours = _features(data, n_categories), _features(samples, n_categories)
    mean = theirs.mean(0)
    directions = _directions(theirs.sub_(mean), max(chosen) + 1, generator)[:, chosen]
    points = (theirs @ directions).numpy(), (ours.sub_(mean) @ directions).numpy()
    shares = np.square(points[0]).sum(0) / max(theirs.norm().item() ** 2, 1e-300)

    figure = _figures.new(7, 7)
    (top, corner), (main, side) = figure.subplots(
        2, 2, sharex="col", sharey="row", width_ratios=[5, 1], height_ratios=[1, 5]
    )
    edges = [np.histogram_bin_edges(x, _BINS) for x in np.concatenate(points).T]
    size = float(np.clip(12_000 / max(map(len, points)), 4, 25))
    for xy, label, colour in zip(points, ("data", "samples"), ("0.3", "C3"), strict=True):
        main.scatter(*xy.T, s=size, c=colour, alpha=0.4, linewidths=0, label=label, rasterized=True)
        style: dict[str, Any] = {"density": True, "histtype": "step", "color": colour}
        top.hist(xy[:, 0], edges[0], **style)
        side.hist(xy[:, 1], edges[1], orientation="horizontal", **style)
    across, up = (
        f"component {k + 1} ({share:.1%} of the data's variance)"
        for k, share in zip(chosen, shares, strict=True)
    )
    main.set(xlabel=across, ylabel=up)
    top.set(title="Samples on the data's principal components", yticks=[])
    side.set_xticks([])
    corner.legend(*main.get_legend_handles_labels(), loc="center", markerscale=2, frameon=False)
    corner.set_axis_off()
    return _figures.saved(figure, path)


def moments(quality: SampleQuality, *, path: PathLike | None = None) -> Figure:
    """Draw the samples' means and covariances against the data's, from `sample_quality`."""
    if not isinstance(quality, SampleQuality):
        raise TypeError(
            f"quality must be what fastrbm.sample_quality returned, not {type(quality).__name__}."
        )
    figure = _figures.new(9, 4.7)
    titles = (
        f"Means (correlation {quality.mean_correlation:.3f})",
        f"Covariances (correlation {quality.covariance_correlation:.3f}, slope "
        f"{quality.covariance_slope:.2f})",
    )
    panels = zip(figure.subplots(1, 2), (quality.means, quality.covariances), titles, strict=True)
    for ax, values, title in panels:
        ours, theirs = values.numpy()
        size = 12 if len(ours) <= 2000 else 4
        ax.scatter(theirs, ours, s=size, alpha=0.5, linewidths=0, rasterized=True)
        if len(ours):
            ends = values.min().item(), values.max().item()
            ax.plot(ends, ends, ":", color="0.4")
        ax.set(title=title, xlabel="data", ylabel="samples")
        ax.locator_params(nbins=6)
        ax.grid(True, alpha=0.3)
    return _figures.saved(figure, path)


def _features(rows: Tensor, n_categories: int | None) -> Tensor:
    if n_categories is None:
        return rows.double()
    code = rows.new_zeros(*rows.shape, n_categories, dtype=torch.float64)
    return code.scatter_(2, rows.long()[..., None], 1.0).flatten(1)


def _directions(centred: Tensor, n: int, generator: torch.Generator) -> Tensor:
    """Return ``n`` principal directions as columns, whose largest entries are positive."""
    basis = centred.new_empty(centred.shape[1], n + _SPARE).normal_(generator=generator)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    directions: Tensor = basis @ torch.linalg.svd(centred @ basis, full_matrices=False).Vh[:n].T
    return directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
