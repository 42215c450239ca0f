"""Scoring a model as it trains, and knowing when to stop."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm._arguments import count
from fastrbm._ranks import Ranks, seeded
from fastrbm.models.dbm import DeepModel
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.partition.annealing import AISWarning, ais
from fastrbm.partition.enumeration import exact_log_z
from fastrbm.training.history import History
from fastrbm.training.sources import Source
from fastrbm.training.survey import pooled, survey

# Up to this many units are enumerated. A larger model gets a short AIS run.
_EXACT_UNITS, _STEPS, _CHAINS = 14, 1000, 32
_EXACT_FRAME_UNITS, _FRAME_STEPS, _FRAME_CHAINS = 10, 100, 4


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
        self.n_rows, self.survey = own.n_rows, pooled(ranks.gather(own))

    @torch.no_grad()
    def __call__(self, _: nn.Module) -> float:
        model, generator = self.model, seeded(0, self.like.device)
        totals = self.like.new_zeros(2, dtype=torch.float64)
        with warnings.catch_warnings(action="ignore", category=AISWarning):
            log_z = 0.0 if isinstance(model, Recurrent) else self._log_z(model, generator)
            for piece in self.source.pieces():
                if isinstance(model, Recurrent):
                    totals += _of_frames(
                        model, [self._drawn(x, generator) for x in piece], generator
                    )
                else:
                    score = model.elbo if isinstance(model, DeepModel) else model.log_prob
                    totals += score(self._drawn(piece, generator), log_z=log_z).double().sum()  # type: ignore[arg-type]
        (means,) = self.ranks.mean([totals / self.n_rows], self.n_rows)
        return means.min().item() + self.log_jacobian

    def _log_z(self, model: Model, generator: torch.Generator) -> float:
        if self.running_log_z is not None:
            return self.running_log_z
        if model.view().n_enumerated <= _EXACT_UNITS:
            return exact_log_z(model)
        estimate = ais(
            model,
            n_steps=_STEPS,
            n_chains=max(_CHAINS, self.ranks.size),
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


def _of_frames(model: Recurrent, sequences: list[Tensor], generator: torch.Generator) -> Tensor:
    """Return the sum of the frames' log-probabilities, by each estimate."""
    estimates: list[Any]
    if model.machine.view().n_enumerated <= _EXACT_FRAME_UNITS:
        estimates = [model.exact_log_z(sequences)] * 2
    else:
        run = model.ais(
            sequences, n_steps=_FRAME_STEPS, n_chains=_FRAME_CHAINS, generator=generator
        )
        estimates = [run.log_z, run.reverse_log_z]
    unnormalised = model.log_prob(sequences, log_z=torch.zeros_like(estimates[0])).sum()
    return unnormalised - torch.stack(estimates).sum((1, 2))


def check(validation: Any, every: int, patience: int | None) -> None:
    count("validate_every", every)
    if patience is not None:
        count("patience", patience)
    if validation is None and (patience is not None or every != 1):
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
        score = self.score(self.model)
        if not hasattr(score, "__float__") or math.isnan(score):
            raise ValueError(
                f"validation must give a number, but after epoch {epoch} gave {score}."
            )
        score = sum(self.ranks.gather(float(score))) / self.ranks.size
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
