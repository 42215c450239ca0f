"""The steps and epochs of `fit`, and all the state that they carry."""

import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastrbm._torch import tree_map_only
from fastrbm.models.recurrent import Recurrent
from fastrbm.training import balance, cluster_start, history, memory, networks, recipes, states
from fastrbm.training.batches import Batches
from fastrbm.training.checkpoints import Checkpoints
from fastrbm.training.equilibrium import Equilibrium
from fastrbm.training.guard import Guard
from fastrbm.training.history import History, Tally
from fastrbm.training.loss import ContrastiveLoss
from fastrbm.training.recipes import Options
from fastrbm.training.replay import Replayed
from fastrbm.training.statistics import (
    Statistics,
    check_precision,
    initialise,
    is_fresh,
    with_scatter,
)
from fastrbm.training.step import Batch, Outcome
from fastrbm.training.validation import Likelihood, Validation

Callback = Callable[[Any, History], object]

# The host looks for divergence after this many steps, and at the end of an epoch.
_UNREAD_STEPS = 100


@dataclass
class Run:
    """``model`` is the caller's, and ``loss.model`` the one inside any scaling."""

    model: nn.Module
    loss: ContrastiveLoss
    equilibrium: Equilibrium | None
    batches: Batches
    options: Options
    epochs: int
    autocast: torch.dtype | None
    graph: bool
    validation: Validation
    callbacks: Sequence[Callback]
    checkpoints: Checkpoints | None
    settings: dict[str, Any]  # What a resumed run must share with the first
    pretrain: Callable[[], Any] | None = None
    search: dict[str, Any] | None = None  # The state of one that this run is part of
    history: History = field(default_factory=History)
    tally: Tally = field(default_factory=Tally)
    step: int = 0
    is_stopped: bool = False  # By a callback
    began: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self.ranks, self.total = self.batches.ranks, self.epochs * len(self.batches)
        # A Dataset may draw from the global generator.
        self.generators = [self.batches.generator, torch.default_generator, self.batches.planner]
        self.settings |= {
            "the number of examples": self.batches.survey.n_items,
            "the number of steps": self.total,
            "the number of shards": 1 if self.batches.shared else self.ranks.size,
        }

    def _start(self) -> None:
        self._share_parameters()
        model, batches = self.loss.model, self.batches
        check_precision(model, batches.statistics)
        statistics = networks.start(model, batches.statistics, batches.measure)
        # Only chains that jump can weigh the modes that a start from clusters has.
        jumps, machine = self.total and (self.equilibrium or self.loss).jump, model.machine
        has_modes = not is_fresh(machine)
        # A sample without replacement does not have the shares that the rows' weights give.
        is_even = all(self.ranks.gather(batches.source.weights is None))
        may_start = jumps and is_even and not has_modes and cluster_start.applies(machine)
        if self.pretrain:
            self.pretrain()
            has_modes = True
        elif may_start and batches.is_clustered:
            base = model.base if isinstance(model, Recurrent) else model
            given = batches.pooled_sample, statistics, self.options.min_std
            has_modes = self.ranks.first(lambda: cluster_start.start(base, *given))
        else:
            initialise(machine, statistics)
        self._share_parameters()
        if jumps and has_modes and not machine.domain.discrete and batches.is_clustered:
            statistics = with_scatter(statistics, machine)
        self._prepare(statistics)
        if self.equilibrium:
            self.equilibrium.start(statistics)
        self._save()

    def _share_parameters(self) -> None:
        if self.ranks.size > 1:
            self.model.load_state_dict(self.ranks.first(lambda: dict(self.model.state_dict())))

    def _prepare(self, statistics: Statistics) -> None:
        """``statistics`` are those of the rows that the machine sees."""
        self.statistics = statistics
        self.stepper, self.schedule = recipes.build(
            self.loss, self.batches, statistics, self.options, self.total, self.step
        )
        self.stepper.autocast, self.guard = self.autocast, cast(Guard, self.stepper.guard)
        self.replayed = Replayed(self.stepper, [self.batches.generator], self.graph)

    def train(self, saved: dict[str, Any] | None, progress: bool) -> History:
        """Start, or go on from a checkpoint's state, which is used up."""
        if saved:
            self._resume(saved, progress)
            saved.clear()
        else:
            self._start()
        checkpoints, stop = self.checkpoints, self._is_over()
        signals = checkpoints.deferring_signals() if checkpoints else nullcontext()
        self.model.zero_grad()
        with (
            self.guard.restoring(),
            signals,
            self._progress_bar(progress) as bar,
            ExitStack() as end,
        ):
            end.callback(self.model.zero_grad)
            end.callback(self.replayed.forget)  # NCCL cannot shut down while a graph holds it.
            while not stop:
                due = self._epoch(bar)
                self.validation.update(self.history, self.epochs)
                answers = [callback(self.model, self.history) for callback in self.callbacks]
                has_own = bool(answers) or not isinstance(self.validation.score, Likelihood | None)
                stops, own = zip(
                    *self.ranks.gather((any(map(_is_true, answers)), has_own)), strict=True
                )
                if any(own):  # A user's function, on any rank, may have changed the model.
                    self.replayed.forget()
                self.is_stopped = any(stops)
                stop = self.is_stopped or self._is_over()
                shown = {"epoch": len(self.history.loss), "loss": f"{self.history.loss[-1]:.3f}"}
                if self.history.validation:
                    shown["validation"] = f"{self.history.validation[-1]:.3f}"
                bar.set_postfix(shown, refresh=False)
                if due or stop:
                    self._save()
        epoch = self.validation.restore_best(self.history)
        if epoch < self.epochs:
            # This follows the last checkpoint, so a run that goes on from there is not changed.
            self._balance(epoch * len(self.batches))
            if self.equilibrium:
                self.history.log_z[epoch - 1] = self.equilibrium.end_epoch()
        memory.remember(self.loss.model, self.batches.pooled_sample, self.ranks)
        if self.equilibrium:
            self.history.trajectory = self.equilibrium.trajectory(epoch, self.history.log_z)
        return self.history

    def _balance(self, n_steps: int) -> None:
        if self.equilibrium or self.loss.jump:
            balance.after_run(self.loss.model, self.batches, n_steps, bool(self.equilibrium))

    def _is_over(self) -> bool:
        return self.step == self.total or self.validation.is_exhausted(self.history)

    def _epoch(self, bar: "tqdm[Any]") -> bool:
        """Finish the epoch, and return whether a checkpoint is due."""
        number, first = divmod(self.step, len(self.batches))
        if not self.batches.plan:
            self.batches.shuffle()
        for index, batch in enumerate(self._read(number, first), first):
            with self.guard.watching():
                rate = self._step(batch, self.batches.form(index, batch))
                if self.step % _UNREAD_STEPS == 0:
                    self._check(_UNREAD_STEPS)
            bar.update()
            due = self.checkpoints is not None and self.checkpoints.is_due()
            if due and self.step % len(self.batches):
                self._save()
        with self.guard.watching():
            if self.step == self.total:
                self.stepper.gradients(batch)  # No later step would try the last parameters.
            self._check(len(self.batches))
            if self.step == self.total:
                self._balance(self.step)
            if self.equilibrium:
                self.tally.latest["log_z"] = self.equilibrium.end_epoch()
        self.tally.latest["learning_rate"] = rate or self.schedule.rate(self.step - 1)
        entries, self.batches.plan = self.tally.entries(len(self.batches)), {}
        entries["seconds"], self.tally = time.perf_counter() - self.began, Tally()
        for name, entry in self.ranks.first(lambda: entries).items():
            getattr(self.history, name).append(entry)
        return due

    def _read(self, number: int, first: int) -> Iterator[Batch]:
        try:
            yield from self.batches.epoch(number, first)
        except Exception:
            # The state is whole between steps, but other ranks would not know to save theirs.
            if self.ranks.size == 1 and self.step < (number + 1) * len(self.batches):
                self._save()
            raise

    def _surveyed(self) -> dict[str, Batches | Likelihood]:
        surveyed: dict[str, Batches | Likelihood] = {"data": self.batches}
        if isinstance(self.validation.score, Likelihood):
            surveyed["validation data"] = self.validation.score
        return surveyed

    def _step(self, batch: Batch, form: Hashable) -> float | None:
        """Return the rate, if it is not the schedule's."""
        if self.options.adaptive_rate:
            batch = batch._replace(further=self.batches.another())

        def call() -> Outcome:
            self.schedule.set(self.step)
            return self.replayed(batch, form)

        if self.equilibrium:
            outcome, rate = self.equilibrium.take(self.stepper, self.schedule, self.step, call)
        else:
            outcome, rate = call(), None
        self.tally.add(outcome.info, loss=outcome.loss, auxiliary_loss=outcome.auxiliary_loss)
        self.step += 1
        return rate

    def _check(self, steps: int) -> None:
        self.guard.check()
        self.loss.check_mixing(steps)

    def _progress_bar(self, shown: bool) -> "tqdm[Any]":
        # A log file keeps every redraw, so it gets fewer.
        interval = 0.1 if sys.stderr is not None and sys.stderr.isatty() else 2.0
        hidden = not shown or self.ranks.rank > 0
        return tqdm(
            initial=self.step,
            total=self.total,
            unit="step",
            disable=hidden,
            mininterval=interval,
            leave=self.search is None,
        )

    def _save(self) -> None:
        if self.checkpoints is None:
            return
        with self.guard.watching():
            self.guard.check()
        own = {
            "chains": self.loss.get_extra_state(),
            "generators": [(x.device.type, x.get_state()) for x in self.generators],
            "plan": self.batches.plan,
        }
        state = {
            "settings": self.settings,
            "fingerprints": {name: x.survey.fingerprint() for name, x in self._surveyed().items()},
            "step": self.step,
            "seconds": time.perf_counter() - self.began,
            "history": asdict(self.history),
            "tally": asdict(self.tally),
            "statistics": vars(self.statistics),
            "ceiling": self.schedule.ceiling,
            "optimiser": self.stepper.optimiser_state(),
            "equilibrium": self.equilibrium and self.equilibrium.state_dict(),
            "weight_limit": self.guard.limits[-1].item(),
            "best": self.validation.best,
            "search": self.search,
            "ranks": self.ranks.gather(own),
        }
        self.checkpoints.write(state, len(self.history.pretraining))

    def _resume(self, state: dict[str, Any], progress: bool) -> None:
        assert self.checkpoints is not None
        self.checkpoints.check(state["settings"], self.settings)
        for name, data in self._surveyed().items():
            if (before := state["fingerprints"].get(name)) is not None:
                now, repeatable = data.survey.fingerprint(), data.source.repeatable
                self.checkpoints.check_data(name, before, now, repeatable=repeatable)
        self.model.load_state_dict(state["model"])
        # A rank that is new copies another's chains, and parts from them by its own random stream.
        own = state["ranks"][self.ranks.rank % len(state["ranks"])]
        statistics, tally, chains = tree_map_only(
            Tensor,
            lambda x: x.to(self.batches.like.device),
            (state["statistics"], state["tally"], own["chains"]),
        )
        self.step = state["step"]
        self._prepare(Statistics(**statistics))
        states.load_into(self.stepper.optimiser_state(), state["optimiser"])
        self.schedule.ceiling, self.guard.limits[1:] = state["ceiling"], state["weight_limit"]
        if self.equilibrium:
            self.equilibrium.load_state_dict(state["equilibrium"])
        self.history, self.tally = history.restored(state["history"]), Tally(**tally)
        self.began, self.validation.best = time.perf_counter() - state["seconds"], state["best"]
        if progress and self.ranks.rank == 0:
            place = "a finished run" if self._is_over() else f"step {self.step} of {self.total}"
            print(f"Resuming from {self.checkpoints.path}, which holds {place}.", file=sys.stderr)

        self.loss.set_extra_state(chains)
        self.batches.plan = own["plan"]
        # The steps' comes last, as it may now be one of the others. Format 1 has no planner.
        pairs = [*zip(self.generators, own["generators"], strict=False)]
        for generator, (kind, bits) in pairs[1:] + pairs[:1]:
            if kind == generator.device.type and self.ranks.rank < len(state["ranks"]):
                generator.set_state(bits)


def _is_true(answer: object) -> bool:
    """A callback that happens to return something else, such as a figure, does not stop the run."""
    boolean = isinstance(answer, Tensor) and answer.dtype == torch.bool
    return (boolean or isinstance(answer, bool | np.bool_)) and bool(answer)
