"""Any small stack's exact law, from each unit's energy alone, by sums and Gauss-Legendre rules."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import one_hot, softplus

from fastrbm import Stack, ops

_NODES, _WEIGHTS = map(torch.tensor, np.polynomial.legendre.leggauss(28))
_REACH = 11.0


class Binomial(ops.Unit):
    """A user's own kind."""

    def __init__(self, bias, trials):
        self.bias, self.trials = bias, trials

    def energy(self, x):
        ways = math.lgamma(self.trials + 1) - (x + 1).lgamma() - (self.trials - x + 1).lgamma()
        return -ways - self.bias * x

    def log_partition(self, input):
        return self.trials * softplus(self.bias + input)

    def mean(self, input):
        return self.trials * torch.sigmoid(self.bias + input)

    def sample(self, input, uniform):
        values = torch.arange(self.trials + 1).to(input).view(-1, *[1] * input.ndim)
        below = (input * values - self.energy(values)).softmax(0).cumsum(0)
        return (below[:-1] < uniform).sum(0).to(input)


class Layer(NamedTuple):
    unit: ops.Unit
    values: torch.Tensor  # (nodes,)
    logs: torch.Tensor  # (nodes, columns): each node's log-weight, less its energy
    categories: int = 1

    def sent(self, x):
        """Return what a state is multiplied by the weights as."""
        if self.categories > 1:
            return one_hot(x.long(), self.categories).flatten(-2).double()
        return x if self.unit.scale is None else x * self.unit.scale.double()


def _rectified(values, *sides):
    plus, minus = (values * (bias - precision * values / 2) for bias, precision in sides)
    return torch.where(values > 0, plus, minus)


def layer(kind, n, dtype=torch.float64, scaled=False):
    """Return ``n`` random units, with parameters that take gradients."""

    def leaf(x):
        return x.to(dtype).requires_grad_()

    a, b, c, d = map(leaf, (*(0.5 * torch.randn(2, n)), *(1 + torch.rand(2, n))))
    scale = {"scale": leaf(0.7 + 0.5 * torch.rand(n))} if scaled else {}
    half, widths = _REACH / 2 * (_NODES + 1), (_REACH / 2 * _WEIGHTS).log()
    x, measure = torch.cat([-half, half])[:, None], widths.repeat(2)[:, None]
    if kind == "gaussian":
        unit, logs = ops.Gaussian(a, 1 / c, **scale), measure - c * (x - a) ** 2 / 2
    elif kind == "drelu":
        unit, logs = ops.DReLU(a, b, c, d, **scale), measure + _rectified(x, (a, c), (b, d))
    elif kind == "relu":
        x, unit = half[:, None], ops.ReLU(a, c, **scale)
        logs = widths[:, None] + _rectified(x, (a, c), (a, c))
    elif kind == "categorical":
        bias = leaf(torch.randn(n, 3))
        return Layer(ops.Categorical(bias), torch.arange(3.0).double(), bias.T.double(), 3)
    elif kind == "binomial":
        x = torch.arange(4.0).double()[:, None]
        unit, logs = Binomial(a, 3), torch.tensor([[1], [3], [3], [1.0]]).double().log() + a * x
        unit.scale = scale.get("scale")
    else:
        x = torch.tensor([[-1.0 * (kind == "spin")], [1.0]]).double()
        unit, logs = (ops.Spin if kind == "spin" else ops.Bernoulli)(a, **scale), a * x
    return Layer(unit, x[:, 0], logs)


FINITE = "bernoulli", "spin", "categorical"
KINDS = *FINITE, "gaussian", "drelu", "relu", "binomial"


class Exact:
    """A table of the even layers' states, with the odd ones summed out unit by unit."""

    def __init__(self, kinds, widths, dtype=torch.float64, scaled=False):
        self.layers = [layer(*x, dtype, scaled) for x in zip(kinds, widths, strict=True)]
        sizes = [x.categories * n for x, n in zip(self.layers, widths, strict=True)]
        self.weights = [
            (0.9 * torch.rand(shape) - 0.45).to(dtype).requires_grad_()
            for shape in itertools.pairwise(sizes)
        ]
        self.stack = Stack(self.weights, [x.unit for x in self.layers])
        columns = [torch.arange(len(x.values)) for x in self.layers[::2] for _ in x.logs.T]
        nodes = torch.cartesian_prod(*columns).view(-1, len(columns)).split([*widths[::2]], 1)
        self.even = [x.values[i] for x, i in zip(self.layers[::2], nodes, strict=True)]
        own = sum(x.logs.gather(0, i).sum(1) for x, i in zip(self.layers[::2], nodes, strict=True))
        self.odd_terms, self.odd_means = self._odd()
        self.log_z = (own + self.odd_terms).logsumexp(0)
        self.chances = (own + self.odd_terms - self.log_z).exp().detach()

    def _odd(self):
        total, means, sent = 0, [], [*map(Layer.sent, self.layers[::2], self.even)]
        for i, odd in enumerate(self.layers[1::2]):
            field = sent[i] @ self.weights[2 * i].double()
            if i + 1 < len(sent):
                field = field + sent[i + 1] @ self.weights[2 * i + 1].double().T
            states = odd.values[:, None].expand_as(odd.logs)
            products = field[:, None] * odd.sent(states)
            logits = odd.logs + products.unflatten(2, (-1, odd.categories)).sum(3)
            total = total + logits.logsumexp(1).sum(1)
            means.append((logits.softmax(1) * states).sum(1).detach())
        return total, means

    def errors(self, visible, hidden=None):
        """Return how many standard errors off the samples' first and second moments are."""
        exact = self.even[0] if hidden is None else torch.cat([self.even[0], self.odd_means[0]], 1)
        drawn = (visible if hidden is None else torch.cat([visible, hidden], 1)).double()
        exact, drawn = (
            torch.cat([x, (x[:, :, None] * x[:, None, : visible.shape[1]]).flatten(1)], 1)
            for x in (exact, drawn)
        )
        error = drawn.std(0).clamp(min=1e-6) / math.sqrt(len(drawn))
        return ((drawn.mean(0) - self.chances @ exact) / error).abs()
