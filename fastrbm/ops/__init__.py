"""Sampling and energies for any stack of Bernoulli and Gaussian layers, as torch ops.

A state is a tuple of tensors ``x_0 … x_L``, visible first, each ``(..., n_l)``. ``weights[l]`` is
``(n_l, n_{l+1})``. With ``U`` and ``s`` the potential and the scale of a layer,

    E = Σ_l U_l(x_l) - Σ_l ((s_l * x_l) @ weights[l]) · (s_{l+1} * x_{l+1})
"""

from fastrbm.ops._energies import energy, free_energy
from fastrbm.ops._layers import Bernoulli, Gaussian
from fastrbm.ops._sweeps import anneal, gibbs, mean_field
from fastrbm.ops._tempering import TemperedResult, replica_exchange, tempered_gibbs

__all__ = [
    "Bernoulli",
    "Gaussian",
    "TemperedResult",
    "anneal",
    "energy",
    "free_energy",
    "gibbs",
    "mean_field",
    "replica_exchange",
    "tempered_gibbs",
]
