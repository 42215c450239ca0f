"""Boltzmann machines in plain torch. The binary and the Gaussian RBM are a `Workload`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from bench.jobs import Place, fire
from fastrbm import ops
from fastrbm.benchmark.workloads import Workload


def placed(rbm: Workload, place: Place) -> Workload:
    names = "weight", "visible_bias", "hidden_bias", "start", "variance"
    tensors = {name: getattr(rbm, name) for name in names}
    return replace(rbm, **{name: x if x is None else place(x) for name, x in tensors.items()})  # type: ignore[arg-type]


def free_energy(rbm: Workload, visible: Tensor) -> Tensor:
    bias = rbm.visible_bias
    if rbm.variance is None:
        inputs, own = visible, -(visible @ bias if bias.ndim == 1 else (visible * bias).sum(1))
    else:
        inputs, own = visible / rbm.variance, (visible - bias).square() @ (0.5 / rbm.variance)
    return own - softplus(torch.addmm(rbm.hidden_bias, inputs, rbm.weight)).sum(1)


@dataclass(frozen=True)
class Sites:
    """An RBM with categorical visibles, whose state is indices."""

    weight: Tensor
    bias: Tensor
    hidden_bias: Tensor
    draw: Callable[[Tensor], Tensor] = fire

    def _marks(self, indices: Tensor) -> Tensor:
        marks = self.bias.new_zeros(*indices.shape, self.bias.shape[1])
        # Given a number to scatter, Inductor gives the marks its dtype.
        ones = marks.new_ones(()).expand(*indices.shape, 1)
        return marks.scatter_(2, indices.unsqueeze(2), ones).flatten(1)

    def _probabilities(self, indices: Tensor) -> Tensor:
        hidden = self.draw(torch.addmm(self.hidden_bias, self._marks(indices), self.weight))
        logits = torch.addmm(self.bias.flatten(), hidden, self.weight.T)
        return logits.view(*indices.shape, -1).softmax(2)

    def sweep(self, indices: Tensor) -> Tensor:
        """Draw by running sums, which is faster than ``torch.multinomial``."""
        sums = self._probabilities(indices).cumsum_(2)
        totals = sums[..., -1:]
        return torch.searchsorted(sums, torch.rand_like(totals).mul_(totals)).squeeze(2)

    def sweep_by_multinomial(self, indices: Tensor) -> Tensor:
        return torch.multinomial(self._probabilities(indices).flatten(0, 1), 1).view_as(indices)

    def free_energy(self, indices: Tensor) -> Tensor:
        marks = self._marks(indices)
        fields = torch.addmm(self.hidden_bias, marks, self.weight)
        return -(marks @ self.bias.flatten()) - softplus(fields).sum(1)


@dataclass(frozen=True)
class Stack:
    """A machine of any depth; a variance makes its visibles Gaussian."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    variance: Tensor | None = None

    @classmethod
    def random(cls, sizes: Sequence[int], place: Place, *, gaussian: bool = False) -> "Stack":
        """Make a model whose fields are of order 1, with half of its units on."""
        weights = [torch.randn(m, n) / (m * n) ** 0.25 for m, n in pairwise(sizes)]
        biases = [torch.zeros(size) for size in sizes]
        if gaussian:
            weights[0] /= 2
        for i, weight in enumerate(weights):
            biases[i] -= weight.sum(1) / 2
            if i or not gaussian:
                biases[i + 1] -= weight.sum(0) / 2
        variance = place(0.5 + torch.rand(sizes[0])) if gaussian else None
        return cls([*map(place, weights)], [*map(place, biases)], variance)

    def coins(self, *batch: int) -> list[Tensor]:
        return [torch.rand(*batch, len(bias)).round().to(bias) for bias in self.biases]

    def layers(self) -> list[ops.Bernoulli | ops.Gaussian]:
        visible, *hidden = map(ops.Bernoulli, self.biases)
        if self.variance is None:
            return [visible, *hidden]
        return [ops.Gaussian(self.biases[0], self.variance, scale=1 / self.variance), *hidden]

    def field(self, i: int, inputs: Sequence[Tensor], bias: Tensor) -> Tensor:
        """Return ``bias`` plus the input to layer ``i`` from its neighbours' matrices of rows."""
        if i > 0:
            bias = torch.addmm(bias, inputs[i - 1], self.weights[i - 1])
        if i < len(self.weights):
            bias = torch.addmm(bias, inputs[i + 1], self.weights[i].T)
        return bias

    def sweep(self, state: Sequence[Tensor]) -> list[Tensor]:
        """Draw the odd layers and then the even ones, all of which must be binary."""
        state = list(state)
        for i in (*range(1, len(state), 2), *range(0, len(state), 2)):
            state[i] = fire(self.field(i, state, self.biases[i]))
        return state

    def energy(self, state: Sequence[Tensor]) -> Tensor:
        """All layers must be binary."""
        mass = state[0] @ self.biases[0]
        for i, weight in enumerate(self.weights, 1):
            mass = mass + (torch.addmm(self.biases[i], state[i - 1], weight) * state[i]).sum(1)
        return -mass

    def given(self, visible: Tensor) -> "Stack":
        """Return the hidden layers, with the visibles' input summed once into the first's bias."""
        inputs = visible if self.variance is None else visible / self.variance
        first = torch.addmm(self.biases[1], inputs, self.weights[0])
        return Stack(self.weights[1:], [first, *self.biases[2:]])

    def settle(self, means: Sequence[Tensor]) -> list[Tensor]:
        """Make a sweep of mean field over two or more hidden layers, as `given` returns them."""
        means = list(means)
        for i in (*range(0, len(means), 2), *range(1, len(means), 2)):
            means[i] = self.field(i, means, self.biases[i]).sigmoid_()
        return means


class Ladder:
    """Parallel tempering of a `Stack`, by fastrbm's algorithm: swaps take no extra product.

    The rungs are evenly spaced. At the foot the units are fair coins, or Gaussian with the model's
    mean and twice its variance. A state has ``(rungs, chains, units)`` for each layer.
    """

    def __init__(self, model: Stack, rungs: int, chains: int) -> None:
        self.model, device = model, model.weights[0].device
        self.betas = torch.linspace(0, 1, rungs, device=device)
        self.beta = self.betas.view(-1, 1, 1).to(model.weights[0].dtype)
        self.variance = None if model.variance is None else (2 - self.beta) * model.variance
        self.rung = torch.arange(rungs, device=device)
        self.rows = torch.arange(rungs * chains, device=device).view(rungs, chains)
        self.partners = [
            (self.rung + 1 - 2 * ((self.rung + parity) % 2)).clamp(0, rungs - 1)
            for parity in (0, 1)
        ]

    def base(self) -> list[ops.Bernoulli | ops.Gaussian]:
        model = self.model
        coins: list[ops.Bernoulli | ops.Gaussian] = [ops.Bernoulli(0.0) for _ in model.biases]
        if model.variance is not None:
            coins[0] = ops.Gaussian(model.biases[0], 2 * model.variance)
        return coins

    def _fields(self, state: Sequence[Tensor], first: int) -> dict[int, Tensor]:
        inputs, biases = [x.flatten(0, 1) for x in state], list(self.model.biases)
        if self.variance is not None and first:
            inputs[0] = (state[0] / self.variance).flatten(0, 1)
        elif self.variance is not None:
            biases[0] = self.beta.new_zeros(())
        return {
            i: self.model.field(i, inputs, biases[i]).view_as(state[i])
            for i in range(first, len(state), 2)
        }

    def round(self, state: Sequence[Tensor], partner: Tensor) -> list[Tensor]:
        """The odd layers, which the next round draws afresh, are returned unswapped."""
        state, biases, beta, variance = list(state), self.model.biases, self.beta, self.variance
        other, gain = beta[partner], torch.zeros_like(self.rows, dtype=torch.float32)
        for i, field in self._fields(state, 1).items():
            state[i] = fire(field.mul_(beta))
            gain += (other - beta)[..., 0] * (state[i] @ biases[i])
        even = self._fields(state, 0)
        for i, field in even.items():
            if i > 0 or variance is None:
                gain += softplus(other * field).sub_(softplus(beta * field)).sum(-1)
            else:
                linear, square = beta * biases[0] / variance, beta**2 / (2 * variance)
                slope = torch.addcmul(linear[partner] - linear, square[partner] - square, field)
                gain += slope.mul_(field).sum(-1)
        noise = torch.rand_like(gain).log_()[torch.minimum(self.rung, partner)]
        moved = torch.where(noise < gain + gain[partner], self.rows[partner], self.rows).flatten()
        for i, field in even.items():
            field = field.flatten(0, 1).index_select(0, moved).view_as(field).mul_(beta)
            if i > 0 or variance is None:
                state[i] = fire(field)
            else:
                state[i] = field.add_(biases[0]).addcmul_(variance.sqrt(), torch.randn_like(field))
        return state
