"""Small calls of the same form as real ones, on the CPU, for checking a kernel."""

from functools import singledispatch
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastrbm._backends import precision
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.problem import Exchange, Ladder, Problem
from fastrbm._backends.resampling import Population
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.subjects import MOST_CATEGORIES, Subject, outline
from fastrbm.units.codes import built
from fastrbm.units.states import categories_of
from fastrbm.units.unit import Unit

# Ragged, and beyond one tile of 64.
ROWS, _RUNGS = 70, 5

# For each unit of the widest layer, rounding gives errors up to about 1e-7, and a lost second term
# of the weights 1e-5.
_ABSOLUTE_A_UNIT = 3e-6


class Miniature(NamedTuple):
    """A call, the errors that rounding may give it, and the terms that it is made with."""

    call: tuple[Any, ...]
    absolute: float
    relative: float = 1e-5
    batch: list[int] | None = None  # Only for a sampler, whose chains are the last axis of this
    terms: int = 3


class _Random:
    """The same numbers each time, whatever torch's generator, dtype and device are."""

    def __init__(self) -> None:
        self.generator = torch.Generator("cpu").manual_seed(0)

    def __call__(self, low: float, high: float, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(low, high, generator=self.generator)

    def degrees(self, low: int, high: int, size: int) -> Tensor:
        return self(low, high, size).floor().long()


def _key() -> Tensor:
    return torch.tensor([0x0123456789ABCDEF, 2**32 - 1], device="cpu")


def _schedule() -> Tensor:
    return torch.tensor([0.25, 0.75, 0.5], dtype=torch.float32, device="cpu")


def _ladders() -> list[int]:
    return [_RUNGS, -(-ROWS // _RUNGS)]


@singledispatch
def miniature(subject: Subject, op: str, arguments: tuple[Any, ...]) -> Miniature:
    raise TypeError(f"No op works on a {type(subject).__name__}.")


def _small_problem(problem: Problem, batch: list[int]) -> Problem:
    uniform, sizes = _Random(), outline(problem).small

    def like(layer: Unit, size: int) -> Unit:
        scale = None if layer.scale is None else uniform(0.6, 1.2, size)
        names = [name for name in layer.tensors() if name != "scale"]
        own = [uniform(*(0.5, 1.2) if x in layer.positive else (-1, 1), size) for x in names]
        return built(cast(int, layer.kind), own, scale, min(categories_of(layer), MOST_CATEGORIES))

    def start(layer: Unit, x: Tensor | None, size: int) -> Tensor | None:
        if x is None or x.is_floating_point():
            return x if x is None else uniform(0, 1, *batch, size)
        return uniform(0, categories_of(layer), *batch, size // categories_of(layer)).long()

    def held(columns: int) -> Tensor:
        """Mean field sums the held ends of a layer once, where they fill whole tiles."""
        mask = uniform(0, 1, columns) < 0.3
        mask[: 66 if columns > 80 else columns // 8] = mask[columns - columns // 8 :] = True
        return mask

    most = 1.25 / max(sizes) ** 0.5
    layers = list(map(like, problem.layers, sizes))
    return Problem(
        batch,
        list(map(start, layers, problem.state, sizes)),
        [uniform(-most, most, *shape).to(problem.weights[0].dtype) for shape in pairwise(sizes)],
        layers,
        [
            x if x is None else held(n // categories_of(layer))
            for x, n, layer in zip(problem.clamp, sizes, layers, strict=True)
        ],
        list(map(like, problem.base, sizes)),
    )


def _layered_arguments(op: str, small: Problem, real: tuple[Any, ...]) -> tuple[Any, ...]:
    key, ramp = _key(), torch.linspace(-1, 1, ROWS, dtype=torch.float32, device="cpu")
    if op == "gibbs":
        return key, 2
    if op == "mean_field":
        return (2,)
    if op == "tempered_gibbs":
        # Gaps at which some swaps are made and some refused.
        betas = 1 - 2 * ramp.new_tensor(range(_RUNGS)).flip(0) / sum(small.sizes()) ** 0.5
        headings = torch.arange(small.rows, device="cpu").view(small.batch) % 3
        return key, Ladder(betas, key.new_ones(()), headings), 2
    if op == "anneal":
        return key, _schedule()
    if op == "gradients":
        means = None if real[1] is None else ramp.abs().outer(small.weights[0][0].float().cos())
        return ramp, means, real[2]
    return real


@miniature.register
def _of_layers(problem: Problem, op: str, arguments: tuple[Any, ...]) -> Miniature:
    batch = _ladders() if op == "tempered_gibbs" else [ROWS]
    small = _small_problem(problem, batch)
    return Miniature(
        (small, *_layered_arguments(op, small, arguments)),
        _ABSOLUTE_A_UNIT * max(small.sizes()),
        batch=batch if op in ("gibbs", "anneal", "tempered_gibbs") else None,
    )


@miniature.register
def _of_exchange(exchange: Exchange, op: str, arguments: tuple[Any, ...]) -> Miniature:
    generator = _Random().generator
    values = torch.randn(*_ladders(), 37, generator=generator, dtype=torch.float64, device="cpu")
    # Rows of whole words, and of odd bytes.
    state, log_ratio = [values.float(), values > 0], values[1:, :, 0].contiguous() - 1
    return Miniature((Exchange(state, log_ratio, torch.tensor(1, device="cpu"), _key()),), 0.0)


@miniature.register
def _of_uniforms(stream: Uniforms, op: str, arguments: tuple[Any, ...]) -> Miniature:
    return Miniature((Uniforms(_key(), ROWS**2),), 0.0, 0.0)


@miniature.register
def _of_coins(coins: Coins, op: str, arguments: tuple[Any, ...]) -> Miniature:
    return Miniature((Coins(_Random()(-0.1, 1.1, ROWS, ROWS).clamp(0, 1), _key()),), 0.0, 0.0)


@miniature.register
def _of_population(population: Population, op: str, arguments: tuple[Any, ...]) -> Miniature:
    # Weights so uneven that resampling is due.
    log_weights, before, now = _Random()(-4, 4, 3, *outline(population).small)
    return Miniature((Population(log_weights, before, now, ROWS, _key()),), 1e-6, 1e-6)


@miniature.register
def _of_slabs(model: Slabs, op: str, arguments: tuple[Any, ...]) -> Miniature:
    uniform, sizes = _Random(), outline(model).small
    (n_visible, n_hidden), most = sizes, 0.75 / max(sizes) ** 0.5

    def like(tensor: Tensor, low: float, size: int) -> Tensor:
        return uniform(low, 1, *[ROWS][: tensor.ndim > 1], size)

    small = Slabs(
        [ROWS],
        uniform(-2, 2, ROWS, n_visible),
        uniform(-most, most, *sizes),
        uniform(1, 2, n_visible),
        like(model.spike_bias, -1, n_hidden),
        uniform(-1, 1, n_hidden),
        None if model.modulation is None else uniform(0, 4 * most**2, *sizes),
        None if model.clamp is None else like(model.clamp, 0, n_visible) < 0.3,
        None if model.beta is None else like(model.beta, 0.5, 1),
    )
    length = _schedule() if op == "spike_slab_anneal" else 2
    return Miniature((small, _key(), length), _ABSOLUTE_A_UNIT * max(sizes), batch=[ROWS])


@miniature.register
def _of_masked(layer: Masked, op: str, arguments: tuple[Any, ...]) -> Miniature:
    uniform, (n_in, n_out), dtype = _Random(), outline(layer).small, layer.x.dtype
    most = max(n_in, n_out) ** -0.5
    small = Masked(
        uniform(-1, 1, ROWS, n_in).to(dtype),
        uniform(-most, most, n_out, n_in).to(dtype),
        None if layer.bias is None else uniform(-1, 1, n_out).to(dtype),
        # Sorted, so that some tiles are skipped, and with ties, which strictness decides.
        uniform.degrees(0, 20, n_in).sort().values,
        uniform.degrees(0, 20, n_out).sort().values,
        layer.strict,
        layer.activation,
    )
    call: tuple[Any, ...] = (small,)
    if op == "masked_linear_gradients":
        output, grad = (uniform(-most, most, ROWS, n_out).to(dtype) for most in (1, 0.25))
        call = small, output, grad, arguments[-1]
    # Sums are about 1 at most. The terms are compiled into the kernel, so they stay as they are.
    terms = precision.terms_for(dtype)
    bits = 11 if dtype == torch.float16 else 8 * terms
    error = max(2.0 ** (3 - bits), 5e-5)
    return Miniature(call, error, error, terms=terms)


@miniature.register
def _of_gated(step: Gated, op: str, arguments: tuple[Any, ...]) -> Miniature:
    uniform, (n,) = _Random(), outline(step).small
    shift, logit = uniform(-2, 2, ROWS, n, 2).unbind(-1)
    small = Gated(uniform(-2, 2, ROWS, n), shift, logit, step.inverse)
    grads = () if op == "gated_affine" else (uniform(-1, 1, ROWS, n), uniform(-1, 1, ROWS))
    return Miniature((small, *grads), 1e-5)


@miniature.register
def _of_autoregression(network: Autoregression, op: str, arguments: tuple[Any, ...]) -> Miniature:
    uniform, sizes = _Random(), outline(network).small
    n, shapes = sizes[0], list(pairwise([*sizes, 2 * sizes[0]]))
    small = Autoregression(
        uniform(-2, 2, ROWS, n),
        [uniform(-2, 2, above, below) / below**0.5 for below, above in shapes],
        [uniform(-1, 1, above) for _, above in shapes],
        [uniform.degrees(-2, n + 1, size) for size in sizes[1:]],
        network.activation,
        None if network.held is None else uniform(0, 1, ROWS, n).round(),
    )
    return Miniature((small,), 2e-5)
