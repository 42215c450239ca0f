"""Annealed importance sampling (Neal, 2001), forwards and in reverse."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data, _memory
from fastrbm._arguments import count, generator_device
from fastrbm._backends import faults
from fastrbm._ranks import Ranks
from fastrbm.views.protocol import Viewable, view_of

# Without data, this many chains and sweeps of the model's own stand in for it.
_PILOT_CHAINS, _PILOT_SWEEPS = 1000, 200

# Scouts are further reverse chains that start far from the data, to find modes that it lacks.
_SCOUTS = 32
_STRAY_NATS = 8.0

_LEAST_ESS = 10

# A reverse estimate this far below the forward one, beyond their errors, is due to the data.
_ATYPICAL_NATS = 1.0


class AISWarning(RuntimeWarning):
    """An estimate of log Z should not be trusted."""


@dataclass(frozen=True, eq=False)
class AISResult:
    """An estimate of log Z, in nats.

    Attributes:
        log_z: The forward estimate, ``base_log_z + logmeanexp(log_weights)``. It tends to be low,
            which flatters a likelihood.
        stderr: Its standard error, from the spread of the weights.
        ess: The effective sample size, between 1 and the number of chains.
        reverse_log_z: The estimate from annealing the other way, which tends to be high if the
            data is typical of the model, and can be far too low if it is not.
        reverse_stderr: Its standard error. Both are None if the reverse run was left out.
        doubts: Each reason not to trust the estimate.
        base_log_z: The exact log Z of the distribution that annealing starts from.
        log_weights: One float64 log-weight for each forward chain.
    """

    log_z: float
    stderr: float
    ess: float
    reverse_log_z: float | None
    reverse_stderr: float | None
    doubts: tuple[str, ...]
    base_log_z: float = field(repr=False)
    log_weights: Tensor = field(repr=False)


def ais(
    model: Viewable,
    *,
    n_steps: int = 10_000,
    n_chains: int = 100,
    data: Any = None,
    reverse: bool = True,
    generator: torch.Generator | None = None,
    distributed: bool | None = None,
) -> AISResult:
    """Estimate log Z, and give an `AISWarning` if the estimate should not be trusted.

    Args:
        n_steps: The number of steps from the base to the model, each a sweep.
        n_chains: The number of independent runs.
        data: Rows like the model's samples, such as its training set. The base is fitted to them
            and the reverse run starts from them. Without, the model's own chains stand in.
        reverse: Whether to anneal back as well. That more than doubles the time, and is the one
            check that can reveal a mode which every forward chain missed.
        distributed: Whether all ranks make this call with the same model, and divide the chains
            among them. By default they do, under torchrun or in a process group.

    Example:
        >>> model = fastrbm.RBM(20, 10)
        >>> estimate = ais(model, n_steps=200)
        >>> abs(estimate.log_z - fastrbm.exact_log_z(model)) < 0.01
        True
    """
    n_steps, n_chains = count("n_steps", n_steps), count("n_chains", n_chains, least=2)
    view = view_of(model)
    view.certify()
    ranks, generator = _join(model, distributed, generator, n_steps, n_chains, reverse)
    n_own = len(range(ranks.rank, n_chains, ranks.size))
    view.require_chains(n_own)
    if data is None:
        rows = view.sweep(view.random_start(_PILOT_CHAINS, generator), _PILOT_SWEEPS, generator)[0]
    else:
        rows = view.rows("data", data)
    path, betas = view.path(rows), schedule(n_steps)
    bases = ranks.gather(path.base_log_z.item())
    base_log_z = bases[0]

    def pooled(log_weights: Tensor, sign: int) -> Tensor:
        """Each rank has fitted a base of its own, so the weights are referred to rank 0's."""
        parts = ranks.gather(log_weights + sign * (bases[ranks.rank] - base_log_z))
        return torch.cat(parts).to(log_weights.device)

    device = generator_device(generator, rows.device)
    picks = torch.randint(len(rows), (n_own,), generator=generator, device=device)
    start = path.start(rows[picks.to(rows.device)])

    # The first sweep, at β = 0, forgets the start.
    log_weights = pooled(path.anneal(start, betas, generator)[1], 1)
    log_ratio, stderr, ess = summarise(log_weights).tolist()
    log_z, doubts = base_log_z + log_ratio, []
    more_would_help = n_chains <= _LEAST_ESS or ess < max(_LEAST_ESS, n_chains / 10)
    if n_chains <= _LEAST_ESS:
        doubts.append(f"{n_chains} chains are too few to judge the error")
    elif more_would_help:
        doubts.append(f"the effective sample size is {ess:.1f} of {n_chains} chains")

    reverse_log_z = reverse_stderr = None
    if reverse:
        starts = view.random_start, view.scattered_start
        scouts = path.start(torch.cat([draw(_SCOUTS // 2, generator)[0] for draw in starts]))
        together = tuple(torch.cat(pair) for pair in zip(start, scouts, strict=True))
        _, own = path.anneal(together, reversed_schedule(betas), generator)
        reverse_weights = torch.cat([pooled(own[:n_own], -1), pooled(own[n_own:], -1)])
        log_ratio, reverse_stderr, _ = summarise(reverse_weights[:n_chains]).tolist()
        reverse_log_z = base_log_z - log_ratio
        gap = abs(reverse_log_z - log_z)
        noise = 3 * math.hypot(stderr, reverse_stderr)
        if log_z - reverse_log_z > _ATYPICAL_NATS + noise:
            doubts.append(
                f"the reverse estimate is {gap:.2f} nats below the forward one, as the model gives "
                "much of the data almost no probability, which more steps do not mend"
            )
        elif gap > min(1.0, 0.05 + noise):
            more_would_help = True
            doubts.append(f"the forward and reverse estimates are {gap:.2f} nats apart")
        # The mean hides a minority of reverse chains that come from a mode of their own. Run
        # forwards, their paths would have outweighed every forward chain.
        excess = -reverse_weights - log_weights.max()
        if strays := int((excess > _STRAY_NATS).sum()):
            more_would_help = True
            doubts.append(
                f"{strays} reverse chains came from where no forward chain went, with up to "
                f"{excess.max():.0f} nats more weight"
            )

    faults.raise_reported(log_weights.device)
    if doubts:
        advice = "Raise n_steps and n_chains" + (", and pass data." if data is None else ".")
        if not more_would_help:
            advice = "Compare model.sample with the data." if data is not None else "Pass data."
        message = f"Do not trust log Z = {log_z:.2f}: {', and '.join(doubts)}. {advice}"
        warnings.warn(message, AISWarning, stacklevel=2)
    return AISResult(
        log_z, stderr, ess, reverse_log_z, reverse_stderr, (*doubts,), base_log_z, log_weights
    )


def _join(
    model: Viewable,
    distributed: bool | None,
    generator: torch.Generator | None,
    n_steps: int,
    n_chains: int,
    reverse: bool,
) -> tuple[Ranks, torch.Generator | None]:
    """Return the ranks that share the chains, and this one's generator."""
    parameters = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    device = parameters[0].device if parameters else torch.device("cpu")
    ranks = Ranks.join(distributed, device)
    if ranks.size == 1:
        return ranks, generator
    ranks.agree(
        "ais",
        {
            "n_steps": n_steps,
            "n_chains": n_chains,
            "reverse": bool(reverse),
            "the checksum of the model's parameters": _data.checksum(parameters),
        },
    )
    count("With this many ranks, n_chains", n_chains, least=ranks.size)
    return ranks, ranks.stream(generator, device)


def schedule(n_steps: int) -> Tensor:
    """Return ``n_steps + 1`` inverse temperatures from 0 to 1.

    They crowd towards 1, where a trained model's modes part and its chains slow down.
    """
    _memory.require(32 * n_steps, torch.device("cpu"), f"{n_steps:,} steps", "Lower n_steps.")
    return 1 - torch.linspace(1, 0, n_steps + 1, dtype=torch.float64).square()


def reversed_schedule(betas: Tensor) -> Tensor:
    """Rows of data are not samples of the model, so they first settle at β = 1."""
    return torch.cat([betas.new_ones(max(100, (len(betas) - 1) // 10)), betas.flip(0)])


def summarise(log_weights: Tensor) -> Tensor:
    """Stack the log of the chains' mean weight, its standard error, and their effective number."""
    n = len(log_weights)
    log_mean = log_weights.logsumexp(0) - math.log(n)
    relative = (log_weights - log_mean).exp()
    return torch.stack([log_mean, relative.std(0) / math.sqrt(n), n / relative.square().mean(0)])
