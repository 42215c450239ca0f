"""The model that follows from a stack of layers."""

from abc import abstractmethod
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrbm import _data, ops
from fastrbm._arguments import count
from fastrbm._domains import Domain
from fastrbm.models.model import Model, sound
from fastrbm.stack import mean_field as inference
from fastrbm.stack.stack import Stack
from fastrbm.units.states import by_site, scaled
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import Partial, State, checked_log_z


class Tensors(NamedTuple):
    """A model's tensors by their roles in training, visible first.

    A bias adds to its layer's weighted sum. It is a constant of zeros where no parameter does that.
    Only the built-in Gaussian visibles have a variance, and their bias is their mean.
    """

    weights: list[Tensor]
    biases: list[Tensor]
    log_variance: Tensor | None


class _Derived:
    """As ``functools.cached_property``, whose lock torch.compile cannot trace."""

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self.method = method

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        value = self.method(model)
        if not torch.compiler.is_compiling():
            vars(model)[self.method.__name__] = value
        return value


_derived: Callable[[Any], Any] = _Derived


class BoltzmannMachine(Model):
    """A model of any layers. A subclass holds the parameters, and gives `stack`.

    `fit`, `ContrastiveLoss`, the samplers, the estimators and every method here follow from that.

    Example:
        >>> class Hopfield(BoltzmannMachine):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.patterns = torch.nn.Parameter(0.01 * torch.randn(6, 2))
        ...
        ...     def stack(self):
        ...         return Stack([self.patterns], [ops.Spin(0.0), ops.Gaussian(0.0, 1.0)])
        >>> Hopfield().sample(3).shape
        torch.Size([3, 6])
    """

    mean_field_steps: int = inference.MEAN_FIELD_STEPS

    @abstractmethod
    def stack(self) -> Stack:
        """Return the weights and the layers, computed from the parameters as they stand."""

    def layers(self) -> tuple[Unit, ...]:
        """Return the layers, visible first, as the ops take them."""
        return tuple(self.stack().layers)

    def free_energy(self, visible: Any) -> Tensor:
        """Return ``-log Σ_h exp(-E(v, h))`` in nats: ``(..., n_visible) -> (...)``.

        For a deep machine it is the mean-field upper bound.
        """
        stack, visible = self.view(), self._visible(visible)
        if self.is_deep:
            return sound(self, inference.bound(stack, self._posterior(stack, visible)))
        return sound(self, ops.free_energy(visible, stack.weights[0], stack.layers))

    def log_prob(self, visible: Any, *, log_z: float | Tensor) -> Tensor:
        """Return ``log p(v)`` in nats per row, given log Z. A deep machine has only `elbo`."""
        if self.is_deep:
            raise NotImplementedError(
                "A deep machine's log-probability has no closed form. model.elbo gives a lower "
                "bound."
            )
        return super().log_prob(visible, log_z=log_z)

    def elbo(self, visible: Any, *, log_z: float | Tensor, observed: Any = None) -> Tensor:
        """Return the mean-field lower bound on ``log p(v)``, in nats per row.

        With ``observed``, a mask as for `impute`, it bounds the probability of those units alone.
        """
        if observed is None:
            return super().log_prob(visible, log_z=log_z)
        log_z, stack = checked_log_z(log_z), self.view()
        visible, observed = self.partly_observed(visible, observed)
        means = inference.completion(stack, visible, observed, self.mean_field_steps)
        if not self.domain.categories:
            means = visible.where(observed, means[0]), *means[1:]
        return -sound(self, inference.bound(stack, means, observed)) - log_z

    def mean_field(self, visible: Any, *, observed: Any = None, steps: int | None = None) -> State:
        """Return the means of every layer given ``visible``, which comes first.

        With ``observed``, a mask as for `impute`, the other visible units are inferred too, and the
        means carry no gradient. Those of categorical layers are ``(..., sites, q)`` probabilities.
        ``steps`` is ``mean_field_steps`` by default.
        """
        stack = self.view()
        if observed is None:
            *lower, top = self._posterior(stack, self._visible(visible), steps)
            means = *lower, sound(self, top)
        else:
            given = self.partly_observed(visible, observed)
            means = inference.completion(stack, *given, self._steps(steps))
        return tuple(map(by_site, stack.layers, means))

    def forward(self, visible: Any, *, layer: int = -1) -> Tensor:
        """Return the features, which are a hidden layer's means: by default the top one's."""
        means = self.mean_field(visible)
        depth = len(means) - 1
        if count("layer", layer, least=-depth) not in (*range(-depth, 0), *range(1, depth + 1)):
            raise ValueError(f"layer must be a hidden one, from 1 to {depth}, not {layer}.")
        return means[layer]

    def reconstruct(self, visible: Any) -> Tensor:
        """Return the visibles' mean, with the first hidden layer at its features.

        Categorical ones get ``(..., n_visible, n_categories)`` probabilities.
        """
        stack = self.view()
        means = self._posterior(stack, self._visible(visible))
        sides = stack.sides()
        return by_site(sides.units[0], sound(self, sides.units[0].mean(sides.input(0, means))))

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
        stack, steps = self.view(), count("steps", steps)
        _data.require_numbers(self)
        stack.certify()
        state = stack.nearest(inference.completion(stack, visible, observed, steps))
        if sample:
            clamp = [observed, *[None] * len(stack.weights)]
            state = ops.gibbs(
                state, stack.weights, stack.layers, steps=steps, clamp=clamp, generator=generator
            )
        return state[0]

    # Nothing below is public API.

    def view(self) -> Stack:
        if not isinstance(stack := self.stack(), Stack):
            raise TypeError(
                f"{type(self).__name__}.stack must return a fastrbm.Stack, not "
                f"{type(stack).__name__}."
            )
        return (
            stack
            if self.modes is None
            else stack.unchecked(stack.weights, stack.layers, self.modes)
        )

    @_derived
    def n_visible(self) -> int:
        return self.view().widths[0]

    @_derived
    def domain(self) -> Domain:
        domain = self.view().domain
        return domain._replace(admits=self._admits) if domain.admits else domain

    def _admits(self, rows: Tensor) -> Tensor:
        return self.view().admits(rows)

    @_derived
    def is_deep(self) -> bool:
        return len(self.view().weights) > 1

    def tensors(self) -> Tensors:
        stack = self.view()
        biases = [
            stack.weights[0].new_zeros(size) if name is None else self.get_parameter(name)
            for name, size in zip(self._bias_names, stack.sizes, strict=True)
        ]
        return Tensors([*stack.weights], biases, None)

    @_derived
    def _bias_names(self) -> list[str | None]:
        stack, names = self.view(), {x: name for name, x in self.named_parameters()}
        sides = stack.sides()
        found = [_bias_of(x, sides.zeros(i), names) for i, x in enumerate(stack.layers)]
        return [x if found.count(x) == 1 else None for x in found]

    def sent(self, means: Sequence[Tensor]) -> list[Tensor]:
        """Return a value for each layer's units, as the weights multiply it."""
        return [*map(scaled, self.view().layers, means)]

    def weight_parameters(self) -> list[Tensor]:
        """Return the weights, or where those are computed, the matrices that they come from."""
        weights, biases, _ = self.tensors()
        if all(isinstance(x, nn.Parameter) for x in weights):
            return weights
        return [x for x in self.parameters() if x.ndim > 1 and x not in {*biases}]

    def weight_masks(self) -> dict[Tensor, Tensor]:
        """Return where each sparsely connected weight may differ from zero."""
        return {}

    def settle_gauge(self, free: Container[Tensor]) -> None:
        """Pick one of the settings of the ``free`` tensors that give this same distribution."""

    @torch.no_grad()
    def data_state(self, visible: Tensor, generator: torch.Generator | None = None) -> Partial:
        if not self.is_deep:
            return (visible,)
        stack = self.view()
        *lower, top = self._posterior(stack, self._visible(visible))
        return inference.drawn_even(stack, (*lower, sound(self, top)), generator)

    def state_energy(self, state: Partial) -> Tensor:
        # With the odd layers summed out, the gradient takes their means and not their samples.
        return self.view().state_energy(state) if self.is_deep else self.free_energy(state[0])

    def _steps(self, steps: int | None) -> int:
        name = "mean_field_steps" if steps is None else "steps"
        return count(name, self.mean_field_steps if steps is None else steps)

    def _posterior(self, stack: Stack, visible: Tensor, steps: int | None = None) -> State:
        return inference.posterior(stack, visible, self._steps(steps))


@torch.no_grad()
def _bias_of(layer: Unit, zeros: Tensor, names: dict[Any, str]) -> str | None:
    """Return the name of a parameter that moves each of a layer's units as a weighted sum does."""
    step = torch.linspace(0.5, 1, len(zeros)).to(zeros)
    for key, x in vars(layer).items():
        if isinstance(x, Tensor) and x in names and x.numel() == len(zeros) and x.is_contiguous():
            moved = layer.replace(**{key: x + step.view_as(x)}).mean(zeros)
            if moved.allclose(layer.mean(scaled(layer, step)), 1e-4, 0) and not moved.equal(
                layer.mean(zeros)
            ):
                return names[x]
    return None
