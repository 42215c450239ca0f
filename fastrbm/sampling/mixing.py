"""How fast any chains forget where they were."""

import math
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._backends import values

_LEAST_DRAWS = 4


def autocorrelation_time(draws: Any) -> Tensor:
    """Return ``1 + 2 Σ ρ(lag)`` in steps: ``(n_draws, n_chains, ...) -> (...)``, in float64.

    ``draws`` holds any quantities, recorded after each step of any sampler; a vector is one chain.
    Correlations are measured against the variance over all chains, so chains that are stuck apart
    give a time near twice their length. The sum ends by Geyer's initial monotone sequence. A
    quantity that never changes says nothing of mixing, and gives NaN.

    Example:
        >>> twice = torch.randn(5000, 20).repeat_interleave(2, dim=0)
        >>> round(autocorrelation_time(twice).item())
        2
    """
    draws = _checked(draws)
    n_draws, n_chains = draws.shape[:2]
    columns = draws.reshape(n_draws, n_chains, math.prod(draws.shape[2:]))
    pieces = columns.split(max(1, 2**21 // (n_draws * n_chains)), dim=2)
    return torch.cat([_time(piece.double()) for piece in pieces]).view(draws.shape[2:])


def effective_sample_size(draws: Any) -> Tensor:
    """Return how many independent samples would give as precise a mean as all of ``draws``.

    That is their number over `autocorrelation_time`, whose shapes it has.
    """
    draws = _checked(draws)
    return autocorrelation_time(draws).reciprocal() * math.prod(draws.shape[:2])


def _checked(draws: Any) -> Tensor:
    if isinstance(draws, list | tuple) and draws and isinstance(draws[0], Tensor):
        draws = torch.stack(list(draws))
    draws = _data.as_real("draws", draws).detach()
    draws = draws[:, None] if draws.ndim == 1 else draws
    if draws.ndim == 0 or len(draws) < _LEAST_DRAWS or draws.shape[1] == 0:
        raise ValueError(
            f"draws must have shape (n_draws, n_chains, ...), with at least {_LEAST_DRAWS} draws "
            f"of one chain, not {tuple(draws.shape)}."
        )
    values.require(draws.isfinite(), draws, "draws", "be finite")
    return draws  # type: ignore[no-any-return]


def _time(draws: Tensor) -> Tensor:
    n_draws, n_chains, n_columns = draws.shape
    if n_columns == 0:
        return draws.new_empty(0)
    draws = draws - draws[0, 0]  # A constant becomes exactly zero.
    means = draws.mean(0)
    power = torch.fft.rfft(draws - means, 2 * n_draws, dim=0).abs().square().mean(1)
    within = torch.fft.irfft(power, dim=0)[:n_draws] / n_draws
    total = within[0] + (means.var(0) if n_chains > 1 else 0)
    correlation = 1 - (within[0] * n_draws / (n_draws - 1) - within) / total
    correlation[0] = 1
    pairs = correlation[: n_draws // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    time = 2 * pairs.cummin(0).values.clamp(min=0).sum(0) - 1
    # Chains that alternate can beat independent draws, but not without bound.
    time = time.clamp(min=min(1, 1 / math.log10(n_draws * n_chains)))
    return torch.where(total > 0, time, math.nan)
