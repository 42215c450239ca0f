"""What a kind of unit must give, and what follows from that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar, Literal, Self, get_origin

import torch
from torch import Tensor

from fastrbm._torch import register_attributes

Parameter = Tensor | float

# The kinds that have kernels, by their numbers in csrc/common/units.h.
FUSED: dict[int, type["Unit"]] = {}

# Inputs from here on show how a unit's tails fall.
_FAR = 1e6


class Unit(ABC):
    """A layer of independent units, each with the distribution ``exp(-energy(x) + input * x)``.

    The input is the layer's ``scale`` times the weighted sum over its neighbours. A subclass gives
    four elementwise methods, and then works in every op and model, on the reference backend. Its
    tensor attributes are its parameters, unless their names begin with an underscore. Each must
    broadcast against ``(..., units)``.
    """

    scale: Parameter | None = None

    # From here to `energy`, nothing is public API.
    kind: ClassVar[int | None] = None
    noise: ClassVar[Literal["uniform", "bits", "normal"]] = "uniform"  # What `draw` takes
    positive: ClassVar[tuple[str, ...]] = ()  # The parameters that must be
    _fields: ClassVar[tuple[str, ...]]  # Of a kind with kernels

    def __init_subclass__(cls, kind: int | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.kind is not None and not Unit.__abstractmethods__.isdisjoint(vars(cls)):
            raise TypeError(
                f"{cls.__name__} changes the distribution of a built-in kind, on which the rest of "
                "that class relies. Derive it from ops.Unit instead."
            )
        cls.kind = kind
        if kind is not None:
            FUSED[kind], named = cls, cls.__annotations__.items()
            cls._fields = tuple(k for k, x in named if k != "_" and get_origin(x) not in [ClassVar])
        register_attributes(cls, f"fastrbm.ops.{cls.__name__}" if kind is not None else None)

    @abstractmethod
    def energy(self, x: Tensor) -> Tensor:
        """Return each unit's own energy at the value ``x``, in nats."""

    @abstractmethod
    def log_partition(self, input: Tensor) -> Tensor:
        """Return the log of the sum or the integral of ``exp(-energy(x) + input * x)``."""

    @abstractmethod
    def mean(self, input: Tensor) -> Tensor:
        """Return each unit's mean, which is the derivative of `log_partition`."""

    @abstractmethod
    def sample(self, input: Tensor, uniform: Tensor) -> Tensor:
        """Return a value for each unit, given a number in (0, 1) for each."""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these attributes changed."""
        other = object.__new__(type(self))
        for name, value in (*self.attributes().items(), *changes.items()):
            object.__setattr__(other, name, value)
        return other

    # The rest is no public API.

    def attributes(self) -> dict[str, Any]:
        # Torch 2.11 cannot trace vars.
        return vars(self) if self.kind is None else {x: getattr(self, x) for x in self._fields}

    def tensors(self) -> dict[str, Tensor]:
        """Return the parameters and then any scale, each with a last axis that is the units'."""
        named = self.attributes().items()
        own = {k: x for k, x in named if isinstance(x, Tensor) and k[0] != "_" and k != "scale"}
        return {**own, "scale": self.scale} if isinstance(self.scale, Tensor) else own

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        """Return the layer with others in place of its `tensors`."""
        return self.replace(**dict(zip(self.tensors(), tensors, strict=True)))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self.with_tensors([function(x) for x in self.tensors().values()])

    def draw(self, input: Tensor, noise: Tensor) -> Tensor:
        """Return a sample from the random numbers of the kernels, or NaN for an input of NaN."""
        return self.sample(input, noise).to(input).where(~input.isnan(), math.nan)

    def tempered(self, base: "Unit", beta: Tensor, odd: bool) -> "Unit":
        """Return the layer on the path that ``ops.anneal`` describes."""
        if isinstance(base, Tilted):
            return Tilted(self.tempered(base.unit, beta, odd), (1 - beta) * base.input)
        ends = {k: (getattr(base, k), x) for k, x in self.attributes().items() if moves(k, x, base)}
        return self.replace(**{k: x + beta * (y - x) for k, (x, y) in ends.items()})

    def tilted(self, input: Tensor) -> "Unit":
        """Return a layer without a scale, whose distribution is this one's given ``input``."""
        return Tilted(self.replace(scale=None), input)

    def unbiased(self) -> "Unit":
        """Return a layer of this kind without a scale, and without any biases that are known."""
        return self.replace(scale=None)

    def range(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return each unit's least and greatest value, or very far ones, for a row of units."""
        far = torch.full_like(like, _FAR)
        return self.mean(-far).nan_to_num(-_FAR), self.mean(far).nan_to_num(_FAR)

    def tail_variance(self, like: Tensor) -> Tensor:
        """Return each unit's variance under extreme inputs: 0 if bounded, and at worst inf."""
        far = torch.full_like(like, _FAR)
        rises = self.mean(2 * far) - self.mean(far), self.mean(-far) - self.mean(-2 * far)
        converges = (self.log_partition(2 * far) + self.log_partition(-2 * far)).isfinite()
        variance = (torch.maximum(*rises).abs() / _FAR).nan_to_num(math.inf, math.inf)
        return variance.where(converges, math.inf)


def moves(name: str, value: Any, base: Unit) -> bool:
    """Whether this attribute of a layer is interpolated from that of its base."""
    start = getattr(base, name, None)
    if name == "scale" or name[0] == "_":
        return False
    if isinstance(value, Tensor) or isinstance(start, Tensor):
        return any(isinstance(x, Tensor) and x.is_floating_point() for x in (value, start))
    return isinstance(value, Real) and value != start


class Tilted(Unit):
    """Any layer with a fixed further input."""

    def __init__(self, unit: Unit, input: Tensor) -> None:
        self.unit, self.input, self.scale = unit.replace(scale=None), input, unit.scale

    def energy(self, x: Tensor) -> Tensor:
        return self.unit.energy(x) - self.input * x

    def log_partition(self, input: Tensor) -> Tensor:
        return self.unit.log_partition(input + self.input)

    def mean(self, input: Tensor) -> Tensor:
        return self.unit.mean(input + self.input)

    def sample(self, input: Tensor, uniform: Tensor) -> Tensor:
        return self.unit.sample(input + self.input, uniform)


class Fused(Unit):
    """A kind with kernels. It gives its derivatives, as autograd does not reach inside an op."""

    def unbiased(self) -> Self:
        layer = self.replace(scale=None)
        named = layer.tensors().items()
        return layer.with_tensors(
            [x if k in self.positive else torch.zeros_like(x) for k, x in named]
        )

    @abstractmethod
    def slope(self, x: Tensor) -> Tensor:
        """Return the derivative of the energy in ``x``."""

    @abstractmethod
    def statistics(self, x: Tensor) -> Sequence[Tensor]:
        """Return the derivative of minus the energy in each parameter."""

    @abstractmethod
    def mean_statistics(self, mean: Tensor, input: Callable[[], Tensor]) -> Sequence[Tensor]:
        """Return the means of the `statistics`. The input costs a product, so it is asked for."""


def as_tensor(value: Parameter, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else like.new_full((), value)
