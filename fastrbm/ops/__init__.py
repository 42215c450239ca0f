"""Samplers, energies and the steps of autoregressive flows, as torch ops.

In a stack of layers, a state is a tuple of tensors ``x_0 … x_L``, visible
first, each ``(..., n_l)``. ``weights[l]`` is ``(n_l, n_{l+1})``. With ``U`` and ``s`` the energy
and the scale of a layer,

    E = Σ_l U_l(x_l) - Σ_l ((s_l * x_l) @ weights[l]) · (s_{l+1} * x_{l+1})

A categorical layer's state is indices, which stand in this for a unit that is on at each site.
"""

from fastrbm.ops._energies import energy, free_energy
from fastrbm.ops._gated import gated_affine
from fastrbm.ops._inverse import made_inverse
from fastrbm.ops._masked import masked_linear
from fastrbm.ops._spike_slab import spike_slab_anneal, spike_slab_free_energy, spike_slab_gibbs
from fastrbm.ops._spike_slab_units import SpikeSlab
from fastrbm.ops._sweeps import anneal, gibbs, mean_field
from fastrbm.ops._tempering import TemperedResult, replica_exchange, tempered_gibbs
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.categorical import Categorical
from fastrbm.units.drelu import DReLU
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.relu import ReLU
from fastrbm.units.spin import Spin
from fastrbm.units.unit import Unit

__all__ = [
    "Bernoulli",
    "Categorical",
    "DReLU",
    "Gaussian",
    "ReLU",
    "SpikeSlab",
    "Spin",
    "TemperedResult",
    "Unit",
    "anneal",
    "energy",
    "free_energy",
    "gated_affine",
    "gibbs",
    "made_inverse",
    "masked_linear",
    "mean_field",
    "replica_exchange",
    "spike_slab_anneal",
    "spike_slab_free_energy",
    "spike_slab_gibbs",
    "tempered_gibbs",
]
