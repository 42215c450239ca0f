"""`fit` without epochs: whole runs from one start, of which held-out rows choose the best."""

import copy
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrbm._ranks import draw_seed, seeded
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.partition.trajectory import Trajectory
from fastrbm.training import history, holdout
from fastrbm.training.batches import Batches
from fastrbm.training.checkpoints import Checkpoints
from fastrbm.training.history import History, Trial
from fastrbm.training.independent import make_independent
from fastrbm.training.run import Run
from fastrbm.training.sources import Source
from fastrbm.training.statistics import check_precision
from fastrbm.training.trials import Plan, batch_size
from fastrbm.training.validation import Effort, Likelihood, Scores, evaluate

# From the batches, the epochs, the weight decay and the validation, a run that has yet to start.
NewRun = Callable[[Batches, int, float, Any], Run]


# A model that was trained elsewhere is scored as one of this many steps.
_START_STEPS = 2000


class Candidate(NamedTuple):
    """A state of the model that the search may end with."""

    parameters: dict[str, Tensor]
    modes: Tensor | None
    scores: Scores
    history: History


@dataclass(eq=False)
class Search:
    """``inner`` is the caller's ``model`` without any scaling, and ``whole`` is all of the data."""

    model: nn.Module
    inner: Model | Recurrent
    whole: Batches
    batch_size: int | None
    weight_decay: float | None
    min_std: float
    validation: Any
    likelihood: Callable[[Source], Likelihood]
    new_run: NewRun
    checkpoints: Checkpoints | None
    settings: dict[str, Any]
    progress: bool
    trials: list[Trial] = field(default_factory=list)
    # The "start", "independent" units, the "flat" model that is nearest to them with the start's
    # frozen parameters, the "best" trial, and at last the "result".
    kept: dict[str, Candidate] = field(default_factory=dict)
    is_stopped: bool = False  # By a callback
    began: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        whole, self.ranks = self.whole, self.whole.ranks
        self.seed, self.part = self.ranks.gather(draw_seed(whole.planner))[0], whole
        self.fingerprints = {"data": (whole.survey.fingerprint(), whole.source.repeatable)}
        if isinstance(given := self.validation, Likelihood):
            mark = given.survey.fingerprint(), given.source.repeatable
            self.fingerprints["validation data"] = mark
        if given is None:
            sample = holdout.sample(whole.source, whole.survey)
            source, held = holdout.split(sample, whole.domain, self.ranks)
            self.validation = self.likelihood(held)
            self.part = Batches(self.inner, source, None, whole.generator, self.ranks)
        if whole.source.n_items is None:
            self.batch_size = whole.size
        elif self.batch_size is None:
            self.batch_size = batch_size(self.part.survey, whole.source.sequential)
        self.part = self._anew(self.part)

    def _anew(self, batches: Batches) -> Batches:
        """Runs that draw the same random numbers differ by little but their settings."""
        generator = seeded(self.seed + self.ranks.rank, batches.like.device)
        return batches.anew(self.batch_size, generator)

    def train(self, saved: dict[str, Any] | None) -> History:
        """Search, or go on from a checkpoint's state, and leave the best in the model."""
        if saved:
            self._resume(saved)
            saved = saved if "step" in saved else None  # What is left is a run's.
        else:
            self._start()
            self._save()
        if "result" not in self.kept:
            try:
                self._search(saved)
            except BaseException:
                if self.trials:
                    self._load(self.kept[self._choice()])
                raise
        self._load(result := self.kept["result"])
        if not self.is_stopped:
            self._save()
        report = result.history
        report.trials, report.held_out = tuple(self.trials), self.kept[self._choice()].scores.mean
        report.independent = self.kept["independent"].scores.mean
        self._say(history.summary(report))
        return report

    def _start(self) -> None:
        if self.ranks.size > 1:
            self.model.load_state_dict(self.ranks.first(lambda: dict(self.model.state_dict())))
        check_precision(self.inner, self.part.statistics)
        is_fresh = any(x.requires_grad and not x.any() for x in self.inner.machine.parameters())
        self.kept["start"] = self._candidate(None if is_fresh else _START_STEPS)
        try:
            make_independent(self.inner, self.part, self.min_std)
            self.kept["independent"] = self._candidate(0)
            self._flatten(self.part)
            self.kept["flat"] = self._candidate(0)
        finally:
            self._load(self.kept["start"])

    def _flatten(self, batches: Batches) -> None:
        self._load(self.kept["start"])
        tensors = [*self.inner.parameters(), *self.inner.machine.buffers()]
        frozen = [(x, x.clone()) for x in tensors if not x.requires_grad]
        make_independent(self.inner, batches, self.min_std)
        for tensor, value in frozen:
            tensor.copy_(value)

    def _search(self, saved: dict[str, Any] | None) -> None:
        plan = Plan.of(self.inner, self.part, self.weight_decay)
        while not self.is_stopped and (settings := plan.next(self.trials)):
            self._load(self.kept["start"])
            found = self._run(self.part, *settings, self.validation, saved)
            best = self.kept.get("best", self.kept["flat"]).scores
            if not self.trials or found.scores.mean > best.mean:
                self.kept["best"] = found
            self.trials.append(Trial(*settings, found.scores.mean, found.scores.error(best)))
            self._say(str(self.trials[-1]))
        is_done = self.is_stopped
        self.kept["result"] = self.kept[self._choice()] if is_done else self._finish(plan, saved)

    def _choice(self) -> str:
        """Chance would often put one of many ahead on a few rows, so the lead must be clear."""
        choice = "flat"
        for name in ("start", "best"):
            if self.kept[name].scores.beats(self.kept[choice].scores):
                choice = name
        return choice

    def _finish(self, plan: Plan, saved: dict[str, Any] | None) -> Candidate:
        """Repeat what was chosen on all of the data, where that is worth its cost."""
        choice, part, whole = self._choice(), self.part, self._anew(self.whole)
        self._load(self.kept["start"])
        if choice != "best":
            if choice == "flat":
                self._flatten(whole)
            return self._run(whole, 0, 0.0, None, saved)
        best, trial = self.kept["best"], max(self.trials, key=lambda x: x.score)
        share = part.survey.n_rows / whole.survey.n_rows
        is_most = whole.source.n_items is not None and share > 0.75
        if part.source is whole.source or (is_most and trial.epochs > plan.spare):
            return best
        epochs = max(1, round(trial.epochs * len(part) / len(whole)))
        decay = trial.weight_decay * (share if self.weight_decay is None else 1)
        found = self._run(whole, epochs, decay, None, saved)
        # It has seen the held-out rows, so it must have gone wrong if it does worse on them.
        return best if best.scores.beats(found.scores) else found

    def _run(
        self,
        batches: Batches,
        epochs: int,
        weight_decay: float,
        validation: Any,
        saved: dict[str, Any] | None,
    ) -> Candidate:
        run = self.new_run(self._anew(batches), epochs, weight_decay, validation)
        run.search, run.began = self._state(), self.began
        report = run.train(saved, self.progress)
        self.is_stopped, report.weight_decay = run.is_stopped, weight_decay
        found = self._candidate(run.step)._replace(history=report)
        if validation is not None and not report.validation:
            report.validation, report.best_epoch = [found.scores.mean], len(report.loss)
            report.validation_epochs = [len(report.loss)]
        return found

    def _candidate(self, steps: int | None) -> Candidate:
        """Return the model as it stands, with the scores that so many steps of training deserve."""
        if steps is None:
            scores = Scores.single(-torch.inf)
        elif isinstance(self.validation, Likelihood):
            scores = self.validation.scores(Effort.after(steps))
        else:
            when = f"after {steps} steps"
            scores = Scores.single(evaluate(self.model, self.validation, when, self.ranks))
        parameters = {name: x.clone() for name, x in self.model.state_dict().items()}
        return Candidate(parameters, self.inner.machine.modes, scores, History())

    def _load(self, candidate: Candidate) -> None:
        self.model.load_state_dict(candidate.parameters)
        self.inner.machine.modes = candidate.modes

    def _say(self, text: str) -> None:
        if self.progress and self.ranks.rank == 0:
            print(text, file=sys.stderr)

    def _save(self) -> None:
        """Between the start and the end, the runs save this state with theirs."""
        if self.checkpoints:
            self.checkpoints.write({"settings": self.settings, "search": self._state()}, 0)

    def _state(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "settings": self.settings,
            "fingerprints": {name: mark for name, (mark, _) in self.fingerprints.items()},
            "trials": [*map(asdict, self.trials)],
            "kept": {
                name: (x.parameters, x.modes, tuple(x.scores), asdict(x.history), _rungs(x.history))
                for name, x in self.kept.items()
            },
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        assert self.checkpoints is not None
        state = saved["search"]
        self.checkpoints.check(state["settings"], self.settings)
        for name, (now, repeatable) in self.fingerprints.items():
            if (before := state["fingerprints"].get(name)) is not None:
                self.checkpoints.check_data(name, before, now, repeatable=repeatable)
        self.seed, self.trials = state["seed"], [Trial(**x) for x in state["trials"]]
        for name, (parameters, modes, scores, fields, rungs) in state["kept"].items():
            report = history.restored(fields)
            report.trajectory = rungs and self._trajectory(*rungs)
            self.kept[name] = Candidate(parameters, modes, Scores(*scores), report)
        if "result" in self.kept:
            self._say(f"Resuming from {self.checkpoints.path}, which holds a finished run.")

    def _trajectory(self, states: list[dict[str, Tensor]], log_z: Sequence[float]) -> Trajectory:
        models: list[Any] = [copy.deepcopy(self.inner) for _ in states]
        for model, state in zip(models, states, strict=True):
            model.load_state_dict(state)
        return Trajectory(models, log_z=log_z)


def _rungs(report: History) -> tuple[list[dict[str, Tensor]], Sequence[float] | None] | None:
    if (ladder := report.trajectory) is None:
        return None
    return [dict(x.state_dict()) for x in ladder.models], ladder.log_z
