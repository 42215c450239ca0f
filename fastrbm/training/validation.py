"""Scoring a model as it trains, and knowing when to stop."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrbm._arguments import count
from fastrbm._ranks import Ranks, seeded
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.partition.annealing import AISWarning, ais
from fastrbm.partition.enumeration import exact_log_z
from fastrbm.training.history import History
from fastrbm.training.sources import Source
from fastrbm.training.survey import are_shared, pooled, survey

# Up to this many units are enumerated. A larger model gets a short AIS run.
_EXACT_UNITS, _STEPS, _CHAINS = 14, 1000, 32
_EXACT_FRAME_UNITS, _FRAME_STEPS, _FRAME_CHAINS = 10, 100, 4


class Effort(NamedTuple):
    """Of AIS, for a model's one log Z and for each frame's."""

    n_steps: int = _STEPS
    n_chains: int = _CHAINS
    frame_steps: int = _FRAME_STEPS

    @classmethod
    def after(cls, steps: int) -> "Effort":
        """Return what suits a model that was trained for so many steps, as longer is sharper."""
        n_steps = min(100 + steps, 10 * _STEPS)
        return cls(n_steps, 2 * _CHAINS, 2 * _FRAME_STEPS if steps else 1)


class Scores(NamedTuple):
    """A score for each held-out row, and its share of their weight."""

    values: Tensor
    shares: Tensor

    @classmethod
    def single(cls, score: float) -> "Scores":
        return cls(*torch.tensor([[score], [1.0]], dtype=torch.float64, device="cpu"))

    @property
    def mean(self) -> float:
        mean = (self.values @ self.shares).item()
        return -math.inf if math.isnan(mean) else mean

    def error(self, other: "Scores") -> float:
        """Return the standard error of the gap to another model's scores of the same rows."""
        gaps = self.values - other.values
        error = ((gaps - (self.mean - other.mean)) * self.shares).norm().item()
        return error * math.sqrt(len(gaps) / max(len(gaps) - 1, 1)) if error < math.inf else 0.0

    def beats(self, other: "Scores") -> bool:
        return self.mean - other.mean > self.error(other)


class Likelihood:
    """The mean log-likelihood of held-out data, from the same random numbers each time.

    Of the two estimates of AIS it takes the one that flatters less, since stopping on the other
    would favour a model for mixing badly. A run that follows log Z itself sets ``running_log_z``.
    """

    def __init__(
        self, model: Model | Recurrent, source: Source, log_jacobian: float, ranks: Ranks
    ) -> None:
        self.model, self.source, self.log_jacobian, self.ranks = model, source, log_jacobian, ranks
        self.running_log_z: float | None = None
        self.like = next(model.parameters())
        own, self.sample = survey(source, self.like.dtype, model.machine.domain)
        surveys = ranks.gather(own)
        self.n_rows, self.survey, self.shared = own.n_rows, pooled(surveys), are_shared(surveys)

    def __call__(self, _: nn.Module) -> float:
        totals = torch.stack([x.sum(1) for x, _ in self._pieces(Effort(), self.running_log_z)])
        (means,) = self.ranks.mean([totals.sum(0) / self.n_rows], self.n_rows)
        return means.min().item() + self.log_jacobian

    def scores(self, effort: Effort) -> Scores:
        """Return those of the rows of all ranks. A frame's is the mean of both estimates."""
        pieces, lengths = zip(*self._pieces(effort, None), strict=True)
        own = torch.cat(pieces, 1).cpu()
        weights = torch.ones_like(own[0])
        if self.source.weights is not None:
            weights = self.source.weights.repeat_interleave(torch.cat(lengths))
        parts = self.ranks.gather(torch.cat([own, weights[None]]))[: 1 if self.shared else None]
        *estimates, weights = torch.cat(parts, 1)
        # A frame's few chains err about equally both ways, and by more the sharper the model is. So
        # the less flattering estimate would favour a model that has learned little.
        values = torch.stack(estimates).mean(0) + self.log_jacobian
        return Scores(values, weights / weights.sum())

    @torch.no_grad()
    def _pieces(self, effort: Effort, log_z: float | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows' scores by each estimate, and the rows that each item has."""
        model, generator = self.model, seeded(0, self.like.device)
        if log_z is None and not isinstance(model, Recurrent):
            log_z = self._log_z(model, effort, generator)
        for piece in self.source.pieces():
            if isinstance(model, Recurrent):
                sequences = [self._drawn(x, generator) for x in piece]
                lengths = torch.tensor([*map(len, piece)], device="cpu")
                yield _of_frames(model, sequences, effort.frame_steps, generator), lengths
            else:
                score: Any = model.elbo if model.is_deep else model.log_prob
                values = score(self._drawn(piece, generator), log_z=log_z)  # type: ignore[arg-type]
                yield values.double()[None], torch.ones(len(piece), dtype=torch.int64, device="cpu")

    def _log_z(self, model: Model, effort: Effort, generator: torch.Generator) -> float:
        if model.view().n_enumerated <= _EXACT_UNITS:
            return exact_log_z(model)
        with warnings.catch_warnings(action="ignore", category=AISWarning):
            estimate = ais(
                model,
                n_steps=effort.n_steps,
                n_chains=max(effort.n_chains, self.ranks.size),
                data=self.sample,
                generator=generator,
                distributed=self.ranks.size > 1,
            )
        return max(estimate.log_z, estimate.reverse_log_z or -math.inf)

    def _drawn(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        rows = rows.to(self.like)
        if not self.survey.probabilities:
            return rows
        uniform = torch.rand(rows.shape, generator=generator, device=generator.device)
        return (uniform.to(rows.device) < rows).to(rows)


def _of_frames(
    model: Recurrent, sequences: list[Tensor], n_steps: int, generator: torch.Generator
) -> Tensor:
    """Return the frames' log-probabilities, by each estimate."""
    estimates: list[Any]
    if model.machine.view().n_enumerated <= _EXACT_FRAME_UNITS:
        estimates = [model.exact_log_z(sequences)]
    else:
        with warnings.catch_warnings(action="ignore", category=AISWarning):
            run = model.ais(sequences, n_steps=n_steps, n_chains=_FRAME_CHAINS, generator=generator)
        estimates = [run.log_z, run.reverse_log_z]
    scores = model.log_prob(sequences, log_z=torch.zeros_like(estimates[0])) - torch.stack(
        estimates
    )
    return torch.cat([scores[:, i, : len(x)] for i, x in enumerate(sequences)], 1)


def evaluate(model: nn.Module, score: Callable[[Any], Any], when: str, ranks: Ranks) -> float:
    value = score(model)
    if not hasattr(value, "__float__") or math.isnan(value):
        raise ValueError(f"validation must give a number, but {when} gave {value}.")
    return sum(ranks.gather(float(value))) / ranks.size


def check(validation: Any, every: int | None, patience: int | None, epochs: int | None) -> None:
    for name, value in (("validate_every", every), ("patience", patience)):
        if value is not None:
            count(name, value)
    if validation is None and epochs is not None and (patience or every not in (None, 1)):
        raise ValueError("patience and validate_every need validation, such as held-out rows.")


class Validation:
    """With ``patience``, it keeps the best parameters so far."""

    def __init__(
        self,
        model: nn.Module,
        score: Callable[[Any], float] | None,
        every: int,
        patience: int | None,
        ranks: Ranks,
    ) -> None:
        self.model, self.score, self.ranks = model, score, ranks
        self.every, self.patience = every, patience
        self.best: dict[str, Tensor] | None = None

    def update(self, history: History, epochs: int) -> None:
        """Score the epoch that has just ended, if it is due."""
        epoch = len(history.loss)
        if self.score is None or (epoch % self.every and epoch < epochs):
            return
        if history.log_z and isinstance(self.score, Likelihood):
            self.score.running_log_z = history.log_z[-1]
        score = evaluate(self.model, self.score, f"after epoch {epoch}", self.ranks)
        if not history.validation or score > max(history.validation):
            history.best_epoch = epoch
            if self.patience is not None:
                self.best = {name: x.clone() for name, x in self.model.state_dict().items()}
        history.validation.append(score)
        history.validation_epochs.append(epoch)

    def is_exhausted(self, history: History) -> bool:
        since = sum(epoch > (history.best_epoch or 0) for epoch in history.validation_epochs)
        return self.patience is not None and since >= self.patience

    def restore_best(self, history: History) -> int:
        """Return the epoch whose parameters the model is left with."""
        if self.best is None or history.best_epoch is None:
            return len(history.loss)
        self.model.load_state_dict(self.best)
        return history.best_epoch
