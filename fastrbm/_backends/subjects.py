"""What a call works on, reduced to the few facts that choosing a kernel needs."""

import math
from collections.abc import Hashable, Sequence
from functools import singledispatch
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm._backends import precision
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.problem import Exchange, Problem
from fastrbm._backends.resampling import Population
from fastrbm._backends.slabs import Slabs
from fastrbm.units.codes import flatten
from fastrbm.units.states import categories_of

# The first argument of each of a backend's methods.
Subject = (
    Problem | Exchange | Uniforms | Coins | Population | Slabs | Masked | Gated | Autoregression
)

# A miniature's layers are ragged, and reach beyond one tile of 64.
_FEWEST_UNITS = 70, 37

# On a GPU, enough to fill a product's pipeline and to overflow the weights' room in shared memory.
_MOST_UNITS = {"cuda": 600, "cpu": 83}

# Those of a categorical layer. Triton draws among 8 categories at a time, and these make three.
_SITES, MOST_CATEGORIES = 19, 17

# An inverse finds its columns one after another, so its miniature has few.
_COLUMNS = {"cuda": 37, "cpu": 5}


class Outline(NamedTuple):
    """A kernel is checked once for each ``form`` and ``small``, and timed for each of the rest."""

    device: torch.device
    dtype: torch.dtype | None  # None if a kernel may take any
    rows: int
    sizes: tuple[int, ...] = ()
    small: tuple[int, ...] = ()  # The sizes of its miniature
    form: Hashable = None  # All else that its miniature depends on
    by_row: bool = False  # Whether a layer's parameters or its clamp differ between rows


def _shrunk(sizes: Sequence[int], device: torch.device) -> tuple[int, ...]:
    most, fewest = _MOST_UNITS[device.type], cycle(_FEWEST_UNITS)
    return tuple(min(max(size, next(fewest)), most) for size in sizes)


def _aligned_alike(sizes: Sequence[int], device: torch.device) -> tuple[int, ...]:
    """Shrink sizes but keep multiples of 16 such, as Triton compiles other code for them."""
    pairs = zip(sizes, _shrunk(sizes, device), strict=True)
    return tuple(small + -small % 16 if size % 16 == 0 else small for size, small in pairs)


def _by_row(tensor: Tensor | None) -> bool | None:
    return None if tensor is None else tensor.ndim > 1


def has_sites(subject: Subject) -> bool:
    return isinstance(subject, Problem) and subject.has_sites


def signature(subject: Subject) -> Hashable:
    """Return facts that fix the outline, and are quicker to gather."""
    if not isinstance(subject, Problem):
        return outline(subject)
    facts: list[object] = [subject.device, *subject.batch]
    for x in *subject.weights, *subject.state, *subject.clamp:
        facts.append(x if x is None else (x.shape, x.dtype))
    for layer in *subject.layers, *subject.base:
        facts.append(type(layer))
        for x in vars(layer).values():
            facts.append(x if x is None or type(x) is int else x.shape)
    return tuple(facts)


@singledispatch
def outline(subject: Subject) -> Outline:
    raise TypeError(f"No op works on a {type(subject).__name__}.")


@outline.register
def _of_layers(problem: Problem) -> Outline:
    device, dtype, sizes = problem.device, problem.weights[0].dtype, tuple(problem.sizes())
    held = tuple(x is not None for x in problem.clamp)
    indices = tuple(x is not None and not x.is_floating_point() for x in problem.state)
    form = tuple(flatten(problem.layers)[1]), held, indices, dtype
    small = _shrunk(sizes, device)
    if problem.has_sites:
        counts = (min(categories_of(layer), MOST_CATEGORIES) for layer in problem.layers)
        small = tuple(n if q == 1 else _SITES * q for n, q in zip(small, counts, strict=True))
    tensors = *flatten([*problem.layers, *problem.base])[0], *problem.clamp
    by_row = any(map(_by_row, tensors))
    return Outline(device, dtype, problem.rows, sizes, small, form, by_row)


@outline.register
def _of_exchange(exchange: Exchange) -> Outline:
    pairs, *chains = exchange.log_ratio.shape
    return Outline(exchange.key.device, None, (pairs + 1) * math.prod(chains))


@outline.register
def _of_uniforms(stream: Uniforms) -> Outline:
    return Outline(stream.key.device, None, stream.length)


@outline.register
def _of_coins(coins: Coins) -> Outline:
    chances = coins.probabilities
    return Outline(chances.device, chances.dtype, -(-chances.numel() // 64))


@outline.register
def _of_population(population: Population) -> Outline:
    """Its miniature fills most of the same block."""
    now = population.now
    block = max(1 << (len(now) - 1).bit_length(), 128)
    return Outline(now.device, now.dtype, len(now), small=(block - 7,))


@outline.register
def _of_slabs(model: Slabs) -> Outline:
    device, dtype, sizes = model.weight.device, model.weight.dtype, model.weight.shape
    form = tuple(map(_by_row, (model.spike_bias, model.modulation, model.clamp, model.beta)))
    return Outline(device, dtype, math.prod(model.batch), sizes, _shrunk(sizes, device), form)


@outline.register
def _of_masked(layer: Masked) -> Outline:
    device, dtype, sizes = layer.x.device, layer.x.dtype, layer.weight.shape[::-1]
    form = dtype, precision.terms_for(dtype), layer.bias is None, layer.strict, layer.activation
    return Outline(device, dtype, len(layer.x), sizes, _aligned_alike(sizes, device), form)


@outline.register
def _of_gated(step: Gated) -> Outline:
    device, rows, sizes = step.x.device, len(step.x), step.x.shape[1:]
    return Outline(device, step.x.dtype, rows, sizes, _aligned_alike(sizes, device), step.inverse)


@outline.register
def _of_autoregression(network: Autoregression) -> Outline:
    y, sizes = network.y, tuple(weight.shape[1] for weight in network.weights)
    small = _COLUMNS[y.device.type], *_shrunk(sizes, y.device)[1:]
    form = network.activation, network.held is None
    return Outline(y.device, y.dtype, len(y), sizes, small, form)
