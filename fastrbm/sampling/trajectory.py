"""Parallel trajectory tempering (Béreux, Decelle, Furtlehner, Rosset and Seoane, 2025)."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, TypedDict, runtime_checkable

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm._arguments import count
from fastrbm._backends import swaps
from fastrbm.sampling import rungs, stages
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.rungs import Rung
from fastrbm.sampling.tempering import TemperingWarning
from fastrbm.views.protocol import State, Viewable, view_of

# A pair is reported once it has had this many turns and attempts in a row without a swap.
_IDLE_TURNS, _IDLE_ATTEMPTS = 10, 200


@runtime_checkable
class Rungs(Protocol):
    """What the sampler needs of a `Trajectory`."""

    @property
    def models(self) -> Sequence[Any]: ...


class TrajectoryState(TypedDict):
    """A plain dict, so that ``torch.load`` takes it. Only the first key is public."""

    chains: State  # (R, n_chains, units) for each layer, with R rungs from the earliest
    headings: Tensor
    rounds: int
    swap_rates: Tensor  # (R - 1,) The latest known
    idle: Tensor  # (R - 1,) The turns since each pair's last swap
    warned: bool


@dataclass(frozen=True, eq=False)
class TrajectoryInfo:
    """What a step did.

    Attributes:
        sweeps: The sweeps made on each rung.
        swap_rates: Swaps per attempt between each rung and the next. A pair whose turn did not come
            keeps its rate from before, at first 0.
        round_trips: For each chain, the journeys from the first rung to the model and back that
            ended in this step.
    """

    sweeps: int
    swap_rates: Tensor
    round_trips: Tensor


@dataclass(frozen=True)
class TrajectoryTempering:
    """Tempering over the models that a training run passed through, in place of temperatures.

    Given to `fit`, it keeps the chains in equilibrium, follows log Z, and leaves the ladder in
    ``history.trajectory``. Given that ladder, it samples: each chain has a replica on every rung,
    and the model that is sampled takes the place of the last.

    Args:
        trajectory: A `Trajectory`. Only `fit` can do without one.
        steps: The Gibbs sweeps after each round of swaps, which together make one step.

    Example:
        >>> model, data = fastrbm.RBM(6, 4), torch.eye(6).repeat(20, 1)
        >>> sampler = TrajectoryTempering(steps=5)
        >>> history = fastrbm.fit(model, data, epochs=2, sampler=sampler, progress=False)
        >>> model.sample(3, steps=10, sampler=TrajectoryTempering(history.trajectory)).shape
        torch.Size([3, 6])
    """

    trajectory: Rungs | None = None
    _: KW_ONLY
    steps: int = 1

    def __post_init__(self) -> None:
        count("steps", self.steps)
        if not (self.trajectory is None or isinstance(self.trajectory, Rungs)):
            raise TypeError(
                "trajectory must be history.trajectory or a fastrbm.Trajectory(models), not "
                f"{type(self.trajectory).__name__}."
            )

    def init(
        self,
        model: Viewable,
        n_chains: int,
        *,
        data: Any = None,
        generator: torch.Generator | None = None,
    ) -> TrajectoryState:
        """Start with samples that are carried up from the first rung.

        With ``data``, the model's chains start at its rows in turn, and are carried down.
        """
        models, n_chains = self._ladder(model), count("n_chains", n_chains, least=0)
        view_of(model).require_chains(len(models) * n_chains)
        if data is None:
            states = stages.climbed(models, n_chains, generator)
        else:
            start = Gibbs().init(model, n_chains, data=data)
            states = stages.climbed(models[::-1], n_chains, generator, start=start)[::-1]
        return started(states)

    def step(
        self,
        model: Viewable,
        state: TrajectoryState,
        *,
        repeats: int = 1,
        generator: torch.Generator | None = None,
    ) -> tuple[TrajectoryState, TrajectoryInfo]:
        """Advance the chains by ``repeats`` steps. The even and the odd pairs take turns."""
        models, repeats = self._ladder(model), count("repeats", repeats, least=0)
        if not (isinstance(state, dict) and state.keys() == TrajectoryState.__required_keys__):
            raise TypeError("state must come from the init or the step of a TrajectoryTempering.")
        chains, headings, idle = state["chains"], state["headings"], state["idle"]
        if len(headings) != len(models):
            raise ValueError(f"state has {len(headings)} rungs, but the sampler has {len(models)}.")
        views, n_chains = [x.view() for x in models], headings.shape[1]
        round_trips = torch.zeros_like(headings[0])
        made, turns = torch.zeros_like(idle), torch.zeros_like(idle)
        for turn in range(state["rounds"], state["rounds"] + repeats * bool(n_chains)):
            (*swapped_chains, headings), swapped = ops.replica_exchange(
                (*chains, headings),
                _log_ratios(models, chains, turn % 2),
                parity=turn % 2,
                generator=generator,
            )
            chains = _stacked(
                [
                    view.sweep(tuple(x[i] for x in swapped_chains), self.steps, generator)
                    for i, view in enumerate(views)
                ]
            )
            headings, arrived = swaps.count_round_trips(headings)
            tried = swaps.tried(idle, idle.new_full((), turn % 2))
            idle = torch.where(swapped.any(1), 0, idle + tried)
            made, turns, round_trips = made + swapped.sum(1), turns + tried, round_trips + arrived
        rates = torch.where(turns > 0, made / (turns * n_chains), state["swap_rates"])
        state = {
            "chains": chains,
            "headings": headings,
            "rounds": state["rounds"] + repeats,
            "swap_rates": rates,
            "idle": idle,
            "warned": state["warned"] or _report_idle_pair(idle, n_chains),
        }
        return state, TrajectoryInfo(repeats * self.steps, rates, round_trips)

    def visible(self, state: TrajectoryState) -> Tensor:
        """Return the model's samples, as ``(n_chains, n_visible)``."""
        return state["chains"][0][-1]

    def joint(self, state: TrajectoryState) -> State:
        """Return the model's samples of every layer, visible first."""
        return tuple(x[-1] for x in state["chains"])

    def _ladder(self, model: Viewable) -> list[Rung]:
        top = rungs.rung_of(model)
        if self.trajectory is None:
            raise ValueError(
                "Outside fit, TrajectoryTempering needs a trajectory: pass it history.trajectory "
                "of a fit with this sampler, or fastrbm.Trajectory(models)."
            )
        *lower, last = self.trajectory.models
        if rungs.layout(top) != rungs.layout(last):
            raise ValueError(
                f"model is {rungs.layout(top)}, but each rung of the trajectory is "
                f"{rungs.layout(last)}."
            )
        return [*lower, top]


def started(states: Sequence[State]) -> TrajectoryState:
    """Return the state of new chains, given those of each rung."""
    n_rungs, n_chains = len(states), len(states[0][0])
    device = states[0][0].device
    return {
        "chains": _stacked(states),
        "headings": torch.full((n_rungs, n_chains), swaps.UNMARKED, device=device),
        "rounds": 0,
        "swap_rates": torch.zeros(n_rungs - 1, device=device),
        "idle": torch.zeros(n_rungs - 1, dtype=torch.int64, device=device),
        "warned": False,
    }


def _stacked(states: Sequence[State]) -> State:
    return tuple(torch.stack(layers) for layers in zip(*states, strict=True))


def _log_ratios(models: Sequence[Rung], chains: State, parity: int) -> Tensor:
    """Return those of `ops.replica_exchange`, for the pairs whose turn it is."""
    n_chains = chains[0].shape[1]
    ratios = chains[0].new_zeros(len(models) - 1, n_chains, dtype=torch.float64)
    for i in range(parity, len(models) - 1, 2):
        both = tuple(x[i : i + 2].flatten(0, 1) for x in chains)
        gains = rungs.energy(models[i], both) - rungs.energy(models[i + 1], both)
        ratios[i] = gains[:n_chains] - gains[n_chains:]
    return ratios


def _report_idle_pair(idle: Tensor, n_chains: int) -> bool:
    turns, pair = map(int, idle.max(0))
    if turns < _IDLE_TURNS or turns * n_chains < _IDLE_ATTEMPTS:
        return False
    advice = "Add models between them."
    if pair == len(idle) - 1:
        advice = "Sample the model that the trajectory ends at, or add models that lead to this."
    warnings.warn(
        f"There were no swaps between rungs {pair} and {pair + 1} in {turns * n_chains} attempts, "
        f"so the earlier rungs do not help the chains to mix. {advice}",
        TemperingWarning,
        stacklevel=3,
    )
    return True
