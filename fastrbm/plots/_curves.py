"""How training, tempering and annealing went."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastrbm import AISResult, History
from fastrbm.plots import _figures
from fastrbm.sampling.tempering import TemperingInfo
from fastrbm.storage.atomic import PathLike

# A curve of more points than this has no markers.
_MOST_MARKERS = 40


def history(history: History, *, path: PathLike | None = None) -> Figure:
    """Draw the validation score if there is one, the loss and the learning rate, by epoch."""
    if not isinstance(history, History):
        raise TypeError(f"history must be what fit returned, not {type(history).__name__}.")
    if not history.loss:
        raise ValueError("history has no epochs to draw.")
    epochs, validated = range(1, len(history.loss) + 1), bool(history.validation)
    figure = _figures.new(7, 7.5 if validated else 5.2)
    panels = figure.subplots(2 + validated, sharex=True, height_ratios=[3] * validated + [3, 2])
    *_, loss, rate = panels
    if validated:
        _curve(panels[0], history.validation_epochs, history.validation)
        panels[0].set(title="Validation (higher is better)", ylabel="nats per row, or your score")
        if (best := history.best_epoch) is not None:
            score = history.validation[history.validation_epochs.index(best)]
            panels[0].plot(best, score, "*C3", ms=13, label=f"best: {score:.5g} at epoch {best}")
            panels[0].legend()
            for panel in panels:
                panel.axvline(best, color="C3", linestyle=":", linewidth=1)
    _curve(loss, epochs, history.loss, label="loss")
    if history.auxiliary_loss:
        _curve(loss, epochs, history.auxiliary_loss, label="of which the decoders' loss")
        loss.legend()
    else:
        loss.axhline(0, color="0.5", linewidth=0.8)
    loss.set(title="Contrastive loss (not a likelihood)", ylabel="nats per row")
    _curve(rate, epochs, history.learning_rate)
    rate.set(title="Learning rate", xlabel="epoch", ylim=(0, None))
    return _figures.saved(figure, path)


def ladder(run: History | TemperingInfo, *, path: PathLike | None = None) -> Figure:
    """Draw the rungs of parallel tempering, and how often each pair of neighbours swaps.

    Args:
        run: The history of a `fit` with `ParallelTempering`, or the info from one of its steps.
    """
    if not isinstance(run, History | TemperingInfo):
        raise TypeError(
            "run must be the history from fit, or the info from a step of ParallelTempering, not "
            f"{type(run).__name__}."
        )
    if not len(run.betas):
        raise ValueError("run has no ladder. Fit with sampler=fastrbm.ParallelTempering(...).")
    figure = _figures.new(7, 6)
    rungs, swaps = figure.subplots(2, sharex=True)
    if isinstance(run, History):
        betas, rates = np.array(run.betas), np.array(run.swap_rates)
        epochs, shades = range(1, len(betas) + 1), colormaps["viridis"]
        for beta, shade in zip(betas.T, np.linspace(0.9, 0, betas.shape[1]), strict=True):
            _curve(rungs, epochs, beta, color=shades(shade))
        edges = np.arange(len(betas) + 1) + 0.5, np.arange(betas.shape[1])
        mesh = swaps.pcolormesh(*edges, rates.T, vmin=0, vmax=1, cmap="magma")
        figure.colorbar(mesh, ax=swaps, label="swaps per attempt")
        swaps.set(xlabel="epoch", ylabel="rung (0 is the hottest)")
        swaps.yaxis.set_major_locator(MaxNLocator(integer=True))
        lowest = f"lowest at the end: {rates[-1].min():.2g}"
    else:
        betas, rates = np.array(run.betas.tolist()), np.array(run.swap_rates.tolist())
        _curve(rungs, range(len(betas)), betas)
        swaps.bar(np.arange(len(rates)) + 0.5, rates, width=0.9)
        swaps.set(xlabel="rung (0 is the hottest)", ylabel="swaps per attempt", ylim=(0, 1))
        lowest = f"lowest: {rates.min():.2g}"
    rungs.set(title="Ladder", ylabel="β (1 is the model)", ylim=(-0.05, 1.05))
    swaps.set_title(f"Swaps between neighbours ({lowest})")
    return _figures.saved(figure, path)


def ais_weights(result: AISResult, *, path: PathLike | None = None) -> Figure:
    """Draw each chain's own estimate of log Z, and how evenly the chains share the weight."""
    if not isinstance(result, AISResult):
        raise TypeError(f"result must be what fastrbm.ais returned, not {type(result).__name__}.")
    log_weights = result.log_weights.cpu()
    n, estimates = len(log_weights), (result.base_log_z + log_weights[log_weights.isfinite()])
    figure = _figures.new(9, 4.2 + 0.3 * len(result.doubts))
    spread, shares = figure.subplots(1, 2)
    spread.hist(estimates.numpy(), bins=min(60, 1 + int(2 * n**0.5)), color="0.7")
    for name, log_z, stderr, colour, line in (
        ("forward", result.log_z, result.stderr, "C0", "-"),
        ("reverse", result.reverse_log_z, result.reverse_stderr, "C1", "--"),
    ):
        if log_z is not None and stderr is not None:
            label = f"{name}: {log_z:.3f} ± {stderr:.2g}"
            spread.axvline(log_z, color=colour, linestyle=line, label=label)
            spread.axvspan(log_z - stderr, log_z + stderr, color=colour, alpha=0.2, linewidth=0)
    spread.set(title="log Z by each chain", xlabel="nats", ylabel="chains")
    spread.margins(y=0.3)  # Room for the legend
    spread.locator_params(axis="x", nbins=5)
    spread.locator_params(axis="y", integer=True)
    spread.ticklabel_format(axis="x", useOffset=False)
    spread.legend(loc="upper left", framealpha=1)
    held = log_weights.softmax(0).sort(descending=True).values.cumsum(0)
    shares.plot(range(n + 1), [0, *held.tolist()], label="these chains")
    shares.plot([0, n], [0, 1], ":", color="0.4", label="equal weights")
    shares.set(xlabel="chains, heaviest first", ylabel="share of the total weight")
    shares.set_title(f"Effective sample size: {result.ess:.1f} of {n}")
    shares.legend(loc="lower right")
    if result.doubts:
        lines = [f"Doubt: {doubt}" for doubt in result.doubts]
        figure.suptitle("\n".join(lines), color="C3", fontsize="medium", wrap=True)
    return _figures.saved(figure, path)


def _curve(ax: Axes, x: Any, y: Any, **style: Any) -> None:
    ax.plot(x, y, marker="." if len(x) <= _MOST_MARKERS else None, **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.grid(True, alpha=0.3)
