"""Optimiser steps in coordinates that do not depend on where the units' means lie.

With an offset ``k_l`` for each layer's input to the others (``h``, ``v``, or ``v / σ²``), a
coupling is written ``((x_l - k_l) W) · (x_{l+1} - k_{l+1})``, and the biases take up the difference
(Montavon and Müller, 2012). The model is the same, but a step in W no longer shifts every unit's
mean input. With each offset halfway between the data's mean and the model's, a plain step in these
coordinates is the enhanced gradient of Cho, Raiko and Ilin.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._arguments import amount, one_of
from fastrbm._backends.choice import without_autocast
from fastrbm._ranks import ALONE, Ranks
from fastrbm.models.layered import LayeredModel, Tensors
from fastrbm.training import whitening
from fastrbm.training.adam import Adam
from fastrbm.training.phases import Phases, check_layered, checked, joined
from fastrbm.training.statistics import Statistics

# The hidden offsets follow the features of one batch in this many, at this rate.
_OFFSET_INTERVAL, _OFFSET_RATE = 8, 0.2

# A discrete unit takes full steps if it has this share of the typical column's spread.
_FULL_STEP_SPREAD = 0.25


def _step_lengths(model: LayeredModel, statistics: Statistics) -> Tensor:
    """Return each discrete visible's share of a full step in its weights.

    Adam gives full steps even to the weights of a unit that the data never changes. Nothing in the
    data holds those, and together they grow a mode far from it, which no chain finds and which
    takes nearly all the probability.
    """
    mean = model.domain.probability(statistics.mean.to(model.tensors().weights[0]))
    variance = (mean * (1 - mean)).clamp(min=1e-12)
    typical = variance.square().sum() / variance.sum()
    return ((variance / typical).sqrt() / _FULL_STEP_SPREAD).clamp(1e-3, 1)


def check_optimiser(optimiser: torch.optim.Optimizer, model: LayeredModel) -> None:
    held = {x for group in optimiser.param_groups for x in group["params"]}
    if held.isdisjoint(model.parameters()):
        raise ValueError("optimiser holds none of model's parameters. Build it from this model's.")


def _offsets(tensors: Tensors, means: Sequence[Tensor], trained: set[Tensor]) -> list[Tensor]:
    _, biases, log_variance = tensors
    inputs = [means[0] if log_variance is None else means[0] / log_variance.exp(), *means[1:]]
    # An offset needs its neighbours' biases to be free to take it up.
    free = [True, *(bias in trained for bias in biases), True]
    return [x if free[i] and free[i + 2] else torch.zeros_like(x) for i, x in enumerate(inputs)]


def _centre_gradients(tensors: Tensors, offsets: Sequence[Tensor], trained: set[Tensor]) -> None:
    """Apply the chain rule, from the model's parameters to the centred ones."""
    weights, biases, log_variance = tensors
    grads = [(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in biases]
    if log_variance is not None and log_variance in trained and log_variance.grad is not None:
        log_variance.grad += offsets[0] * (weights[0] @ grads[1])
    for i, weight in enumerate(weights):
        if weight in trained and weight.grad is not None:
            columns = torch.stack([offsets[i], grads[i]], dim=1)
            weight.grad.addmm_(columns, torch.stack([grads[i + 1], offsets[i + 1]]), alpha=-1)


def _shift_biases(tensors: Tensors, offsets: Sequence[Tensor], sign: int) -> None:
    weights, biases, _ = tensors
    for i, weight in enumerate(weights):
        flat = biases[i] if biases[i].ndim == 1 else biases[i].view(-1)
        flat.addmv_(weight, offsets[i + 1], alpha=sign)
        biases[i + 1].addmv_(weight.T, offsets[i], alpha=sign)


class PlainGradient:
    """Wraps an elementwise torch optimiser over a model's parameters. Its offsets are zero."""

    def __init__(
        self,
        model: LayeredModel,
        optimiser: torch.optim.Optimizer,
        *,
        weight_decay: float = 0.0,
        distributed: bool | None = None,
    ) -> None:
        if not isinstance(optimiser, torch.optim.Optimizer):
            raise TypeError(f"optimiser must be a torch optimiser, not {type(optimiser).__name__}.")
        self.model, self.optimiser = check_layered(model), optimiser
        check_optimiser(optimiser, model)
        self.weight_decay = amount("weight_decay", weight_decay, zero=True)
        self._ranks = Ranks.join(distributed, model.tensors().weights[0].device)
        self._lengths: list[tuple[Tensor, Tensor]] = []
        self._floor: Tensor | None = None

    def _adjust_to(self, statistics: Statistics, min_std: float) -> None:
        """Measure Gaussian visibles in spreads of their columns, and keep their variance up."""
        (weight, *_), (bias, *_), log_variance = self.model.tensors()
        spread = statistics.spread.to(weight)
        self._floor = 2 * (spread.log() + math.log(min_std))
        if log_variance is None:
            lengths = [(weight, _step_lengths(self.model, statistics)[:, None])]
        else:
            lengths = [(weight, spread[:, None]), (bias, spread)]
        self._lengths = [
            (x, by) for x, by in lengths if x.requires_grad and ((by - 1).abs() > 1e-6).any()
        ]

    def _means(self, phases: Phases) -> list[Tensor] | None:
        """Return the value that each layer is measured from, or None for zeros."""
        return None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as the optimiser does. `step` does so too."""
        self.optimiser.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, phases: Phases) -> None:
        """Take a step from the gradients that the parameters hold, and clear those."""
        tensors = self.model.tensors()
        with without_autocast(tensors.weights[0].device):
            self._step(tensors, self._means(phases))

    def _step(self, tensors: Tensors, means: list[Tensor] | None) -> None:
        weights, biases, log_variance = tensors
        held = {id(x) for group in self.optimiser.param_groups for x in group["params"]}
        own = [*weights, *biases, *([] if log_variance is None else [log_variance])]
        trained = {x for x in own if id(x) in held and x.requires_grad}
        if not trained:
            check_optimiser(self.optimiser, self.model)
        if means:
            offsets = _offsets(tensors, means, trained)
            _centre_gradients(tensors, offsets, trained)
            _shift_biases(tensors, offsets, 1)
        self._rescale(-1)
        try:
            for weight in weights:
                if self.weight_decay and weight in trained and weight.grad is not None:
                    weight.grad.add_(weight, alpha=self.weight_decay)
            self._inner_step(weights[0])
        finally:
            self._rescale(1)
            if self._floor is not None and log_variance is not None and log_variance.requires_grad:
                log_variance.clamp_(min=self._floor)
            if means:
                _shift_biases(tensors, _offsets(tensors, means, trained), -1)
            tensors.fix_gauge(trained)

    def _inner_step(self, first: Tensor) -> None:
        if isinstance(self.optimiser, Adam):
            self.optimiser.advance()
        else:
            self.optimiser.step()
            self.zero_grad()

    def _rescale(self, power: int) -> None:
        for parameter, length in self._lengths:
            by = length**power
            parameter.mul_(by)
            if parameter.grad is not None:
                parameter.grad /= by


class CentredGradient(PlainGradient):
    """Its offsets are the data's mean, and running means of its features."""

    def _adjust_to(self, statistics: Statistics, min_std: float) -> None:
        super()._adjust_to(statistics, min_std)
        visible, *hidden = self.model.tensors().biases
        self.running = [statistics.mean.to(visible), *map(torch.zeros_like, hidden)]
        self.steps = 0

    def _means(self, phases: Phases) -> list[Tensor]:
        if self.steps % _OFFSET_INTERVAL == 0:
            view = self.model.view()
            features = view.means(1, checked(phases, view).data)[1:]
            latest = self._ranks.mean([x.mean(0) for x in features])
            for mean, x in zip(self.running[1:], latest, strict=True):
                mean.lerp_(x, _OFFSET_RATE if self.steps else 1.0)
        self.steps += 1
        return self.running


class WhitenedGradient(CentredGradient):
    """It also shortens the first weights' steps along the data's leading principal components."""

    shrinkage: Tensor

    def find_directions(self, rows: Tensor, statistics: Statistics) -> None:
        model, weight = self.model, self.model.tensors().weights[0]
        if model.domain.discrete:
            scale = _step_lengths(model, statistics)
        else:
            scale = 1 / statistics.spread.to(weight)
        found = self._ranks.first(lambda: whitening.shrinkage(rows, model.domain, scale).cpu())
        self.shrinkage = found.to(weight)

    def _inner_step(self, first: Tensor) -> None:
        before = self.shrinkage @ first
        super()._inner_step(first)
        first.addmm_(self.shrinkage.T, before - self.shrinkage @ first)


class EnhancedGradient(PlainGradient):
    """Makes a torch optimiser follow the enhanced gradient of Cho, Raiko and Ilin.

    With SGD, the weights follow the difference between the data's covariances and the model's. A
    step then gives the same model wherever a Gaussian unit's origin lies, and whichever value of a
    binary unit is called 1.

    Args:
        optimiser: An elementwise one over the model's parameters, such as SGD or Adam. Those that
            it does not hold count as frozen.
        weight_decay: Adds this times half the sum of the squared weights to the loss. Unlike the
            optimiser's own, it keeps those invariances.
        distributed: Whether the means are taken over all ranks, which then step together. By
            default they are, under torchrun or in a process group.

    Example:
        >>> model = fastrbm.DBM([6, 5, 4])
        >>> loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
        >>> enhanced = EnhancedGradient(model, torch.optim.SGD(model.parameters(), lr=0.01))
        >>> loss(torch.ones(8, 6)).backward()
        >>> enhanced.step(loss.phases)
    """

    def _means(self, phases: Phases) -> list[Tensor]:
        phases = checked(phases, view := self.model.view())
        assert phases.data[0] is not None and phases.log_weights is not None
        n_rows = len(phases.data[0])
        shares = torch.cat(
            [view.weights[0].new_full((n_rows,), 1 / n_rows), phases.log_weights.exp()]
        )
        visible, *hidden = view.means(1, joined(phases.data, phases.model))
        return self._ranks.mean(
            [0.5 * shares.to(x) @ x for x in (view.visible_units(visible), *hidden)]
        )


GRADIENTS = {
    "centred": CentredGradient,
    "whitened": WhitenedGradient,
    "enhanced": EnhancedGradient,
    "plain": PlainGradient,
}


def for_data(
    gradient: str,
    model: LayeredModel,
    optimiser: torch.optim.Optimizer,
    statistics: Statistics,
    *,
    weight_decay: float,
    min_std: float,
    ranks: Ranks = ALONE,
) -> PlainGradient:
    """Return the named wrapper, with steps and a floor that suit the data's columns."""
    kind = GRADIENTS[one_of("gradient", gradient, GRADIENTS)]
    wrapper = kind(model, optimiser, weight_decay=weight_decay, distributed=ranks.size > 1)
    wrapper._adjust_to(statistics, amount("min_std", min_std))
    return wrapper
