"""What restricted and deep machines share: one visible layer under binary ones."""

from abc import abstractmethod
from collections.abc import Container
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fastrbm import _data, ops
from fastrbm._arguments import count
from fastrbm._domains import BINARY, REAL, Domain
from fastrbm.models.model import Model, sound
from fastrbm.units.states import scaled
from fastrbm.units.unit import Unit
from fastrbm.views.layered import LayeredView

INITIAL_STD = 0.01


class Tensors(NamedTuple):
    """A model's tensors by their roles, visible first. Only Gaussian visibles have a variance."""

    weights: list[Tensor]
    biases: list[Tensor]
    log_variance: Tensor | None

    def view(self) -> LayeredView:
        return LayeredView(self.weights, self.layers())

    def layers(self) -> tuple[Unit, ...]:
        return self.lowest(), *map(ops.Bernoulli, self.biases[1:])

    def lowest(self) -> Unit:
        if self.log_variance is None:
            return ops.Bernoulli(self.biases[0])
        variance = self.log_variance.exp()
        return ops.Gaussian(self.biases[0], variance, scale=variance.reciprocal())

    def fix_gauge(self, free: Container[Tensor]) -> None:
        """Pick one of the settings of the ``free`` tensors that give this same distribution."""


class LayeredModel(Model):
    _is_gaussian = False

    @abstractmethod
    def tensors(self) -> Tensors:
        """Return the parameters by their roles. This is no part of the public API."""

    def view(self) -> LayeredView:
        tensors = self.tensors()
        layers = tensors.layers()
        if type(self).layers is not LayeredModel.layers:
            layers, own = tuple(self.layers()), layers
            self._check_layers(layers, own)
        return LayeredView(tensors.weights, layers, self.modes)

    def _check_layers(self, layers: tuple[Unit, ...], own: tuple[Unit, ...]) -> None:
        kinds, wanted = (
            [(type(x), getattr(x, "scale", 0) is None) for x in y] for y in (layers, own)
        )
        if kinds != wanted:
            raise TypeError(
                f"{type(self).__name__}.layers may change the layers' parameters, but not their "
                "number, their kinds, or which of them have a scale. Call the ops for such a model."
            )

    @property
    def domain(self) -> Domain:
        return REAL if self._is_gaussian else BINARY

    def _new_visible_bias(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.n_visible)

    def layers(self) -> tuple[Unit, ...]:
        """Return the layers, visible first, as the ops take them. All else follows from these."""
        return self.tensors().layers()

    def reconstruct(self, visible: Any) -> Tensor:
        """Return the visibles' mean, with the first hidden layer at its features.

        Categorical ones get ``(..., n_visible, n_categories)`` probabilities.
        """
        view, features = self.view(), self._first_features(visible)
        lowest = view.units(features.dtype)[0]
        means = sound(self, lowest.mean(scaled(lowest, features @ view.weights[0].T)))
        categories = self.domain.categories
        return torch.unflatten(means, -1, (self.n_visible, categories)) if categories else means

    def _first_features(self, visible: Any) -> Tensor:
        features: Tensor = self(visible)
        return features

    def impute(
        self,
        visible: Any,
        observed: Any = None,
        *,
        sample: bool = False,
        steps: int = 100,
        generator: torch.Generator | None = None,
        mean_field: bool = False,
    ) -> Tensor:
        """Fill in the missing values as `Model.impute` does: ``(..., n) -> (..., n)``.

        With ``mean_field``, give the means of the one mode in which ``steps`` sweeps of mean field
        settle. That is far quicker, and sharper where several modes are open. A sample makes
        ``steps`` Gibbs sweeps from there.
        """
        if not mean_field:
            return super().impute(
                visible, observed, sample=sample, steps=steps, generator=generator
            )
        visible, observed = self.partly_observed(visible, observed)
        view, steps = self.view(), count("steps", steps)
        _data.require_numbers(self)
        state = view.completion(visible, observed, steps)
        if self.domain.categories:
            state = state[0].argmax(-1), *state[1:]
        if sample:
            clamp = [observed, *[None] * len(view.weights)]
            state = ops.gibbs(
                state, view.weights, view.layers, steps=steps, clamp=clamp, generator=generator
            )
        return state[0]

    def _log_variance(self) -> Tensor | None:
        return cast(Tensor, self.log_variance) if self._is_gaussian else None

    def _add_log_variance(self, learned: bool) -> None:
        zeros = next(self.parameters()).new_zeros(self.n_visible)
        if learned:
            self.register_parameter("log_variance", nn.Parameter(zeros))
        else:
            self.register_buffer("log_variance", zeros)
