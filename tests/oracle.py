"""Random models, and exact answers for them by enumeration and quadrature in float64.

Only the layers' containers come from the package. Indices are turned into one-hot rows here.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from fastrbm.ops import Bernoulli, Categorical, DReLU, Gaussian, ReLU, Spin

# The chance that one statistical assertion fails on correct code, for a fresh seed.
FALSE_ALARM = 1e-6
Z_LIMIT = stats.norm.isf(FALSE_ALARM / 2)


class Model(NamedTuple):
    """Unpacks into an op's arguments: ``ops.gibbs(state, *model)``."""

    weights: list
    layers: list

    @property
    def sizes(self):
        """The columns of each layer's samples."""
        units = [len(self.weights[0]), *(weight.shape[1] for weight in self.weights)]
        return [n // categories(layer) for n, layer in zip(units, self.layers, strict=True)]

    def tensors(self):
        parameters = [x for layer in self.layers for x in vars(layer).values() if x is not None]
        return [*self.weights, *parameters]

    def holding(self, tensors):
        """Return a model of this form with other tensors, in the order of `tensors`."""
        rest = iter(tensors)
        weights = [next(rest) for _ in self.weights]
        layers = [
            layer.replace(**{name: next(rest) for name, x in vars(layer).items() if x is not None})
            for layer in self.layers
        ]
        return Model(weights, layers)

    def map(self, function):
        return self.holding([function(x) for x in self.tensors()])

    def double(self):
        return self.map(torch.Tensor.double)


def categories(layer):
    return layer.bias.shape[-1] if isinstance(layer, Categorical) else 1


def sides(layer):
    """Return the sign, bias and precision of each half-Gaussian. Other kinds have none."""
    if isinstance(layer, DReLU):
        plus = 1, layer.bias_plus, layer.precision_plus
        return [plus, (-1, layer.bias_minus, layer.precision_minus)]
    return [(1, layer.bias, layer.precision)] if isinstance(layer, ReLU) else []


def is_real(layer):
    return isinstance(layer, Gaussian) or bool(sides(layer))


def widened(state):
    return [x.double() if x.is_floating_point() else x for x in state]


def random_layers(kinds, sizes, *, scaled=False, rows=(), q=3):
    """``kinds`` has a B, G, S, C, D or R for each layer; ``rows`` is the parameters' batch."""
    layers = []
    for kind, size in zip(kinds, sizes, strict=True):
        location = 0.5 * torch.randn(*rows, size)
        scale = 0.6 + 0.8 * torch.rand(*rows, size) if scaled else None
        if kind == "C":
            layers.append(Categorical(0.5 * torch.randn(*rows, size, q)))
        elif kind == "D":
            precisions = 0.8 + 1.2 * torch.rand(2, *rows, size)
            layers.append(DReLU(location, 0.5 * torch.randn(*rows, size), *precisions, scale=scale))
        elif kind == "R":
            layers.append(ReLU(location, 0.8 + 1.2 * torch.rand(*rows, size), scale=scale))
        elif kind in "BS":
            layers.append((Bernoulli if kind == "B" else Spin)(location, scale=scale))
        else:
            layers.append(Gaussian(location, 0.5 + 0.7 * torch.rand(*rows, size), scale=scale))
    return layers


def shifted(layer, shift, widening):
    """Return a real layer without a scale, whose peaks are moved and whose variances are grown."""
    if isinstance(layer, Gaussian):
        return Gaussian(layer.location + shift, widening * layer.variance)
    _, biases, precisions = zip(*sides(layer), strict=True)
    return type(layer)(*(x + shift for x in biases), *(x / widening for x in precisions))


def random_model(kinds, sizes, *, scaled=False, rows=(), spread=None, q=3):
    """By default fields are of order 1, and two real layers are coupled weakly enough."""
    weights, units = [], [n * q if kind == "C" else n for kind, n in zip(kinds, sizes, strict=True)]
    for pair, shape in zip(pairwise(kinds), pairwise(units), strict=True):
        weight = torch.randn(shape)
        if spread is None:
            weight *= (0.3 if {*pair} <= {*"GDR"} else 1.6) / torch.linalg.matrix_norm(weight, 2)
        weights.append(weight if spread is None else spread * weight)
    return Model(weights, random_layers(kinds, sizes, scaled=scaled, rows=rows, q=q))


def random_state(model, *batch, fractional=False):
    def draw(layer, size):
        if is_real(layer):
            x = torch.randn(*batch, size)
            return x.abs() if isinstance(layer, ReLU) else x
        if isinstance(layer, Categorical):
            return torch.randint(categories(layer), (*batch, size))
        x = torch.rand(*batch, size) if fractional else torch.rand(*batch, size).round()
        return 2 * x - 1 if isinstance(layer, Spin) else x

    return list(map(draw, model.layers, model.sizes))


def key(seed=1, offset=0):
    return torch.tensor([seed, offset])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def one_hot(layer, x):
    """Return a state with a value for each unit. Indices may be held as floats."""
    if not isinstance(layer, Categorical) or x.shape[-1] != layer.bias.shape[-2]:
        return x
    return (x[..., None] == torch.arange(categories(layer))).flatten(-2).to(layer.bias)


def _scaled(layer, x):
    x = one_hot(layer, x)
    return x if layer.scale is None else layer.scale * x


def _potential(layer, x):
    if isinstance(layer, Gaussian):
        return ((x - layer.location) ** 2 / (2 * layer.variance)).sum(-1)
    if sides(layer):
        return sum((sign * x > 0) * (p * x**2 / 2 - b * x) for sign, b, p in sides(layer)).sum(-1)
    bias = layer.bias.flatten(-2) if isinstance(layer, Categorical) else layer.bias
    return -(bias * one_hot(layer, x)).sum(-1)


def energy(state, model):
    """The definition, in the dtype of the arguments."""
    total = sum(map(_potential, model.layers, state))
    coupled = list(map(_scaled, model.layers, state))
    for lower, weight, upper in zip(coupled, model.weights, coupled[1:], strict=False):
        total = total - (lower @ weight * upper).sum(-1)
    return total


def tilt(index, state, model):
    """Return what the neighbours add to the derivative of ``-E`` in layer ``index``."""
    total = 0
    if index > 0:
        total = _scaled(model.layers[index - 1], state[index - 1]) @ model.weights[index - 1]
    if index < len(model.weights):
        total = total + _scaled(model.layers[index + 1], state[index + 1]) @ model.weights[index].T
    return _scaled(model.layers[index], total)


def _site_logits(layer, field):
    return layer.bias + field.unflatten(-1, (-1, categories(layer)))


def _log_mass(side, field, beyond=0.0):
    """Return the log of a half-Gaussian's mass further than ``beyond`` from zero."""
    sign, bias, precision = side
    peak = sign * (bias + field) / precision.sqrt()
    tail = torch.special.log_ndtr(peak - beyond * precision.sqrt())
    return peak**2 / 2 + torch.log(2 * math.pi / precision) / 2 + tail


def _log_partition(layer, field):
    return torch.stack([_log_mass(side, field) for side in sides(layer)]).logsumexp(0)


def rectified_mean(layer, field):
    """By parts, a side's first moment is its mass times its peak, and a term from its edge at 0."""
    total = _log_partition(layer, field)
    return sum(
        ((_log_mass((sign, b, p), field) - total).exp() * (b + field) + sign * (-total).exp()) / p
        for sign, b, p in sides(layer)
    )


def rectified_share_below(layer, field, x):
    """Return the distribution function."""
    total = _log_partition(layer, field)
    plus, *minus = ((_log_mass(side, field, x.abs()) - total).exp() for side in sides(layer))
    return torch.where(x < 0, sum(minus), 1 - plus)


def free_energy(visible, model):
    """The closed form, in the dtype of the arguments."""
    hidden, field = model.layers[1], tilt(1, [visible], model)
    if isinstance(hidden, Gaussian):
        summed = field * hidden.location + field**2 * hidden.variance / 2
        summed = summed + torch.log(2 * math.pi * hidden.variance) / 2
    elif sides(hidden):
        summed = _log_partition(hidden, field)
    elif isinstance(hidden, Categorical):
        summed = _site_logits(hidden, field).exp().sum(-1).log()
    elif isinstance(hidden, Spin):
        summed = torch.log(2 * torch.cosh(hidden.bias + field))
    else:
        summed = torch.nn.functional.softplus(hidden.bias + field, threshold=40)
    return _potential(model.layers[0], visible) - summed.sum(-1)


def mean_field(state, model, clamp, steps):
    """Coordinate ascent on `bound`, in the order of a sweep. Probabilities come flat."""
    means = list(map(one_hot, model.layers, state))
    for index in [*range(1, len(means), 2), *range(0, len(means), 2)] * steps:
        layer, field = model.layers[index], tilt(index, means, model)
        if isinstance(layer, Gaussian):
            best = layer.location + layer.variance * field
        elif sides(layer):
            best = rectified_mean(layer, field)
        elif isinstance(layer, Categorical):
            best = _site_logits(layer, field).softmax(-1).flatten(-2)
        elif isinstance(layer, Spin):
            best = torch.tanh(layer.bias + field)
        else:
            best = 1 / (1 + torch.exp(-layer.bias - field))
        held = clamp[index]
        if held is not None and held.shape[-1:] not in ((), (1,)):
            held = held.repeat_interleave(categories(layer), -1)
        means[index] = best if held is None else means[index].where(held, best)
    return means


def bound(means, model, clamp):
    """Return the float64 bound on the log of the mass of the held values that these means give.

    A free Gaussian unit has its layer's variance, so the halves in its energy and entropy cancel.
    """
    means, model = [x.double() for x in means], model.double()
    total = -energy(means, model)
    for layer, x, held in zip(model.layers, means, clamp, strict=True):
        if isinstance(layer, Gaussian):
            entropy = torch.log(2 * math.pi * layer.variance).expand_as(x) / 2
        else:
            entropy = torch.special.entr(x) + torch.special.entr(1 - x)
        total = total + (entropy if held is None else entropy.where(~held, 0)).sum(-1)
    return total


def tempered(model, base, beta):
    """Return the model at ``beta`` on the path that ``ops.anneal`` documents."""

    def between(start, end):
        return (1 - beta) * start + beta * end

    layers = []
    for index, (start, end) in enumerate(zip(base, model.layers, strict=True)):
        if not isinstance(end, Gaussian):
            moved = {k: between(x, getattr(end, k)) for k, x in vars(start).items() if k != "scale"}
            layers.append(end.replace(**moved))
            continue
        if index % 2:
            variance, scale = 1 / between(1 / start.variance, 1 / end.variance), end.scale
        else:
            variance = between(start.variance, end.variance)
            scale = _scaled(end, end.variance) / variance
        layers.append(Gaussian(between(start.location, end.location), variance, scale=scale))
    return Model([beta * weight for weight in model.weights], layers)


# Histograms cut a real unit at these points, which are edges of the quadrature's panels too.
_CUTS = (-1.0, 0.0, 1.0)
_PANELS = (-13.0, -8.0, -5.0, -3.0, *_CUTS, 3.0, 5.0, 8.0, 13.0)


def _quadrature():
    nodes, weights = np.polynomial.legendre.leggauss(6)
    return [
        ((low + high + (high - low) * node) / 2, math.log((high - low) * weight / 2))
        for low, high in pairwise(_PANELS)
        for node, weight in zip(nodes, weights, strict=True)
    ]


class Enumeration:
    """Every state of a tiny model, as a table of (even layers' states, odd layers' states).

    ``state`` and ``clamp`` are one row each, as for ``ops.gibbs``. A free real unit takes 60
    quadrature nodes, so a model can afford three.
    """

    def __init__(self, model, state=None, clamp=None):
        self.model = model.double()
        self.state = [None] * len(model.layers)
        clamp = clamp or [None] * len(model.layers)
        self.log_volumes = []
        for parity, shape in enumerate([(-1, 1), (1, -1)]):
            indices = range(parity, len(model.layers), 2)
            axes = [
                self._points(i, unit, state, clamp[i])
                for i in indices
                for unit in range(model.sizes[i])
            ]
            picks = torch.meshgrid([torch.arange(len(axis)) for axis in axes], indexing="ij")
            grid = torch.stack([x[i.flatten()] for x, i in zip(axes, picks, strict=True)], -1)
            points, log_volumes = grid.view(*shape, 2, len(axes)).unbind(-2)
            self.state[parity::2] = points.split(model.sizes[parity::2], -1)
            self.log_volumes.append(log_volumes.sum(-1))
        self.log_mass = sum(self.log_volumes) - energy(self.state, self.model)
        self.log_z = self.log_mass.logsumexp((0, 1)).item()
        self.law = (self.log_mass - self.log_z).exp()

    def _points(self, index, unit, state, held):
        """Return a unit's (value, log-volume) pairs."""
        if held is not None and held[unit]:
            points = [(state[index][unit].item(), 0.0)]
        elif is_real(self.model.layers[index]):
            one_sided = isinstance(self.model.layers[index], ReLU)
            points = [x for x in _quadrature() if x[0] > 0 or not one_sided]
        elif isinstance(self.model.layers[index], Spin):
            points = [(-1.0, 0.0), (1.0, 0.0)]
        else:
            points = [(x, 0.0) for x in range(max(categories(self.model.layers[index]), 2))]
        return torch.tensor(points, dtype=torch.float64)

    def law_after(self, start, steps):
        """Return the law of a chain that has made ``steps`` sweeps from the one row ``start``."""
        first = [self.state[i] if i % 2 else x.double() for i, x in enumerate(start)]
        law = (self.log_volumes[1] - energy(first, self.model)).softmax(1)
        law = law * self.log_mass.softmax(0)
        for _ in range(steps - 1):
            law = law.sum(1, keepdim=True) * self.log_mass.softmax(1)
            law = law.sum(0, keepdim=True) * self.log_mass.softmax(0)
        return law

    def swap_rate(self, other):
        """Return how often Metropolis's rule swaps the odd layers of a sample from each model."""
        pairs = self.law.sum(0)[:, None] * other.law.sum(0)
        return torch.minimum(pairs, pairs.T).sum().item()

    def sample(self, count):
        """Draw float32 states from the model. Real units land on quadrature nodes."""
        picks = torch.multinomial(self.law.flatten(), count, replacement=True)
        indices = torch.unravel_index(picks, self.law.shape)
        dtypes = [torch.int64 if categories(x) > 1 else torch.float32 for x in self.model.layers]
        return [x.flatten(0, 1)[indices[i % 2]].to(dtypes[i]) for i, x in enumerate(self.state)]

    def _cells(self, state):
        cells = 0
        for layer, x in zip(self.model.layers, state, strict=True):
            cuts = (
                _CUTS if is_real(layer) else [c - 0.5 for c in range(1, max(categories(layer), 2))]
            )
            for unit in x.unbind(-1):
                cells = cells * (len(cuts) + 1) + sum(unit > cut for cut in cuts)
        return cells.flatten()

    def p_value(self, samples, law=None):
        """Pearson's test of independent joint samples against ``law``, or else the model's."""
        law = self.law if law is None else law
        cells, drawn = self._cells(self.state), self._cells(samples)
        size = int(max(cells.max(), drawn.max())) + 1
        expected = len(drawn) * torch.bincount(cells, law.flatten(), size)
        observed = torch.bincount(drawn, minlength=size)
        # The chi-squared tail needs well-filled cells, so the rare ones join the smallest good one.
        good = expected >= 30
        groups = torch.where(good, torch.arange(size), expected.where(good, math.inf).argmin())
        observed, expected = (torch.bincount(groups, x, size)[good] for x in (observed, expected))
        statistic = ((observed - expected) ** 2 / expected).sum().item()
        return stats.chi2.sf(statistic, len(expected) - 1)


def z_score(samples, mean):
    """Return by how many standard errors the mean of independent samples exceeds ``mean``."""
    samples = samples.double()
    return (samples.mean(0) - mean) / (samples.std(0) / math.sqrt(len(samples)))
