"""The flow and spike-and-slab ops as functions of tensors, for tests that treat them alike.

Each entry takes a batch shape and two sizes. It returns a function, the float tensors that it takes
with the rows first, and its other tensors as keyword arguments. The function returns a list.
"""

from typing import NamedTuple

import flow_oracle
import slab_oracle
import torch
from oracle import key

from fastrbm import ops


class Call(NamedTuple):
    function: object
    tensors: list
    options: dict

    def __call__(self, *tensors, **options):
        return self.function(*(tensors or self.tensors), **self.options | options)

    def map(self, function):
        return self._replace(tensors=list(map(function, self.tensors)))

    def to(self, device):
        options = {name: x.to(device) for name, x in self.options.items()}
        return self.map(lambda x: x.to(device))._replace(options=options)


def _masked_linear(*tensors, **degrees):
    return [ops.masked_linear(*tensors, **degrees, activation="tanh")]


def _gated_affine(x, shift, logit):
    return [*ops.gated_affine(x, shift, logit), *ops.gated_affine(x, shift, logit, inverse=True)]


def _made_inverse(y, *parameters, degrees):
    return [ops.made_inverse(y, parameters[:2], parameters[2:], degrees=[degrees])]


def _gibbs(visible, *model, **options):
    return list(ops.spike_slab_gibbs(visible, *slab_oracle.Model.of(*model), **options))


def _anneal(visible, *model, **options):
    model = slab_oracle.Model.of(*model)
    state, log_weights = ops.spike_slab_anneal(visible, *model, betas=[0.25, 1.0], **options)
    return [*state, log_weights]


def _free_energy(visible, *model, **options):
    return [ops.spike_slab_free_energy(visible, *slab_oracle.Model.of(*model), **options)]


def _chains(batch, n, m):
    return [torch.randn(*batch, n), *slab_oracle.random_model(n, m).tensors()]


def masked_linear(batch=(4,), n=5, m=3):
    return Call(_masked_linear, *flow_oracle.random_layer(batch, n, m, "unsorted"))


def gated_affine(batch=(4,), n=5, m=3):
    return Call(_gated_affine, [torch.randn(*batch, n), torch.randn(n), torch.randn(n)], {})


def made_inverse(batch=(4,), n=5, m=3):
    weights, biases, (degrees,), _ = flow_oracle.random_made(n, (m,))
    return Call(_made_inverse, [torch.randn(*batch, n), *weights, *biases], {"degrees": degrees})


def spike_slab_gibbs(batch=(4,), n=5, m=3):
    options = {"key": key(), "beta": torch.tensor(0.75), "clamp": torch.arange(n) < 2}
    return Call(_gibbs, _chains(batch, n, m), options)


def spike_slab_anneal(batch=(4,), n=5, m=3):
    options = {"key": key(), "log_weights": torch.tensor(0.5, dtype=torch.float64)}
    return Call(_anneal, _chains(batch, n, m), options)


def spike_slab_free_energy(batch=(4,), n=5, m=3):
    return Call(_free_energy, _chains(batch, n, m), {"beta": torch.tensor(0.75)})


SAMPLERS = [spike_slab_gibbs, spike_slab_anneal]
CONSTANT = [made_inverse, *SAMPLERS]
DIFFERENTIABLE = [masked_linear, gated_affine, spike_slab_free_energy]
ALL = DIFFERENTIABLE + CONSTANT
