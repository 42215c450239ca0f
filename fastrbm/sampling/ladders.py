"""Ladders of inverse temperatures: checking one, and moving its rungs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import values

# Added to each swap rate, so that a pair without swaps neither divides by zero nor closes its gap.
_RATE_FLOOR = 1e-3

# A gap keeps this share of the ladder's mean gap, which float32 can tell apart near 1.
_LEAST_GAP = 1e-4

# What each rule makes the gaps proportional to, from the gaps and the swap rates.
RULES: dict[str, Callable[[Tensor, Tensor], Tensor] | None] = {
    "equalise": lambda gaps, rates: gaps * rates,
    "cho": lambda gaps, rates: rates,
    "fixed": None,
}


def checked(betas: Any) -> tuple[float, ...]:
    """Return a tensor or a list as a ladder, if it is one."""
    try:
        ladder = torch.as_tensor(betas, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError("betas must be a tensor or a list of numbers.") from error
    if ladder.ndim != 1 or len(ladder) < 2:
        raise ValueError(
            f"betas must list at least 2 values, not have shape {tuple(ladder.shape)}."
        )
    values.check(values.of_ladder(ladder))
    return tuple(ladder.tolist())


def adapted(betas: Tensor, rates: Tensor, rule: str, damping: float) -> Tensor:
    """Move the inner rungs by a rule, from each pair's swaps per attempt. The ends stay."""
    if (proportions := RULES[rule]) is None:
        return betas
    gaps = betas.diff()
    gaps = gaps.clamp(min=_LEAST_GAP * gaps.mean() + torch.finfo(gaps.dtype).tiny ** 0.5)
    target = proportions(gaps, rates.to(gaps) + _RATE_FLOOR)
    shares = torch.lerp(target / target.sum(), gaps / gaps.sum(), damping).cumsum(0)
    inner = betas[0] + (1 - betas[0]) * shares[:-1]
    return torch.cat([betas[:1], inner.clamp(max=1), betas[-1:]]).cummax(0).values
