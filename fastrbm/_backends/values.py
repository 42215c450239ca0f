"""What a model needs of its values, and the errors that say so.

The kernels notice bad values in passing, and come here only to name the argument.
"""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from fastrbm._backends import swaps
from fastrbm._backends.problem import Problem
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.categorical import Categorical
from fastrbm.units.linear import Linear
from fastrbm.units.spin import Spin


class Fault(IntEnum):
    """The kinds of bad value. csrc/cuda/problem.h has the same numbers."""

    BETAS = 0
    VARIANCE = 1
    BASE_VARIANCE = 2
    STATE = 3
    RESULT = 4
    LADDER = 5
    LOG_RATIO = 6
    BETA = 7
    PRECISION = 8
    MODULATION = 9
    VISIBLE = 10
    BATCH = 11  # No kernel reports this one.


class Condition(NamedTuple):
    """Every element of ``good`` must be true. It broadcasts over ``tensor``."""

    fault: Fault
    layer: int
    good: Tensor
    tensor: Tensor
    rule: str
    argument: str | None = None  # If it is not that of the fault


ARGUMENTS = {
    Fault.BETAS: "betas",
    Fault.VARIANCE: "layers[{}].variance or precision",
    Fault.BASE_VARIANCE: "base[{}].variance or precision",
    Fault.STATE: "state[{}]",
    Fault.LADDER: "betas",
    Fault.LOG_RATIO: "log_ratio",
    Fault.BETA: "beta",
    Fault.PRECISION: "units.precision",
    Fault.MODULATION: "units.modulation",
    Fault.VISIBLE: "visible",
    Fault.BATCH: "batch",
}


def require(good: Tensor, tensor: Tensor, name: str, rule: str) -> None:
    """Raise a ValueError that quotes the first element of ``tensor`` that is not ``good``."""
    if not good.all():
        index = (~good).nonzero()[0].tolist()
        value = tensor.expand_as(good)[tuple(index)].item()
        place = f" at {index}" if index else ""
        shown = value if isinstance(value, int) else f"{value:.9g}"
        raise ValueError(f"{name} must {rule}, but it has {shown}{place}.")


def check(conditions: Iterable[Condition]) -> None:
    for fault, layer, good, tensor, rule, argument in conditions:
        require(good, tensor, argument or ARGUMENTS[fault].format(layer), rule)


def of_variances(problem: Problem) -> Iterator[Condition]:
    for fault, layers in ((Fault.VARIANCE, problem.layers), (Fault.BASE_VARIANCE, problem.base)):
        for index, layer in enumerate(layers):
            for name in layer.positive:
                # Under torch.func the values lie beneath a wrapper; they are only read here.
                x = torch.func.debug_unwrap(torch.as_tensor(getattr(layer, name))).detach()
                good = (x >= torch.finfo(x.dtype).tiny) & (x < math.inf)
                path = f"{'layers' if fault == Fault.VARIANCE else 'base'}[{index}].{name}"
                yield Condition(fault, index, good, x, "be positive and finite", path)


def of_betas(betas: Tensor) -> Iterator[Condition]:
    yield Condition(Fault.BETAS, 0, (betas >= 0) & (betas <= 1), betas, "lie in [0, 1]")


def of_ladder(betas: Tensor) -> Iterator[Condition]:
    yield from of_betas(betas)
    rises = betas >= torch.cat([betas[:1], betas[:-1]])
    yield Condition(Fault.LADDER, 0, rises, betas, "be sorted in ascending order")
    ends = (betas == 1) | (torch.arange(len(betas), device=betas.device) < len(betas) - 1)
    yield Condition(Fault.LADDER, 0, ends, betas, "end at 1")


def of_tempering(problem: Problem, betas: Tensor) -> Iterator[Condition]:
    yield from of_ladder(betas)
    yield from of_sweep(problem)


def of_log_ratio(log_ratio: Tensor, parity: Tensor) -> Iterator[Condition]:
    good = ~(log_ratio.isnan() & swaps.tried(log_ratio, parity))
    yield Condition(Fault.LOG_RATIO, 0, good, log_ratio, "not hold NaN")


def of_sweep(problem: Problem, betas: Tensor | None = None) -> Iterator[Condition]:
    """Cover the betas, the variances, and the part of the state that a sweep reads."""
    if betas is not None:
        yield from of_betas(betas)
    yield from of_variances(problem)
    for index, (x, held) in enumerate(zip(problem.state, problem.clamp, strict=True)):
        if x is None or (index % 2 and held is None):
            continue
        layer = problem.layers[index]
        if isinstance(layer, Bernoulli):
            good, rule = (x >= 0) & (x <= 1), "lie in [0, 1], as its layer is Bernoulli"
        elif isinstance(layer, Spin):
            good, rule = (x >= -1) & (x <= 1), "lie in [-1, 1], as its layer is of spins"
        elif not isinstance(layer, Categorical):
            good, rule = x.isfinite(), "be finite"
        elif x.is_floating_point():
            x, held = layer.by_site(x), None if held is None else held.unsqueeze(-1)
            good, rule = (x >= 0) & (x <= 1), "hold probabilities"
        else:
            good, rule = layer.is_index(x), _index_rule(layer)
        good = good | ~held if index % 2 and held is not None else good
        yield Condition(Fault.STATE, index, good, x, rule)


def _index_rule(layer: Categorical) -> str:
    return f"hold indices from 0 to {layer.categories - 1}"


def of_energy(problem: Problem) -> Iterator[Condition]:
    """An energy is defined for any values, but not for any index."""
    yield from of_variances(problem)
    for index, (layer, x) in enumerate(zip(problem.layers, problem.state, strict=True)):
        if isinstance(layer, Categorical) and x is not None:
            x = torch.func.debug_unwrap(x)
            yield Condition(Fault.STATE, index, layer.is_index(x), x, _index_rule(layer))


def is_sound(drawn: Tensor) -> Tensor:
    """A site without a distribution gets a negative index."""
    return drawn.isfinite() if drawn.is_floating_point() else drawn >= 0


def explain_failed_draw(problem: Problem) -> NoReturn:
    """Raise the error for a sweep that met NaN or overflowed."""
    named = {f"weights[{index}]": weight for index, weight in enumerate(problem.weights)}
    sites, linear = set(), set()
    for group, layers in (("layers", problem.layers), ("base", problem.base)):
        for index, layer in enumerate(layers):
            named |= {f"{group}[{index}].{name}": x for name, x in layer.tensors().items()}
            if isinstance(layer, Linear):
                linear.add(f"{group}[{index}].bias")
            if isinstance(layer, Categorical):
                sites.add(name := f"{group}[{index}].bias")
                named[name] = layer.bias
    for name, tensor in named.items():
        require(~tensor.isnan(), tensor, name, "not hold NaN")
        # An infinite bias is a unit that never or always fires, but no path leads to one.
        if problem.base or name not in linear:
            require(tensor.isfinite(), tensor, name, "be finite")
        elif name in sites:
            most = tensor.amax(-1)
            require(most.isfinite(), most, name, "have a finite maximum at each site")
    raise ValueError(
        "The chains overflowed to inf or NaN. The weights are too large: unbounded layers that are "
        "coupled too strongly to each other have no distribution."
    )
