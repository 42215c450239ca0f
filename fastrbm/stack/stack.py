"""The weights and layers of a Boltzmann machine, as samplers and estimators take them."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fastrbm import _data, _memory, ops
from fastrbm._backends import formulas
from fastrbm._domains import BINARY, REAL, SPIN, Domain
from fastrbm._torch import register_attributes, tree_leaves
from fastrbm.ops._checks import cast
from fastrbm.ops._crossing import checked_layers
from fastrbm.sampling.sampler import Sampler
from fastrbm.sampling.samples import draw_samples
from fastrbm.stack import certificate, mean_field, scouts
from fastrbm.stack.conditional import StackConditional
from fastrbm.stack.paths import StackLadder
from fastrbm.stack.sides import Sides
from fastrbm.stack.spelling import Spelling
from fastrbm.units.codes import unflatten
from fastrbm.units.linear import Linear
from fastrbm.units.states import categories_of, further
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import UNCOUNTABLE, Partial, State, checked_log_z

# The visibles that the jump op takes.
_UNDER_BITS = ops.Bernoulli, ops.Gaussian, ops.Spin, ops.Categorical


class Stack:
    """A Boltzmann machine as the ops take it: weights, and the layers of units that they join.

    `exact_log_z`, `ais` and every sampler take one in place of a model. It holds the tensors that
    it is given, so gradients reach them, and it is a pytree of those.

    Args:
        weights: ``weights[l]`` is ``(n_l, n_{l+1})``.
        layers: An `ops.Unit` for each layer, visible first.

    Example:
        >>> stack = Stack([torch.zeros(3, 2)], [ops.Spin(0.0), ops.Gaussian(0.0, 1.0)])
        >>> stack.log_prob(torch.ones(3), log_z=fastrbm.exact_log_z(stack)).exp()
        tensor(0.1250)
    """

    weights: Sequence[Tensor]
    layers: Sequence[Unit]
    modes: Tensor | None  # Those of a fitted model. This is no public API.

    def __init__(self, weights: Sequence[Tensor], layers: Sequence[Unit]) -> None:
        checked_layers(weights, layers)
        self.weights, self.layers, self.modes = tuple(weights), tuple(layers), None

    def free_energy(self, visible: Any) -> Tensor:
        """Return ``-log Σ_h exp(-E(v, h))`` in nats: ``(..., n_visible) -> (...)``.

        With several hidden layers it is the mean-field upper bound.
        """
        visible = self.domain.placed(visible, self.widths[0], self.weights[0])
        if len(self.weights) > 1:
            return mean_field.bound(self, mean_field.posterior(self, visible))
        return ops.free_energy(visible, self.weights[0], self.layers)

    def log_prob(self, visible: Any, *, log_z: float | Tensor) -> Tensor:
        """Return ``log p(v)`` in nats per row, given log Z from `exact_log_z` or `ais`."""
        if len(self.weights) > 1:
            raise NotImplementedError(
                "With several hidden layers, the log-probability has no closed form. "
                "-stack.free_energy(visible) - log_z is a lower bound."
            )
        log_z, visible = checked_log_z(log_z), _data.as_tensor("visible", visible, self.widths[0])
        if visible.numel():
            self.rows("visible", visible)
        return -self.free_energy(visible) - log_z

    def sample(
        self,
        n: int,
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        data: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw ``n`` rows of the visibles, as a model's ``sample`` does."""
        return draw_samples(self, self, n, steps, sampler, data, generator)

    def __repr__(self) -> str:
        kinds = (f"{n} {type(x).__name__}" for n, x in zip(self.widths, self.layers, strict=True))
        return f"<Stack of {', '.join(kinds)}>"

    # Nothing below is public API. Most of it is the protocol `View`.

    @classmethod
    def unchecked(
        cls, weights: Sequence[Tensor], layers: Sequence[Unit], modes: Tensor | None = None
    ) -> Self:
        stack = object.__new__(cls)
        stack.weights, stack.layers, stack.modes = weights, layers, modes
        return stack

    def view(self) -> Self:
        if self.is_shifted:
            raise ValueError(
                "The layers' parameters differ by row, so this stack is a batch of models. Build "
                "one for each row, or call the ops."
            )
        return self

    def parameters(self) -> list[Tensor]:
        return [x for x in tree_leaves([[*self.weights], [*self.layers]]) if isinstance(x, Tensor)]

    @property
    def sizes(self) -> list[int]:
        return [self.weights[0].shape[0], *(weight.shape[1] for weight in self.weights)]

    @property
    def widths(self) -> list[int]:
        """The columns of each layer's samples."""
        return [n // categories_of(x) for n, x in zip(self.sizes, self.layers, strict=True)]

    @property
    def n_weights(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    @property
    def n_units(self) -> int:
        return sum(self.sizes)

    @property
    def domain(self) -> Domain:
        if isinstance(lowest := self.layers[0], ops.Categorical):
            return Domain("categorical", lowest.categories)
        if isinstance(lowest, Linear):
            return SPIN if isinstance(lowest, ops.Spin) else BINARY
        return REAL if isinstance(lowest, ops.Gaussian) else Domain("real", admits=self.admits)

    @torch.no_grad()
    def admits(self, rows: Tensor) -> Tensor:
        return self.units()[0].admits(self.typed(rows)).to(rows.device)

    @property
    def is_shifted(self) -> bool:
        return any(x.ndim > 1 for layer in self.layers for x in layer.tensors().values())

    @property
    def has_marginal(self) -> bool:
        lowest, *hidden = self.layers
        are_bits = all(type(x) is ops.Bernoulli and x.scale is None for x in hidden)
        return are_bits and type(lowest) in _UNDER_BITS

    def units(self, dtype: torch.dtype | None = None) -> list[Unit]:
        """Return the layers with tensors for any numbers, in ``dtype`` or else the weights'."""
        dtype = dtype or self.weights[0].dtype
        parameters, codes = checked_layers(self.weights, self.layers)
        units = unflatten(
            [cast(x, dtype) if x.is_floating_point() else x for x in parameters], codes
        )
        return [x.in_dtype(dtype) if x.kind is None else x for x in units]

    def sides(self, dtype: torch.dtype | None = None) -> Sides:
        dtype = dtype or self.weights[0].dtype
        return Sides([cast(weight, dtype) for weight in self.weights], self.units(dtype))

    def state_energy(self, state: Partial) -> Tensor:
        """Return the free energy of the even layers, by the kernels.

        Each is an RBM with the odd layer above it, which also takes the next even one's input.
        """
        even: Sequence[Tensor] = state  # type: ignore[assignment]
        units, terms = self.units(), []
        for i in range(0, len(self.weights), 2):
            odd = self.layers[i + 1]
            if i + 1 < len(self.weights):
                above = formulas.sent(units[i + 2], even[i + 2], self.weights[i + 1].T)
                odd = further(units[i + 1], above)
            terms.append(ops.free_energy(even[i], self.weights[i], (self.layers[i], odd)))
        if len(units) % 2:
            terms.append(units[-1].energy(even[-1]).sum(-1, dtype=terms[0].dtype))
        return sum(terms[1:], terms[0])

    def rows(self, name: str, data: Any) -> Tensor:
        return self.domain.checked_rows(name, data, self.widths[0], self.weights[0].dtype)

    def typed(self, x: Tensor, layer: int = 0) -> Tensor:
        """Return a layer's samples as the ops take them."""
        like = self.weights[0]
        return (
            x.to(like.device, torch.int64) if categories_of(self.layers[layer]) > 1 else x.to(like)
        )

    def visible_units(self, visible: Tensor) -> Tensor:
        return self.domain.units(visible, self.weights[0].dtype)

    def blank(self, *batch: int) -> State:
        zeros = (self.weights[0].new_zeros(*batch, n) for n in self.widths)
        return tuple(self.typed(x, i) for i, x in enumerate(zeros))

    def require_chains(self, n_chains: int) -> None:
        _memory.require_chains(n_chains, self.n_units, self.weights[0])
        if not _data.skips_checks():
            self.certify()

    def certify(self) -> None:
        if not certificate.is_plainly_finite(self.layers):
            certificate.certify(self.sides(torch.float64))

    def start(self, visible: Tensor) -> State:
        """Return chains at these visible rows. A sweep reads only their even layers."""
        visible = self.typed(visible.detach())
        if len(self.weights) == 1:
            zeros = self.weights[0].new_zeros(*visible.shape[:-1], self.widths[1])
            return visible, self.typed(zeros, 1)
        with torch.no_grad():
            return self.nearest(mean_field.posterior(self, visible))

    def nearest(self, means: Sequence[Tensor]) -> State:
        """Return a state at these means, with each site at its likeliest category."""
        return tuple(
            self.typed(x.unflatten(-1, (n, -1)).argmax(-1) if x.shape[-1] > n else x, i)
            for i, (x, n) in enumerate(zip(means, self.widths, strict=True))
        )

    def random_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        """Draw each layer from its own parameters alone."""
        zeros = [torch.zeros_like(weight) for weight in self.weights]
        return ops.gibbs(self.blank(n_chains), zeros, self.layers, generator=generator)

    def scattered_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        if not self.has_marginal:
            odd = scouts.scattered_values(self.sides(), n_chains, generator)
            return self.sweep(self.start_from_odd(odd, generator), 1, generator)
        odd = scouts.scattered_bits(self.sizes[1::2], self.weights[0], n_chains, generator)
        visible, *hidden = self.nearest(self.sides().means(0, self.with_odd(odd, n_chains)))
        return self.sweep((visible, *(x.clamp(0, 1) for x in hidden)), 1, generator)

    def with_odd(self, odd: Tensor, *batch: int) -> State:
        """Return a state with these odd layers, which come side by side, and blank even ones."""
        widths, like = self.widths, self.weights[0]
        parts = odd.split_with_sizes(widths[1::2], -1)
        state = (
            parts[i // 2] if i % 2 else like.new_zeros(*batch, n) for i, n in enumerate(widths)
        )
        return tuple(self.typed(x, i) for i, x in enumerate(state))

    def start_from_odd(self, odd: Tensor, generator: torch.Generator | None) -> State:
        return self.draw(0, self.with_odd(odd, odd.shape[0]), generator)

    def draw(self, parity: int, state: Partial, generator: torch.Generator | None) -> State:
        """Draw the layers of this parity, given the others."""
        held = self.weights[0].new_ones((), dtype=torch.bool)
        clamp = [None if i % 2 == parity else held for i in range(len(state))]
        return ops.gibbs(state, self.weights, self.layers, clamp=clamp, generator=generator)

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        return ops.gibbs(state, self.weights, self.layers, steps=steps, generator=generator)

    def for_jumps(self) -> tuple[Sequence[Tensor], Sequence[Unit]]:
        return self.weights, self.layers

    def given(
        self, visible: Tensor | None = None, observed: Tensor | None = None
    ) -> StackConditional:
        return StackConditional.of(self, visible, observed)

    def ladder(self, mean: Tensor | None, variance: Tensor) -> StackLadder:
        return StackLadder(self, mean, variance)

    @property
    def n_enumerated(self) -> int:
        return min(sum(Spelling.of(self.layers, self.widths).bits), UNCOUNTABLE)

    @property
    def enumeration_cost(self) -> int:
        return self.n_weights

    def _spelled(self, bits: Tensor) -> tuple[int, Partial, Tensor]:
        spelling = Spelling.of(self.layers, self.widths)
        return spelling.parity, *spelling.state(bits.to(self.weights[0].device, torch.float64))

    @torch.no_grad()
    def log_marginal(self, bits: Tensor) -> Tensor:
        parity, state, is_state = self._spelled(bits)
        return self.sides(torch.float64).log_mass(parity, state).where(is_state, -torch.inf)

    def start_from_enumerated(self, bits: Tensor, generator: torch.Generator | None) -> State:
        (parity, parts, _), blank = self._spelled(bits), self.blank(len(bits))
        state = [x if part is None else part.to(x) for part, x in zip(parts, blank, strict=True)]
        return self.draw(1 - parity, state, generator)


register_attributes(Stack, "fastrbm.Stack")
