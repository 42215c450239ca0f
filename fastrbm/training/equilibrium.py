"""Training under trajectory tempering: keeping the chains in equilibrium, and following log Z."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fastrbm._ranks import Ranks
from fastrbm._torch import tree_map_only
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.partition.annealing import AISWarning, ais
from fastrbm.partition.enumeration import exact_log_z
from fastrbm.partition.trajectory import EXACT_UNITS, Trajectory, first_log_z
from fastrbm.sampling import rungs, stages
from fastrbm.sampling.stages import Move
from fastrbm.sampling.tempering import TemperingWarning
from fastrbm.sampling.trajectory import TrajectoryTempering
from fastrbm.training import jumps, states
from fastrbm.training.batches import Batches
from fastrbm.training.loss import ContrastiveLoss
from fastrbm.training.rates import Schedule
from fastrbm.training.reservoir import Reservoir
from fastrbm.training.statistics import Statistics, initialise
from fastrbm.training.step import Outcome, Step
from fastrbm.views.protocol import Partial, State, joined

SAMPLES_PER_CHAIN = 10

# Below the first chance of a swap the model becomes a rung. Below the second its step is taken
# again at half the rate, but at most this often.
_NEW_RUNG, _ROLL_BACK, _MOST_RETRIES = 0.3, 0.1, 30

# Rungs whose log-weights have this standard deviation swap with a chance of about 0.3.
_RUNG_LENGTH = 1.2

# The noise of a high rate would add a rung every few steps, each at the cost of ten steps and of
# some error in log Z. So every rung lowers the ceiling on the rate by this factor, and the ceiling
# recovers at a pace that allows about this many rungs in a run, and one in this many steps.
_SLOWING, _RUNGS, _LEAST_SPACING = 0.8, 100, 4

# The model would learn the accidents of samples that stayed for more steps than this.
_REFRESH_STEPS = 100

# The jumps of a stage between rungs share a pool among this many samples.
_JUMPERS = 1024

# A log Z that falls more nats than this short of a check is reported.
_DISAGREEMENT = 1.0


def check(
    model: Model | Recurrent,
    sampler: TrajectoryTempering,
    ranks: Ranks,
    persistent: bool | None,
    reweight: bool | None,
    adaptive_rate: bool,
) -> None:
    """Raise unless `fit` can train this model so."""
    if not isinstance(model, BoltzmannMachine):
        raise ValueError(
            "TrajectoryTempering trains only restricted and deep machines of plain layers, not a "
            f"{type(model).__name__}. Use Gibbs or ParallelTempering."
        )
    if ranks.size > 1:
        raise ValueError(
            "TrajectoryTempering trains in one process. Pass distributed=False, or use Gibbs."
        )
    options = {
        "persistent=False": persistent is not None and not persistent,
        "reweight=True": reweight,
        "adaptive_rate=True": adaptive_rate,
    }
    for name, given in options.items():
        if given:
            raise ValueError(
                f"TrajectoryTempering cannot train with {name}, as it keeps its own chains in "
                "equilibrium and limits the rate itself. Leave that option out."
            )
    if sampler.trajectory is not None:
        sampler.init(model, 0, generator=torch.Generator())


class Equilibrium:
    """After each step, swaps the Gibbs chains of ``loss`` with a reservoir from the last rung.

    Log Z is carried by a second one, the witness, which no gradient sees. Training makes the very
    samples that it meets less likely, so by those log Z would fall short at every rung.
    """

    def __init__(
        self,
        loss: ContrastiveLoss,
        batches: Batches,
        sampler: TrajectoryTempering,
        jump: bool | None,
    ) -> None:
        self.loss, self.batches = loss, batches
        self.model, self.generator = cast(BoltzmannMachine, loss.model), batches.generator
        view = self.model.view()
        view.require_chains(3 * SAMPLES_PER_CHAIN * cast(int, loss.n_chains))
        if jump is None:
            jump = jumps.are_worthwhile(view, batches.sample, tempered=False)
        self.jump = jump
        self.earlier = () if sampler.trajectory is None else sampler.trajectory.models
        self.rungs: list[tuple[BoltzmannMachine, float]] = []
        self.counts: list[int] = []  # The rungs at the end of each epoch
        self.scouts: Tensor | None = None
        self.age = 0  # The steps since the samples last moved

    def start(self, statistics: Statistics) -> None:
        """Lay rungs from independent units to the model as it stands."""
        n_chains, flat = cast(int, self.loss.n_chains), _independent(self.model, statistics)
        view, n_samples = flat.view(), SAMPLES_PER_CHAIN * n_chains
        # In a small model the witness is larger, which cuts the error of log Z.
        samples = view.random_start(max(n_samples, stages.n_climbers(flat)), self.generator)
        self._add_rung(Reservoir.of(flat, samples, first_log_z(flat, self.generator)[0]))
        move = self._move_by_another_batch()
        here, length = self.witness, 0.0
        for target in (*self.earlier, self.model):
            for further, stage in here.towards(target, move, self.generator):
                if length and length + stage > _RUNG_LENGTH + 0.3:
                    self._add_rung(here)
                    length = 0.0
                here, length = further, length + stage
        if len(self.rungs) > 1:
            advice = (
                "Start from a fresh model, with pretrain_epochs=0 if it is deep, or pass the "
                "trajectory that led to this one."
            )
            here = replace(here, log_z=self._checked(here.log_z, advice))
        self._add_rung(here)
        self.reservoir = here.moved(move, n_samples)
        self.loss.chains = rungs.taken(self.reservoir.samples, torch.arange(n_chains))

    def _checked(self, log_z: float, advice: str) -> float:
        """Return the best guess, and warn if the rungs have missed a mode that appeared at once."""
        if self.model.view().n_enumerated <= EXACT_UNITS:
            least = best = exact_log_z(self.model)
        else:
            with warnings.catch_warnings(action="ignore", category=AISWarning):
                estimate = ais(
                    self.model,
                    n_steps=2000,
                    n_chains=64,
                    data=self.batches.sample,
                    reverse=False,
                    generator=self.generator,
                    distributed=False,
                )
            # Both can only miss probability, so the higher is the better.
            least = estimate.log_z - 2 * estimate.stderr
            best = max(log_z, least)
        if least - log_z > _DISAGREEMENT:
            warnings.warn(
                f"The trajectory gives log Z = {log_z:.2f}, but a check finds at least "
                f"{least:.2f}, so its samples have lagged or missed a mode. Do not trust "
                "history.log_z. " + advice,
                TemperingWarning,
                stacklevel=6,
            )
        return best

    def _add_rung(self, witness: Reservoir) -> None:
        self.witness = witness
        self.rungs.append((witness.model, witness.log_z))

    def _jumped(self, data: Partial, model: BoltzmannMachine, state: State) -> State:
        if not self.jump:
            return state
        view, parts = model.view(), []
        for first in range(0, len(state[0]), _JUMPERS):
            part = rungs.taken(state, slice(first, first + _JUMPERS))
            part, self.scouts = jumps.jump(view, part, data, self.scouts, self.generator)
            parts.append(part)
        return joined(parts)

    def _move(self, data: Partial, model: BoltzmannMachine, state: State) -> State:
        return model.view().sweep(self._jumped(data, model, state), stages.SWEEPS, self.generator)

    def _move_by_another_batch(self) -> Move:
        rows = self.model.domain.typed(
            self.batches.prepared(self.batches.another()), self.batches.like
        )
        return partial(self._move, self.model.data_state(rows))

    def take(
        self, step: Step, schedule: Schedule, number: int, call: Callable[[], Outcome]
    ) -> tuple[Outcome, float]:
        """Take a step that the chains can follow, by ``call``, and return its outcome and its rate.

        Whether to take it back, or to add a rung, is decided on the host and outside the step.
        """
        before, share = states.copied(step.state()), schedule.share(number)
        for retries in range(_MOST_RETRIES + 1):
            outcome = call()
            data = outcome.phases.data
            chains = self._jumped(data, self.model, self.loss.chains)
            chains, chance = self.reservoir.exchange(self.model, chains, self.generator)
            if chance >= _ROLL_BACK or retries == _MOST_RETRIES:
                break
            after = states.copied(step.state())
            step.restore({**before, "chains": after["chains"]})
            if not retries and self._is_lost(data):
                step.restore(after)
                chance = 0.0
                break
            schedule.ceiling = share / 2 ** (retries + 1)
        if not states.overwrite(self.loss.chains, chains):
            self.loss.chains = states.copied(chains)
        rate = schedule.rate(number)
        move = partial(self._move, data)
        self.age += 1
        if chance < _NEW_RUNG:
            self.reservoir, self.age = self.reservoir.at(self.model, move, self.generator), 0
            self._add_rung(self.witness.at(self.model, move, self.generator))
            schedule.ceiling = _SLOWING * schedule.share(number)
        elif self.age >= _REFRESH_STEPS:
            self.reservoir, self.age = self.reservoir.moved(move), 0
        spacing = max(_LEAST_SPACING, schedule.n_steps / _RUNGS)
        schedule.ceiling = min(1.0, schedule.ceiling / _SLOWING ** (1 / spacing))
        return outcome, rate

    def _is_lost(self, data: Partial) -> bool:
        """Whether the chains have left the reservoir behind even without the step."""
        chains = self._jumped(data, self.model, self.loss.chains)
        return self.reservoir.exchange(self.model, chains, self.generator)[1] < 1.5 * _ROLL_BACK

    def end_epoch(self) -> float:
        """Return the model's log Z."""
        self.counts.append(len(self.rungs))
        move = self._move_by_another_batch()
        return self.witness.at(self.model, move, self.generator, stride=1.0).log_z

    def trajectory(self, epoch: int, log_z: Sequence[float]) -> Trajectory:
        """Return the ladder to the model, which is as it was after this epoch."""
        lower = self.rungs[: self.counts[epoch - 1]] if epoch else self.rungs
        top = log_z[epoch - 1] if epoch else lower[-1][1]
        self._checked(top, "Pass jump=True, more chains or a lower learning_rate.")
        if all(map(torch.equal, lower[-1][0].parameters(), self.model.parameters())):
            lower = lower[:-1] or lower
        models, values = zip(*lower, (self.model, top), strict=True)
        return Trajectory(models, log_z=values)

    def state_dict(self) -> dict[str, Any]:
        return {
            "rungs": [(dict(model.state_dict()), log_z) for model, log_z in self.rungs],
            "reservoirs": [(x.samples, x.energies) for x in (self.reservoir, self.witness)],
            "counts": self.counts,
            "scouts": self.scouts,
            "age": self.age,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = tree_map_only(Tensor, lambda x: x.to(self.batches.like.device), state)
        for tensors, log_z in state["rungs"]:
            model = copy.deepcopy(self.model)
            model.load_state_dict(tensors)
            self.rungs.append((model, log_z))
        self.reservoir, self.witness = (
            Reservoir(model, samples, energies, log_z) for samples, energies in state["reservoirs"]
        )
        self.counts, self.scouts, self.age = state["counts"], state["scouts"], state["age"]


def _independent(model: BoltzmannMachine, statistics: Statistics) -> BoltzmannMachine:
    """Return a model like this one, of independent visibles that fit the data and fair coins."""
    flat = copy.deepcopy(model).requires_grad_()
    _, biases, log_variance = flat.tensors()
    for tensor in (*flat.weight_parameters(), *biases, log_variance):
        if isinstance(tensor, torch.nn.Parameter):
            tensor.detach().zero_()
    initialise(flat, statistics)
    return flat
