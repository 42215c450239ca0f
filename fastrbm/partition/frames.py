"""A log Z for each frame of a sequence, where the frames' models differ in their biases."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm._backends import faults
from fastrbm.modes import search
from fastrbm.partition import enumeration, estimates
from fastrbm.partition.annealing import AISWarning
from fastrbm.views.protocol import View, joined

# Work is divided so that its largest tensor has about this many elements.
_ELEMENTS = 2**21

# This many of the chains that look for a frame's modes start at the frame.
_AT_THE_FRAME = 2

# A frame is in doubt if its two estimates are this far apart, beyond three standard errors.
_FAR_APART = 1.0


def tilted(view: View, tilts: Tensor, max_units: int) -> Tensor:
    """Return the exact log Z with each row of ``tilts`` added to the enumerated units' biases."""
    columns = tilts.double().T

    def terms(bits: Tensor) -> Tensor:
        return view.log_marginal(bits)[:, None] + bits.to(columns) @ columns

    return enumeration.summed(view, terms, max_units, _ELEMENTS // max(len(tilts), 512))


def exact(view: View, n_rows: int, width: int, max_units: int) -> Tensor:
    """Return the exact log Z of each of the ``n_rows`` models that ``view`` holds."""
    size = _ELEMENTS // max(n_rows * width, 512)
    return enumeration.summed(view, lambda bits: view.log_marginal(bits[:, None]), max_units, size)


@dataclass(frozen=True, eq=False)
class FrameAISResult:
    """Estimates of each frame's log Z in nats, as ``(batch, time)`` float64 with zeros as padding.

    The fields are those of `AISResult`, but the doubts are about all the frames together.
    """

    log_z: Tensor = field(repr=False)
    stderr: Tensor = field(repr=False)
    ess: Tensor = field(repr=False)
    reverse_log_z: Tensor | None = field(repr=False)
    reverse_stderr: Tensor | None = field(repr=False)
    doubts: tuple[str, ...]


def ais(
    view: View,
    rows: Tensor,
    spread: Callable[[Tensor], Tensor],
    *,
    n_steps: int,
    n_chains: int,
    reverse: bool,
    generator: torch.Generator | None,
) -> FrameAISResult:
    """Anneal the models of a slice of the frames at a time. Also look for modes at ``rows``."""
    n_steps, n_chains = count("n_steps", n_steps), count("n_chains", n_chains, least=2)
    whole, landmarks = view.given(), cast(Tensor, view.modes)
    if n_chains < len(landmarks):  # So few chains can only serve the likeliest modes.
        landmarks = landmarks[search.TYPICAL :][:n_chains]
    size = max(1, _ELEMENTS // (max(n_chains, 32) * rows.shape[1]))
    forward, backward = (rows.new_zeros(3, len(rows), dtype=torch.float64) for _ in range(2))
    for first in range(0, len(rows), size):
        part = slice(first, first + size)
        conditional = whole.take(part)
        own = conditional.start(rows[part].expand(_AT_THE_FRAME, -1, -1))
        state = joined([own, search.starts(conditional, landmarks, generator)])
        found = search.of_rows(conditional, state, n_steps, n_chains // 2, generator, n_chains)
        estimate = estimates.both_ways(found, n_steps, n_chains, reverse, generator)
        forward[:, part] = estimate.forward
        if estimate.reverse is not None:
            backward[:, part] = estimate.reverse
    faults.raise_reported(rows.device)

    doubts = _doubts(forward, backward if reverse else None, n_chains) if len(rows) else []
    if doubts:
        message = f"Do not trust the frames' log Z: {', and '.join(doubts)}. Raise n_steps."
        warnings.warn(message, AISWarning, stacklevel=4)
    log_z, stderr, ess = map(spread, forward)
    reverse_log_z, reverse_stderr = (spread(x) if reverse else None for x in backward[:2])
    return FrameAISResult(log_z, stderr, ess, reverse_log_z, reverse_stderr, (*doubts,))


def _doubts(forward: Tensor, backward: Tensor | None, n_chains: int) -> list[str]:
    doubts, n = [], forward.shape[1]
    if (ess := forward[2].mean().item()) < n_chains / 3:
        doubts.append(f"the mean effective sample size is {ess:.1f} of {n_chains} chains")
    if backward is not None:
        gaps, noise = backward[0] - forward[0], 3 * forward[1].hypot(backward[1])
        # The errors of the frames average out, and their bias does not.
        if (gap := gaps.mean().abs().item()) > min(1.0, 0.05 + noise.norm().item() / n):
            doubts.append(f"the forward and reverse estimates are {gap:.2f} nats a frame apart")
        elif far := int((gaps.abs() > _FAR_APART + noise).sum()):
            doubts.append(f"the two estimates are over a nat apart in {far} of {n} frames")
    return doubts
