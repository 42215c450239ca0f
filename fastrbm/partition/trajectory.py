"""A ladder of models from a training run, and log Z along it."""

import copy
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm._arguments import amount, count
from fastrbm.partition import bennett
from fastrbm.partition.annealing import ais
from fastrbm.partition.enumeration import exact_log_z
from fastrbm.sampling import rungs, stages
from fastrbm.sampling.rungs import Rung
from fastrbm.sampling.tempering import TemperingWarning
from fastrbm.sampling.trajectory import TrajectoryTempering, started
from fastrbm.views.protocol import joined

# Up to this many units are enumerated.
EXACT_UNITS = 14

# The chains form this many groups that share nothing, and whose scatter gives the error.
_GROUPS = 8

# An estimate takes samples from at most this many of its steps.
_MOST_DRAWS = 50

# Below this chance of a swap, two rungs' samples overlap too little for the error to be trusted.
_LEAST_ACCEPTANCE = 0.02


@dataclass(frozen=True, eq=False)
class TrajectoryEstimate:
    """An estimate of the last rung's log Z, in nats.

    Attributes:
        log_z: That of the first rung, plus Bennett's estimate of each ratio on the way.
        stderr: Its standard error, from independent groups of chains and the first rung's own.
        rung_log_z: The estimate for every rung, of which ``log_z`` is the last.
        swap_rates: The mean chance of a swap between each rung and the next.
    """

    log_z: float
    stderr: float
    rung_log_z: tuple[float, ...] = field(repr=False)
    swap_rates: tuple[float, ...] = field(repr=False)


class Trajectory(nn.Module):
    """Models of one kind and size, from one that mixes by itself to the one that is wanted.

    `fit` builds one under `TrajectoryTempering`, which samples with it. `save` and `load` take it.

    Args:
        models: Two or more, each close enough to the next to swap samples with it. They are
            copied, without any wrappers, to the tuple ``.models``.
        log_z: That of each model, if known. It becomes the tuple ``.log_z``, which is else None.

    Example:
        >>> models = [fastrbm.RBM(6, 4) for _ in range(3)]
        >>> estimate = Trajectory(models).estimate_log_z(n_steps=10)
        >>> abs(estimate.log_z - fastrbm.exact_log_z(models[-1])) < 0.01
        True
    """

    def __init__(self, models: Iterable[Any], *, log_z: Iterable[float] | None = None) -> None:
        super().__init__()
        if not isinstance(models, Iterable):
            raise TypeError(f"models must be a list of models, not {type(models).__name__}.")
        self.rungs = nn.ModuleList(copy.deepcopy(rungs.rung_of(x)) for x in models)
        if len(self.models) < 2:
            raise ValueError(f"A trajectory needs at least 2 models, not {len(self.models)}.")
        first, *others = map(rungs.layout, self.models)
        for i, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"models[{i}] is {other}, but models[0] is {first}.")
        self.log_z = None if log_z is None else tuple(map(float, log_z))
        if self.log_z is not None and (
            len(self.log_z) != len(self) or not all(map(math.isfinite, self.log_z))
        ):
            raise ValueError(f"log_z must have a finite value for each of the {len(self)} models.")

    @property
    def models(self) -> tuple[Any, ...]:
        return tuple(self.rungs)

    def __len__(self) -> int:
        return len(self.rungs)

    def __repr__(self) -> str:
        return f"<Trajectory of {len(self)} {type(self.rungs[0]).__name__} models>"

    def thinned(
        self,
        swap_rate: float = 0.25,
        *,
        n_chains: int = 512,
        generator: torch.Generator | None = None,
    ) -> "Trajectory":
        """Return a shorter ladder with the same ends, on which a step costs less.

        From each rung that is kept it goes to the furthest one that swaps with it at this rate,
        by ``n_chains`` samples of each, and so skips what the noise of training has added.
        """
        if amount("swap_rate", swap_rate) >= 1:
            raise ValueError(f"swap_rate must lie between 0 and 1, not {swap_rate}.")
        models, kept = self.models, [len(self) - 1]
        models[0].view().require_chains(len(self) * count("n_chains", n_chains))
        states = stages.climbed(models, n_chains, generator)
        own = [rungs.energy(*pair) for pair in zip(models, states, strict=True)]

        def chance(i: int, j: int) -> float:
            lower = own[i] - rungs.energy(models[j], states[i])
            return rungs.acceptance(lower, rungs.energy(models[i], states[j]) - own[j])

        while top := kept[0]:
            kept.insert(0, next((i for i in range(top) if chance(i, top) >= swap_rate), top - 1))
        log_z = self.log_z and [self.log_z[i] for i in kept]
        return Trajectory((models[i] for i in kept), log_z=log_z)

    def estimate_log_z(
        self, *, n_steps: int = 200, n_chains: int = 128, generator: torch.Generator | None = None
    ) -> TrajectoryEstimate:
        """Estimate log Z afresh, from new chains and with no use of ``.log_z``.

        Args:
            n_steps: The steps of `TrajectoryTempering`, of which the second half count.
            n_chains: The chains on each rung; at least 16, and rounded up to a multiple of 8.
        """
        n_steps = count("n_steps", n_steps, least=2)
        each = math.ceil(count("n_chains", n_chains, least=2 * _GROUPS) / _GROUPS)
        self.models[0].view().require_chains(len(self) * each * _GROUPS)
        start, variance = first_log_z(self.models[0], generator)
        gains = self._gains(n_steps, each, generator)
        ratios = [bennett.log_ratio(*pair) for pair in gains]
        # The jackknife leaves out each group in turn.
        others = ~torch.eye(_GROUPS, dtype=torch.bool, device=gains.device)
        totals = [sum(bennett.log_ratio(*pair[:, kept]) for pair in gains) for kept in others]
        variance += (_GROUPS - 1) * torch.tensor(totals, dtype=torch.float64).var(False).item()
        rates = tuple(rungs.acceptance(*pair.flatten(1)) for pair in gains)
        log_z = tuple(accumulate(ratios, initial=start))
        if min(rates) < _LEAST_ACCEPTANCE:
            pair = rates.index(min(rates))
            warnings.warn(
                f"Do not trust log Z = {log_z[-1]:.2f}: rungs {pair} and {pair + 1} swap with a "
                f"chance of only {min(rates):.2g}. Add models between them.",
                TemperingWarning,
                stacklevel=2,
            )
        return TrajectoryEstimate(log_z[-1], math.sqrt(variance), log_z, rates)

    def _gains(self, n_steps: int, each: int, generator: torch.Generator | None) -> Tensor:
        """Return the arguments of Bennett's ratio, as ``(pairs, 2, groups, samples)``."""
        sampler, top = TrajectoryTempering(self), self.models[-1]
        # Resampling ties together the chains of one start, so each group has a start of its own.
        starts = [
            stages.climbed(self.models, each, generator, groups=_GROUPS) for _ in range(_GROUPS)
        ]
        state = started([joined(groups) for groups in zip(*starts, strict=True)])
        state["warned"] = True
        n_draws = min(n_steps // 2, _MOST_DRAWS)
        apart, draws = n_steps // 2 // n_draws, []
        state, _ = sampler.step(top, state, repeats=n_steps - n_draws * apart, generator=generator)
        for _ in range(n_draws):
            state, _ = sampler.step(top, state, repeats=apart, generator=generator)
            for i, (lower, upper) in enumerate(pairwise(self.models)):
                both = tuple(x[i : i + 2].flatten(0, 1) for x in state["chains"])
                draws.append(rungs.energy(lower, both) - rungs.energy(upper, both))
        gains = torch.stack(draws).view(n_draws, len(self) - 1, 2, _GROUPS, each)
        return gains.movedim(0, -1).flatten(-2)


def first_log_z(model: Rung, generator: torch.Generator | None) -> tuple[float, float]:
    """Return log Z and its variance, for a model that is near independent units."""
    if model.view().n_enumerated <= EXACT_UNITS:
        return exact_log_z(model), 0.0
    estimate = ais(model, n_steps=200, n_chains=128, generator=generator, distributed=False)
    return estimate.log_z, estimate.stderr**2
