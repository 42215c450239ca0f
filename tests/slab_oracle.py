"""Random spike-and-slab models, and exact answers for them in float64.

Only the container ``SpikeSlab`` comes from the package. The slabs have a precision of 1.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from fastrbm.ops import SpikeSlab

LOG_2PI = math.log(2 * math.pi)


class Model(NamedTuple):
    """Unpacks into an op's arguments: ``ops.spike_slab_gibbs(visible, *model)``."""

    weight: torch.Tensor
    units: SpikeSlab

    def tensors(self):
        return [self.weight, *(x for x in vars(self.units).values() if x is not None)]

    @classmethod
    def of(cls, weight, precision, spike_bias, slab_mean, modulation=None):
        """Return the model of these tensors, which are in the order of `tensors`."""
        units = SpikeSlab(precision, spike_bias, slab_mean=slab_mean, modulation=modulation)
        return cls(weight, units)

    def map(self, function):
        return self.of(*map(function, self.tensors()))

    def double(self):
        return self.map(torch.Tensor.double)

    def having(self, **units):
        return Model(self.weight, replace(self.units, **units))

    def modulation(self):
        modulation = self.units.modulation
        return torch.zeros_like(self.weight) if modulation is None else modulation

    def tempered(self, beta):
        return Model(beta * self.weight, replace(self.units, modulation=beta * self.modulation()))


def random_model(n_visible, n_hidden, *, modulated=True, rows=(), norm=0.8):
    """``rows`` is the spike bias's batch shape. A ``norm`` below 1 gives a distribution."""
    precision, weight = 0.6 + 1.4 * torch.rand(n_visible), torch.randn(n_visible, n_hidden)
    weight *= precision.sqrt()[:, None] * norm / torch.linalg.matrix_norm(weight, 2)
    modulation = torch.rand(n_visible, n_hidden) * 2 * norm / max(n_visible, n_hidden)
    bias, slab_mean = 0.5 * torch.randn(*rows, n_hidden), 0.3 + 0.5 * torch.rand(n_hidden)
    slab_mean[1::2] *= -1
    return Model.of(weight, precision, bias, slab_mean, modulation if modulated else None)


def energy(visible, spike, slab, model):
    """The definition, in the dtype of the arguments."""
    units = model.units
    precision = units.precision + spike @ model.modulation().T
    of_slabs = slab**2 / 2 - units.slab_mean * slab * spike + units.slab_mean**2 * spike / 2
    hidden = of_slabs - visible @ model.weight * slab * spike - units.spike_bias * spike
    return (precision * visible**2).sum(-1) / 2 + hidden.sum(-1)


def all_spikes(n_hidden):
    """Row ``k`` holds the binary digits of ``k``, the lowest first."""
    return (torch.arange(2**n_hidden)[:, None] >> torch.arange(n_hidden) & 1).double()


def free_energy_by_quadrature(visible, model):
    """Sum `energy` over the spikes and a grid of the slabs, for one row and a few hidden units."""
    model, n_hidden, gap = model.double(), model.weight.shape[1], 0.5
    # On a normal curve of variance 1, the trapezoid rule errs by exp(-2π²/gap²).
    line = torch.arange(-14, 14, gap, dtype=torch.float64)
    slabs = torch.cartesian_prod(*[line] * n_hidden).view(-1, n_hidden)
    log_mass = -energy(visible.double(), all_spikes(n_hidden)[:, None], slabs, model)
    return -log_mass.logsumexp((0, 1)) - n_hidden * math.log(gap)


def spike_logits(visible, model, beta=1.0):
    """``beta`` broadcasts against ``(..., 1)``."""
    field, damping = beta * (visible @ model.weight), beta * (visible**2 @ model.modulation())
    return field**2 / 2 + field * model.units.slab_mean - damping / 2 + model.units.spike_bias


def free_energy(visible, model, beta=1.0):
    """The closed form, in the dtype of the arguments."""
    hidden = torch.nn.functional.softplus(spike_logits(visible, model, beta), threshold=40)
    return (model.units.precision * visible**2).sum(-1) / 2 - (hidden + LOG_2PI / 2).sum(-1)


class Enumeration:
    """A tiny model as a mixture of normal laws of its free visibles, one for each row of spikes.

    ``held`` and ``values`` are one row each. ``log_z`` integrates over the free visibles only.
    """

    def __init__(self, model, held=None, values=None):
        self.model = model = model.double()
        weight, units = model
        self.free = free = torch.ones(len(weight), dtype=torch.bool) if held is None else ~held
        self.values = weight.new_zeros(len(weight)) if held is None else values.double() * held
        self.spikes = spikes = all_spikes(weight.shape[1])
        diagonals = (units.precision + spikes @ model.modulation().T).diag_embed()
        curvature = diagonals - (weight * spikes[:, None]) @ weight.T
        pull, of_held = (units.slab_mean * spikes) @ weight.T, curvature @ self.values
        log_mass = spikes @ units.spike_bias + (pull - of_held / 2) @ self.values
        pull, curvature = (pull - of_held)[:, free], curvature[:, free][:, :, free]
        # This raises for a model that has no distribution.
        self.factors = torch.linalg.cholesky(curvature)
        self.means = torch.linalg.solve(curvature, pull)
        log_mass = log_mass + ((pull * self.means).sum(-1) - curvature.logdet()) / 2
        self.log_z = (
            log_mass.logsumexp(0).item() + (int(free.sum()) + weight.shape[1]) * LOG_2PI / 2
        )
        self.law = log_mass.softmax(0)

    def sample(self, count):
        """Draw float32 visibles."""
        picks = torch.multinomial(self.law, count, replacement=True)
        noise = torch.randn(count, 1, self.means.shape[1], dtype=torch.float64)
        visible = self.values.repeat(count, 1)
        visible[:, self.free] = self.means[picks] + (noise @ self.factors.inverse()[picks])[:, 0]
        return visible.float()

    def p_value(self, visible, spike, slab):
        """Test independent joint samples against p(h), p(v | h) and p(s | v, h)."""
        visible, spike, slab = visible.double(), spike.double(), slab.double()
        picks = (spike @ 2.0 ** torch.arange(spike.shape[1], dtype=torch.float64)).long()
        white = ((visible[:, self.free] - self.means[picks])[:, None] @ self.factors[picks])[:, 0]
        white = torch.cat([white, slab_noise(visible, spike, slab, self.model)], 1)
        p_values = []
        for index, chance in enumerate(self.law.tolist()):
            own = white[picks == index]
            p_values += [_two_sided(stats.binom(len(white), chance), len(own)), normality(own)]
        return min(p_values) * len(p_values)


def slab_noise(visible, spike, slab, model):
    """Return what is standard normal under p(s | v, h)."""
    return slab - (visible @ model.weight + model.units.slab_mean) * spike


def normality(samples):
    """Return a p-value for the means, variances and covariances of standard normal rows."""
    count, columns = len(samples), samples.double().unbind(1)
    if count == 0:
        return 1.0
    pairs = [(x + y) / math.sqrt(2) for x, y in itertools.combinations(columns, 2)]
    normals = torch.stack([*columns, *pairs]).numpy()
    of_means = _two_sided(stats.norm(0, math.sqrt(count)), normals.sum(1))
    of_squares = _two_sided(stats.chi2(count), (normals**2).sum(1))
    return 2 * len(normals) * np.minimum(of_means, of_squares).min()


def _two_sided(law, x):
    at_least = law.sf(x - 1 if isinstance(x, int) else x)
    return 2 * np.minimum(law.cdf(x), at_least)
