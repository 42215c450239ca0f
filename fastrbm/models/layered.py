"""What the built-in restricted and deep machines share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from fastrbm import ops
from fastrbm._domains import BINARY, Domain
from fastrbm.models.machine import BoltzmannMachine, Tensors
from fastrbm.stack.stack import Stack
from fastrbm.units.unit import Unit

INITIAL_STD = 0.01


class LayeredModel(BoltzmannMachine):
    """Its ``domain`` sets the kind of the visibles."""

    n_visible = 0
    domain: Domain = BINARY

    @abstractmethod
    def tensors(self) -> Tensors: ...

    def stack(self) -> Stack:
        """Return the weights and the layers, from which all else follows."""
        if type(self).layers is LayeredModel.layers:
            return Stack.unchecked(self._weights(), self.layers())
        return Stack(self._weights(), self.layers())

    def view(self) -> Stack:
        stack, kind = super().view(), type(self)
        is_own = kind.layers is LayeredModel.layers and kind.stack is LayeredModel.stack
        if not is_own and stack.domain != self.domain:
            raise TypeError(
                f"{kind.__name__} changes the values that the visibles take. Derive such a model "
                "from fastrbm.BoltzmannMachine."
            )
        return stack

    def sent(self, means: Sequence[Tensor]) -> list[Tensor]:
        log_variance = self._log_variance()
        return [means[0] if log_variance is None else means[0] / log_variance.exp(), *means[1:]]

    def layers(self) -> tuple[Unit, ...]:
        """Return the layers, visible first, as the ops take them. A subclass may override this."""
        _, (bias, *upper), log_variance = self.tensors()
        lowest: Unit
        if log_variance is not None:
            variance = log_variance.exp()
            lowest = ops.Gaussian(bias, variance, scale=variance.reciprocal())
        elif (domain := self.domain).categories:
            lowest = ops.Categorical(bias)
        else:
            lowest = ops.Spin(bias) if domain.kind == "spin" else ops.Bernoulli(bias)
        return lowest, *map(self._hidden_layer, upper)

    def _weights(self) -> list[Tensor]:
        return self.tensors().weights

    def _hidden_layer(self, bias: Tensor) -> Unit:
        return ops.Bernoulli(bias)

    def _new_visible_bias(self, like: Tensor) -> Tensor:
        categories = self.domain.categories
        return like.new_zeros((self.n_visible, categories) if categories else self.n_visible)

    def _log_variance(self) -> Tensor | None:
        return None if self.domain.discrete else cast(Tensor, self.log_variance)

    def _add_log_variance(self, learned: bool) -> None:
        zeros = next(self.parameters()).new_zeros(self.n_visible)
        if learned:
            self.register_parameter("log_variance", nn.Parameter(zeros))
        else:
            self.register_buffer("log_variance", zeros)
