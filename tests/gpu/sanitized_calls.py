"""Runs the emulated CUDA module that is named, and compares it with the reference."""

import os
import sys
from dataclasses import replace

import emulated_cuda
import torch

from fastrbm._backends import cuda, miniatures, verification
from fastrbm._backends.flows import Autoregression
from fastrbm._backends.problem import Exchange, Problem
from fastrbm._backends.reference import ReferenceBackend
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.categorical import Categorical
from fastrbm.units.drelu import DReLU
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.spin import Spin

module = emulated_cuda.load(sys.argv[1])
cuda._load = lambda: (module, None)
miniatures.ROWS, verification._STRAY_CHAINS = 17, 0

torch.manual_seed(0)
some = torch.ones(1, 1)
bits, reals = Bernoulli(some), Gaussian(some, some, scale=some)
plain = Problem([1], [some, None], [some], [bits, bits], [None, None])
deep = Problem([1], [some] * 3, [some] * 2, [reals, bits, bits], [some, some, None])
annealed = Problem(
    [1], deep.state, deep.weights, deep.layers, deep.clamp, [Gaussian(some, some), bits, bits]
)

laddered, exchange = replace(plain, base=plain.layers), Exchange([], some, some, some)


def compare(kernels, op, problem, *arguments):
    disagreement = verification.disagreement(getattr(kernels, op), op, problem, arguments)
    print(op, disagreement or "agrees", flush=True)


def compare_with_held_ends(kernels, layer, start, units):
    """A miniature's clamp is scattered, and so has next to none."""
    columns = torch.arange(150)
    clamp = [(columns < 70) | (columns > 120), None]
    problem = Problem([3], [start, None], [0.1 * torch.randn(units, 5)], [layer, bits], clamp)
    pairs = zip(*(x.mean_field(problem, 3) for x in (kernels, ReferenceBackend())), strict=True)
    agrees = all(x.allclose(y, atol=1e-5) for x, y in pairs)
    print("held_ends", "agrees" if agrees else "differs", flush=True)


# Two hidden layers, and a last block with one row.
compare(cuda.Kernels(), "made_inverse", Autoregression(some, [some] * 3, [], [], 1))
# A block alone with all its weights on chip, and a team with part of them.
for team, gpu in ((1, "8,108,166912"), (2, "9,132,40000")):
    os.environ["EMULATED_GPU"] = gpu
    kernels = cuda.Kernels(team)
    compare(replace(kernels, groups=2, plain=True), "gibbs", plain)
    compare(kernels, "anneal", annealed)
    compare(kernels, "energy", deep)
    compare(kernels, "free_energy", plain, True)
# A ladder that crosses from one group of a team to the next, and then a launch for each round.
compare(cuda.Kernels(2, groups=2, plain=True), "tempered_gibbs", laddered)
compare(cuda.Kernels(1, whole=False), "tempered_gibbs", annealed)
compare(cuda.Kernels(), "mean_field", deep)
compare_with_held_ends(cuda.Kernels(2), bits, torch.rand(3, 150), 150)
compare(cuda.Kernels(), "replica_exchange", exchange)
sites = Problem(
    [1],
    [some.long(), some, some],
    [torch.ones(3, 1), some],
    [Categorical(torch.ones(1, 3)), Spin(some), reals],
    [some, some, None],
    [Categorical(torch.ones(1, 3)), Spin(some), Gaussian(some, some)],
)
for op in cuda.SWEEPS:
    compare(cuda.SITE_SWEEPS, op, sites)
compare_with_held_ends(
    cuda.SITE_SWEEPS, Categorical(torch.zeros(150, 3)), torch.randint(3, (3, 150)), 450
)
compare(cuda.SITE_ENERGIES, "energy", sites)
# Rectified units have kernels of their own. These layers and their bases fill the room for
# parameters.
base = [DReLU(some, some, some, some)] * 4
layers = [base[0].replace(scale=some), *base[1:]]
rectified = Problem([1], [some] * 4, [some] * 3, layers, [some, some, None, None], base)
shallow = Problem([1], [some, None], [some], [bits, base[0]], [None, None])
compare(cuda.Kernels(2), "anneal", rectified)
compare(cuda.Kernels(), "energy", replace(rectified, base=[]))
compare(cuda.Kernels(2), "gibbs", shallow)
compare(cuda.Kernels(), "mean_field", shallow)
compare(cuda.Kernels(), "free_energy", shallow, True)
compare(cuda.Kernels(), "tempered_gibbs", replace(shallow, base=shallow.layers))
layers = [sites.layers[0], base[0]]
beside_sites = Problem([1], sites.state[:2], sites.weights[:1], layers, [None, some], layers)
compare(cuda.SITE_SWEEPS, "tempered_gibbs", beside_sites)
