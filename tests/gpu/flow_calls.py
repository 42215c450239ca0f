"""Each backend method of the flows and slabs, reached through the public ops on made-up values."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
from oracle import key

from fastrbm import ops


@dataclass
class Values:
    """Gives the same values for the same sizes, rounded to ``dtype``, in float64 if ``exact``."""

    rows: int = 4
    sizes: tuple = (5, 3)
    dtype: torch.dtype = torch.float32
    exact: bool = False
    spoiled: dict = field(default_factory=dict)

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, low=-1.0, high=1.0, name=None):
        x = torch.empty(shape).uniform_(low, high, generator=self.generator).to(self.dtype)
        if name in self.spoiled:
            x.view(-1)[-1] = self.spoiled[name]
        return x.double() if self.exact else x

    def weight(self, above, below):
        return self(above, below, low=-(below**-0.5), high=below**-0.5)


def _differentiated(function, tensors, values, gradients):
    results = function(*(x.requires_grad_(gradients) for x in tensors))
    if not gradients:
        return list(results)
    return list(torch.autograd.grad(results, tensors, [values(*y.shape) / 4 for y in results]))


def masked_linear(values, gradients=False, activation="tanh"):
    n_in, n_out = values.sizes
    degrees = {"in_degrees": torch.arange(n_in), "out_degrees": torch.arange(n_out) * n_in // n_out}

    def layer(*tensors):
        return [ops.masked_linear(*tensors, **degrees, activation=activation)]

    tensors = values(values.rows, n_in), values.weight(n_out, n_in), values(n_out)
    return _differentiated(layer, tensors, values, gradients)


def masked_linear_gradients(values, **options):
    return masked_linear(values, True, **options)


def gated_affine(values, gradients=False):
    def step(x, pairs):
        return ops.gated_affine(x, *pairs.unbind(-1), inverse=True)

    shape = values.rows, values.sizes[0]
    return _differentiated(step, (values(*shape), values(*shape, 2)), values, gradients)


def gated_affine_gradients(values):
    return gated_affine(values, True)


def made(values):
    """Return the weights, the biases and the degrees, which are in no order, of a MADE."""
    n, *hidden = values.sizes
    weights = [2 * values.weight(above, below) for below, above in pairwise([n, *hidden, 2 * n])]
    degrees = [torch.randint(n, (size,), generator=values.generator) for size in hidden]
    return weights, [values(len(x)) for x in weights], degrees


def made_inverse(values, holds=False):
    weights, biases, degrees = made(values)
    y = values(values.rows, values.sizes[0])
    return [ops.made_inverse(y, weights, biases, degrees=degrees, held=y > 0.5 if holds else None)]


def _slabs(values):
    (n_visible, n_hidden), rows = values.sizes, values.rows
    units = ops.SpikeSlab(
        values(n_visible, low=1, high=2, name="precision"),
        values(rows, n_hidden, name="spike_bias"),
        slab_mean=values(n_hidden),
        modulation=values(n_visible, n_hidden, low=0, high=1 / n_visible, name="modulation"),
    )
    return values(rows, n_visible, name="visible"), values.weight(n_visible, n_hidden) / 2, units


def spike_slab_gibbs(values, steps=2):
    options = {"beta": values(values.rows, low=0, name="beta"), "steps": steps, "key": key()}
    held = values(values.rows, values.sizes[0]) > 0.5
    return list(ops.spike_slab_gibbs(*_slabs(values), clamp=held, **options))


def spike_slab_anneal(values, steps=2):
    betas = values(steps + 1, low=0, name="betas")
    state, log_weights = ops.spike_slab_anneal(*_slabs(values), betas=betas, key=key())
    return [*state, log_weights]


ALL = [
    *(masked_linear, masked_linear_gradients, gated_affine, gated_affine_gradients),
    *(made_inverse, spike_slab_gibbs, spike_slab_anneal),
]
