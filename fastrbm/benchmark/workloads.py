"""Jobs to time, as fastrbm does them and as users write them in plain torch."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastrbm import ops


def bernoulli(logits: Tensor) -> Tensor:
    """Draw bits as most users and libraries do."""
    return torch.bernoulli(torch.sigmoid(logits))


def fire(logits: Tensor) -> Tensor:
    """Draw bits in place. On the CPU this is faster than ``torch.bernoulli``."""
    return torch.rand_like(logits).lt_(logits.sigmoid_())


@dataclass(frozen=True)
class Workload:
    """``steps`` Gibbs sweeps of an RBM from ``start``; a variance makes its visibles Gaussian.

    Plain torch turns logits into bits with ``draw``.
    """

    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    start: Tensor
    steps: int
    variance: Tensor | None = None
    draw: Callable[[Tensor], Tensor] = bernoulli
    layers: Sequence[ops.Bernoulli | ops.Gaussian] = dataclasses.field(init=False)
    deviation: Tensor | None = dataclasses.field(init=False)

    @classmethod
    def random(
        cls,
        n_visible: int,
        n_hidden: int,
        n_chains: int,
        steps: int,
        *,
        gaussian: bool = False,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> "Workload":
        """Make a seeded model whose fields are of order 1, with half of its units on."""
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(n_visible, n_hidden, generator=generator)
        weight = (weight / (n_visible * n_hidden) ** 0.25).to(device, dtype)
        start = torch.rand(n_chains, n_visible, generator=generator).round().to(weight)
        if gaussian:
            weight, ones = weight / 2, weight.new_ones(n_visible)
            return cls(weight, -weight.sum(1) / 2, weight.new_zeros(n_hidden), start, steps, ones)
        return cls(weight, -weight.sum(1) / 2, -weight.sum(0) / 2, start, steps)

    def __post_init__(self) -> None:
        # Each side prepares what it can once, as a user with a fixed model would.
        layers = Stack([self.weight], [self.visible_bias, self.hidden_bias], self.variance).layers()
        object.__setattr__(self, "layers", layers)
        object.__setattr__(
            self, "deviation", None if self.variance is None else self.variance.sqrt()
        )

    def run_fastrbm(self) -> Tensor:
        return ops.gibbs((self.start, None), [self.weight], self.layers, steps=self.steps)[0]

    def plain_sweep(self, visible: Tensor) -> Tensor:
        inputs = visible if self.variance is None else visible / self.variance
        hidden = self.draw(torch.addmm(self.hidden_bias, inputs, self.weight))
        field = torch.addmm(self.visible_bias, hidden, self.weight.T)
        if self.deviation is None:
            return self.draw(field)
        return torch.addcmul(field, self.deviation, torch.randn_like(field))

    def run_plain_torch(self) -> Tensor:
        visible = self.start
        for _ in range(self.steps):
            visible = self.plain_sweep(visible)
        return visible

    def run_bare_matmuls(self) -> Tensor:
        """Do the products alone: the limit of any sampler that is built on them."""
        for _ in range(self.steps):
            result = (self.start @ self.weight) @ self.weight.T
        return result


@dataclass(frozen=True)
class Stack:
    """A Boltzmann machine of any depth; a variance makes its visibles Gaussian."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    variance: Tensor | None = None

    @classmethod
    def random(cls, sizes: Sequence[int], *, gaussian: bool = False) -> "Stack":
        """Make a seeded model whose fields are of order 1, with half of its units on."""
        generator = torch.Generator().manual_seed(0)
        weights = [
            torch.randn(m, n, generator=generator) / (m * n) ** 0.25 for m, n in pairwise(sizes)
        ]
        biases = [torch.zeros(size) for size in sizes]
        if gaussian:
            weights[0] /= 2
        for i, weight in enumerate(weights):
            biases[i] -= weight.sum(1) / 2
            if i or not gaussian:
                biases[i + 1] -= weight.sum(0) / 2
        variance = 0.5 + torch.rand(sizes[0], generator=generator) if gaussian else None
        return cls(weights, biases, variance)

    def random_state(self, *batch: int) -> list[Tensor | None]:
        """Return seeded coin flips for the even layers."""
        generator = torch.Generator().manual_seed(1)
        return [
            None if i % 2 else torch.rand(*batch, len(bias), generator=generator).round()
            for i, bias in enumerate(self.biases)
        ]

    def layers(self) -> list[ops.Bernoulli | ops.Gaussian]:
        visible, *hidden = map(ops.Bernoulli, self.biases)
        if self.variance is None:
            return [visible, *hidden]
        return [ops.Gaussian(self.biases[0], self.variance, scale=1 / self.variance), *hidden]

    def field(self, i: int, inputs: Sequence[Tensor], bias: Tensor, below: bool = True) -> Tensor:
        """Return ``bias`` plus the input to layer ``i`` from its neighbours' matrices of rows."""
        if i > 0 and below:
            bias = torch.addmm(bias, inputs[i - 1], self.weights[i - 1])
        if i < len(self.weights):
            bias = torch.addmm(bias, inputs[i + 1], self.weights[i].T)
        return bias


@dataclass(frozen=True)
class TemperingWorkload:
    """``steps`` rounds of parallel tempering from a ``(rungs, chains, units)`` state.

    The ladder is evenly spaced. At its foot the units are fair coins, or Gaussian with the model's
    mean and twice its variance. Each ``run`` returns the visibles of every rung.
    """

    model: Stack
    start: Sequence[Tensor | None]
    steps: int
    _betas: Tensor = dataclasses.field(init=False)
    _partners: Tensor = dataclasses.field(init=False)  # Of each rung, for each parity

    @property
    def _shape(self) -> torch.Size:
        assert self.start[0] is not None
        return self.start[0].shape

    def __post_init__(self) -> None:
        n = self._shape[0]
        beside = [[j + 1 - 2 * ((j + parity) % 2) for j in range(n)] for parity in (0, 1)]
        object.__setattr__(self, "_betas", torch.linspace(0, 1, n))
        object.__setattr__(self, "_partners", torch.tensor(beside).clamp(0, n - 1))

    def run_fastrbm(self) -> Tensor:
        model = self.model
        base: list[ops.Bernoulli | ops.Gaussian] = [ops.Bernoulli(0.0) for _ in model.biases]
        if model.variance is not None:
            base[0] = ops.Gaussian(model.biases[0], 2 * model.variance)
        result = ops.tempered_gibbs(
            self.start,
            model.weights,
            model.layers(),
            base=base,
            betas=self._betas,
            steps=self.steps,
        )
        return result.state[0]

    @cached_property
    def _layers_by_row(self) -> list[ops.Bernoulli | ops.Gaussian]:
        model, beta = self.model, self._betas.repeat_interleave(self._shape[1])[:, None]
        layers: list[ops.Bernoulli | ops.Gaussian] = [
            ops.Bernoulli(beta * bias, scale=None if i % 2 else beta)
            for i, bias in enumerate(model.biases)
        ]
        if model.variance is not None:
            variance = (2 - beta) * model.variance
            layers[0] = ops.Gaussian(model.biases[0], variance, scale=beta / variance)
        return layers

    def run_gibbs(self) -> Tensor:
        """Sweep as many rows at the same temperatures, and swap nothing."""
        start = [None if x is None else x.flatten(0, 1) for x in self.start]
        state = ops.gibbs(start, self.model.weights, self._layers_by_row, steps=self.steps)
        return state[0].view(self._shape)

    def run_plain_torch(self) -> Tensor:
        return self.plain_rounds()[0]

    def plain_rounds(self, parity: int = 0) -> list[Tensor]:
        """Follow the same algorithm: swaps are judged from the fields, with no extra product.

        The odd layers, which the next round draws afresh, are returned unswapped.
        """
        model, (rungs, chains, _) = self.model, self._shape
        beta, depth = self._betas.view(-1, 1, 1), len(model.biases)
        state = [beta if x is None else x for x in self.start]
        variance = None if model.variance is None else (2 - beta) * model.variance
        rung, rows = torch.arange(rungs), torch.arange(rungs * chains).view(rungs, chains)

        def fields(first: int) -> dict[int, Tensor]:
            visible = state[0] if variance is None or first == 0 else state[0] / variance
            inputs = [x.flatten(0, 1) for x in (visible, *state[1:])]
            biases = list(model.biases)
            if variance is not None:
                biases[0] = beta.new_zeros(())
            return {
                i: model.field(i, inputs, biases[i]).view(rungs, chains, -1)
                for i in range(first, depth, 2)
            }

        for step in range(parity, parity + self.steps):
            partner = self._partners[step % 2]
            other, gain = beta[partner], torch.zeros(rungs, chains)
            for i, field in fields(1).items():
                state[i] = fire(field.mul_(beta))
                gain += (other - beta)[..., 0] * (state[i] @ model.biases[i])
            even = fields(0)
            for i, field in even.items():
                if i > 0 or variance is None:
                    gain += softplus(other * field).sub_(softplus(beta * field)).sum(-1)
                    continue
                linear, square = beta * model.biases[0] / variance, beta**2 / (2 * variance)
                slope = torch.addcmul(linear[partner] - linear, square[partner] - square, field)
                gain += slope.mul_(field).sum(-1)
            noise = torch.rand(rungs, chains).log_()[torch.minimum(rung, partner)]
            moved = torch.where(noise < gain + gain[partner], rows[partner], rows).flatten()
            for i, field in even.items():
                field = field.flatten(0, 1).index_select(0, moved).view_as(field).mul_(beta)
                if i > 0 or variance is None:
                    state[i] = fire(field)
                else:
                    field.add_(model.biases[0])
                    state[i] = field.addcmul_(variance.sqrt(), torch.randn_like(field))
        return state


@dataclass(frozen=True)
class MeanFieldWorkload:
    """``steps`` sweeps of mean field from a ``(rows, units)`` state.

    ``observed`` marks the visibles that are held, for all rows or for each; None holds them all.
    Each ``run`` returns the means of the first hidden layer.
    """

    model: Stack
    start: Sequence[Tensor | None]
    steps: int
    observed: Tensor | None = None

    @cached_property
    def _layers_and_clamp(self) -> tuple[list[ops.Bernoulli | ops.Gaussian], list[Tensor | None]]:
        held = torch.tensor(True) if self.observed is None else self.observed
        return self.model.layers(), [held, *[None] * len(self.model.weights)]

    def run_fastrbm(self) -> Tensor:
        layers, clamp = self._layers_and_clamp
        return ops.mean_field(
            self.start, self.model.weights, layers, steps=self.steps, clamp=clamp
        )[1]

    def run_plain_torch(self) -> Tensor:
        return self.plain_means()[1]

    def plain_means(self) -> list[Tensor]:
        """Compute the input from the visibles that all rows hold only once."""
        model, observed, visible = self.model, self.observed, self.start[0]
        assert visible is not None
        means = [visible if x is None else x for x in self.start]
        biases, variance = list(model.biases), model.variance
        inputs = visible if variance is None else visible / variance
        if observed is None:
            biases[1] = torch.addmm(biases[1], inputs, model.weights[0])
        elif observed.ndim == 1:
            biases[1] = torch.addmm(biases[1], inputs[:, observed], model.weights[0][observed])
            model = Stack([model.weights[0][~observed], *model.weights[1:]], biases)
            inputs, biases[0] = inputs[:, ~observed], biases[0][~observed]
            variance = None if variance is None else variance[~observed]
        means[0] = inputs
        for _ in range(self.steps):
            for i in (*range(1, len(means), 2), *range(2, len(means), 2)):
                below = i > 1 or observed is not None
                field = model.field(i, means, biases[i], below)
                means[i] = field.sigmoid() if field is biases[i] else field.sigmoid_()
            if observed is not None:
                field = model.field(0, means, biases[0])
                means[0] = field.sigmoid_() if variance is None else field.div_(variance)
                if observed.ndim > 1:
                    means[0] = torch.where(observed, inputs, means[0])
        return means
