"""Annealed importance sampling (Neal, 2001), forwards and in reverse."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._arguments import count
from fastrbm._backends import faults
from fastrbm._backends.choice import without_autocast
from fastrbm._ranks import Ranks
from fastrbm.modes import search
from fastrbm.partition import estimates
from fastrbm.views.protocol import Viewable, view_of

# More stray reverse chains than this are reported.
_MOST_STRAYS = 0.03

_LEAST_ESS = 10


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
        reverse_log_z: The estimate from annealing the other way, which tends to be high.
        reverse_stderr: Its standard error. Both are None if the reverse run was left out.
        doubts: Each reason not to trust the estimate.
        base_log_z: The exact log Z of the base that a chain starts from, on average.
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


@torch.no_grad()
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

    Each of the model's modes gets chains that start from a base of its own.

    Args:
        n_steps: The sweeps of a chain. It may spend them on several shorter runs.
        n_chains: The number of independent runs.
        data: Further rows at which to look for modes. A fitted model remembers its own, and any
            model is searched, so this helps only where a mode is hard to find.
        reverse: Whether to anneal back as well. That doubles the time, and shows how low the
            forward estimate may be.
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
    if isinstance(model, torch.nn.Module):
        _data.require_numbers(model)
    view.certify()
    ranks, generator = _join(model, distributed, generator, n_steps, n_chains, reverse)
    view.require_chains(math.ceil(n_chains / ranks.size))
    rows = None if data is None else view.rows("data", data)
    with without_autocast(view.given().device):
        population = search.explore(view, rows, n_steps, generator)
        estimate = estimates.of_pool(view, population, n_chains, reverse, generator, ranks)
        if estimate is None:
            found = search.of_model(view, population, n_steps, n_chains // 2, generator)
            estimate = estimates.both_ways(found, n_steps, n_chains, reverse, generator, ranks)

    log_weights = estimate.log_weights[:, 0]
    log_z, stderr, ess = estimate.forward[:, 0].tolist()
    doubts = []
    if n_chains <= _LEAST_ESS:
        doubts.append(f"{n_chains} chains are too few to judge the error")
    elif ess < max(_LEAST_ESS, n_chains / 10):
        doubts.append(f"the effective sample size is {ess:.1f} of {n_chains} chains")
    reverse_log_z = reverse_stderr = None
    if estimate.reverse is not None:
        reverse_log_z, reverse_stderr, strays = estimate.reverse[:, 0].tolist()
        if (gap := abs(reverse_log_z - log_z)) > min(
            1, 0.05 + 3 * math.hypot(stderr, reverse_stderr)
        ):
            doubts.append(f"the forward and reverse estimates are {gap:.2f} nats apart")
        # The mean hides a minority of reverse chains that come from a mode of their own.
        if strays > _MOST_STRAYS:
            doubts.append(f"{strays:.0%} of the reverse chains came from where no forward one went")

    faults.raise_reported(log_weights.device)
    if doubts:
        advice = "Raise n_steps and n_chains."
        message = f"Do not trust log Z = {log_z:.2f}: {', and '.join(doubts)}. {advice}"
        warnings.warn(message, AISWarning, stacklevel=3)
    base_log_z = estimate.base_log_z.item()
    return AISResult(
        log_z,
        stderr,
        ess,
        reverse_log_z,
        reverse_stderr,
        (*doubts,),
        base_log_z,
        log_weights - base_log_z,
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
    parameters = list(model.parameters()) if hasattr(model, "parameters") else []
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
