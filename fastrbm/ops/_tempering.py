"""Parallel tempering: fused sweeps and swaps of a layered model, and swaps alone for any model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm._backends import swaps
from fastrbm._backends.choice import choose, choose_for
from fastrbm._backends.problem import Exchange, Ladder
from fastrbm.ops._checks import Arguments, Placement
from fastrbm.ops._crossing import (
    MISFIT,
    MODEL,
    as_samples,
    check_call,
    count_steps,
    empty_state,
    is_key,
    problem_of,
    unswept,
)
from fastrbm.ops._random import define_random, resolve_key, sampling_mode
from fastrbm.ops._signatures import Checked, Optionals
from fastrbm.units.codes import flatten
from fastrbm.units.unit import Unit


@dataclass(frozen=True, eq=False)
class TemperedResult:
    """What `tempered_gibbs` returns, for R rungs. All but the state is int64.

    Attributes:
        state: An ``(R, ..., n_l)`` tensor for each layer. Entry ``r`` is at ``betas[r]``.
        accepted: ``(R - 1, ...)``: the swaps made between each rung and the next.
        attempted: ``(R - 1,)``: the swaps tried there, in each chain.
        round_trips: ``(...)``: the journeys from the first rung to the last and back that ended.
        parity: The next round's, to pass to the next call.
        headings: ``(R, ...)``: how far each replica's journey has come, to pass to the next call.
    """

    state: tuple[Tensor, ...]
    accepted: Tensor
    attempted: Tensor
    round_trips: Tensor
    parity: Tensor
    headings: Tensor


torch.export.register_dataclass(TemperedResult, serialized_type_name="fastrbm.ops.TemperedResult")


def tempered_gibbs(
    state: Optionals,
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    *,
    base: Sequence[Unit],
    betas: Tensor | Sequence[float],
    steps: int = 1,
    parity: int | Tensor = 0,
    headings: Tensor | None = None,
    clamp: Optionals | None = None,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> TemperedResult:
    """Run ``steps`` rounds of parallel tempering on the path that `anneal` describes.

    A round draws the odd layers, tries to swap every other pair of neighbouring rungs with the even
    layers summed out, and draws the even layers. The even and the odd pairs take turns.

    Args:
        state: An ``(R, ..., n_l)`` tensor for each layer, with a rung for each of ``betas``. The
            other batch axes count independent chains, and only along those may the parameters and
            ``clamp`` vary. Held values move with their replica, so give every rung the same.
        base: The layers at β = 0.
        betas: Two or more values in [0, 1] that ascend to 1.
        parity: The first round tries the pairs ``(j, j + 1)`` in which ``j + parity`` is even.
        headings: Those of an earlier call, so that journeys across calls count as round trips.

    The other arguments are those of `gibbs`.

    Example:
        >>> layers, start = (Bernoulli(0.5), Bernoulli(0.5)), (torch.ones(3, 10, 6), None)
        >>> result = tempered_gibbs(
        ...     start, [torch.randn(6, 4)], layers, base=layers, betas=[0, 0.5, 1], steps=9
        ... )
        >>> result.state[0][-1].shape, result.attempted
        (torch.Size([10, 6]), tensor([5, 4]))
    """
    steps, arguments = count_steps(steps), Arguments(weights, layers)
    start, clamp = arguments.start(state, clamp)
    parameters, codes = flatten(arguments.path(layers, base))
    betas, batch = arguments.betas(betas), arguments.batch
    if not batch or (batch[0] != 1 and batch[0] != betas.shape[0]):
        raise ValueError(
            f"state must have a first axis for the {betas.shape[0]} betas, but the batch shape is "
            f"{tuple(batch)}."
        )
    for x in [*parameters, *clamp]:
        if x is not None and x.ndim > len(batch) and x.shape[0] != 1:
            raise ValueError(
                "The layers, base and clamp must be the same on every rung, but one of their "
                f"tensors has shape {tuple(x.shape)} for the batch shape {tuple(batch)}."
            )
    batch[0] = betas.shape[0]
    key, parity = resolve_key(weights[0], generator, key), _parity(arguments, parity)
    if headings is None:
        headings = key.new_full(batch, swaps.UNMARKED)
    elif list(arguments.placed("headings", headings, torch.int64).shape) != batch:
        raise ValueError(f"headings must have shape {tuple(batch)}, not {tuple(headings.shape)}.")
    if steps == 0:
        result, headings = unswept(batch, start), headings.clone()
        accepted, round_trips = torch.zeros_like(headings[1:]), torch.zeros_like(headings[0])
    else:
        call = Checked(batch, start, arguments.weights, parameters, codes, clamp)
        *result, accepted, headings, round_trips = call.run(
            _TEMPERED_GIBBS, _tempered_gibbs, key, betas, parity, headings, steps
        )
    # Each operation is a launch on a GPU, so one vector gives both the next parity and the turns.
    odd = (torch.arange(steps % 2, steps % 2 + len(betas), device=key.device) + parity) % 2
    attempted = odd[:-1] * (steps % 2) + steps // 2
    return TemperedResult(
        as_samples(result, weights[0]), accepted, attempted, round_trips, odd[0], headings
    )


@overload
def replica_exchange(
    state: Tensor,
    log_ratio: Tensor,
    *,
    parity: int | Tensor,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def replica_exchange(
    state: Sequence[Tensor],
    log_ratio: Tensor,
    *,
    parity: int | Tensor,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[tuple[Tensor, ...], Tensor]: ...


def replica_exchange(
    state: Tensor | Sequence[Tensor],
    log_ratio: Tensor,
    *,
    parity: int | Tensor,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[Tensor | tuple[Tensor, ...], Tensor]:
    """Swap the states of neighbouring rungs by Metropolis's rule, for any model.

    Args:
        state: An ``(R, ..., n)`` tensor, or several that move together. Each may have any dtype,
            and any shape after the batch's.
        log_ratio: ``(R - 1, ...)``. With ``p_j`` the law of rung ``j``, entry ``j`` is
            ``log p_j(x_{j+1}) + log p_{j+1}(x_j) - log p_j(x_j) - log p_{j+1}(x_{j+1})``.
        parity: Only the pairs ``(j, j + 1)`` in which ``j + parity`` is even are read and tried.

    Returns:
        The new state, without gradient, and an ``(R - 1, ...)`` mask of the swaps made.

    Example:
        >>> replica_exchange(torch.tensor([[10], [20], [30]]), torch.tensor([0.5, 0.5]), parity=1)
        (tensor([[10],
                [30],
                [20]]), tensor([False,  True]))
    """
    place = Placement("log_ratio", log_ratio)
    if not log_ratio.is_floating_point():
        raise TypeError(f"log_ratio must have a floating-point dtype, not {log_ratio.dtype}.")
    if log_ratio.ndim == 0 or log_ratio.shape[0] == 0:
        raise ValueError(
            "log_ratio must have a first axis for the pairs of rungs, with at least one, but its "
            f"shape is {tuple(log_ratio.shape)}."
        )
    if not isinstance(state, Tensor | tuple | list):
        raise TypeError(f"state must be a tensor or a tuple of them, not {type(state).__name__}.")
    tensors = [state] if isinstance(state, Tensor) else list(state)
    batch = log_ratio.shape[0] + 1, *log_ratio.shape[1:]
    for index, x in enumerate(tensors):
        name = "state" if isinstance(state, Tensor) else f"state[{index}]"
        if place.placed(name, x).shape[: len(batch)] != batch:
            raise ValueError(
                f"The shape of {name} must begin with {batch}, as that of log_ratio is "
                f"{tuple(log_ratio.shape)}, but it is {tuple(x.shape)}."
            )
    key = resolve_key(log_ratio, generator, key, "log_ratio")
    *result, swapped = _REPLICA_EXCHANGE(tensors, log_ratio, _parity(place, parity), key)
    return result[0] if isinstance(state, Tensor) else tuple(result), swapped


def _parity(place: Placement, parity: int | Tensor) -> Tensor:
    if not isinstance(parity, Tensor):
        return torch.full((), count("parity", parity, least=0) % 2, device=place.device)
    if place.placed("parity", parity, torch.int64).ndim:
        raise ValueError(f"parity must be one number, not of shape {tuple(parity.shape)}.")
    return parity


def _is_parity(parity: Tensor) -> bool:
    return (parity.shape, parity.dtype) == ((), torch.int64)


def _tempered_gibbs(*arguments: Any) -> list[Tensor]:
    *model, key, betas, parity, headings, steps = arguments
    problem = problem_of(*model)
    check_call(problem, key, steps, annealed=True)
    if not (
        _is_parity(parity)
        and (list(headings.shape), headings.dtype) == (list(problem.batch), torch.int64)
        and betas.shape == headings.shape[:1]
        and betas.numel() > 1
    ):
        raise ValueError(MISFIT)
    with sampling_mode(key.device):
        ladder = Ladder(betas, parity, headings.contiguous())
        state, *tallies = choose_for(problem).tempered_gibbs(problem, key, ladder, steps)
    return [*state, *tallies]


def _fake_tempered_gibbs(*arguments: Any) -> list[Tensor]:
    *model, _, _, _, headings, _ = arguments
    tallies = headings[1:], headings, headings[0]
    return [*empty_state(*model), *(x.new_empty(x.shape) for x in tallies)]


def _replica_exchange(
    state: Sequence[Tensor], log_ratio: Tensor, parity: Tensor, key: Tensor
) -> list[Tensor]:
    batch = len(log_ratio) + 1, *log_ratio.shape[1:]
    if not (is_key(key) and _is_parity(parity)) or any(
        x.shape[: len(batch)] != batch or x.device != key.device for x in state
    ):
        raise ValueError(MISFIT)
    with sampling_mode(key.device):
        state = [x.contiguous() for x in state]
        exchange = Exchange(state, log_ratio.double().contiguous(), parity, key)
        # Swaps compute nothing in the states' dtypes, so every backend takes them all.
        result, swapped = choose(key).replica_exchange(exchange)
    return [*result, swapped]


def _fake_replica_exchange(
    state: Sequence[Tensor], log_ratio: Tensor, parity: Tensor, key: Tensor
) -> list[Tensor]:
    swapped = log_ratio.new_empty(log_ratio.shape, dtype=torch.bool)
    return [*(x.new_empty(x.shape) for x in state), swapped]


_TEMPERED_GIBBS = define_random(
    f"tempered_gibbs({MODEL}, Tensor key, Tensor betas, Tensor parity, Tensor headings, "
    "SymInt steps) -> Tensor[]",
    _tempered_gibbs,
    _fake_tempered_gibbs,
)
_REPLICA_EXCHANGE = define_random(
    "replica_exchange(Tensor[] state, Tensor log_ratio, Tensor parity, Tensor key) -> Tensor[]",
    _replica_exchange,
    _fake_replica_exchange,
)
