"""What a kind of unit must give, and what follows from that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar, Literal, Self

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

    def __init_subclass__(cls, kind: int | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.kind = kind
        if kind is not None:
            FUSED[kind] = cls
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
        for name, value in (*vars(self).items(), *changes.items()):
            object.__setattr__(other, name, value)
        return other

    # The rest is no public API.

    def tensors(self) -> dict[str, Tensor]:
        """Return the parameters and then any scale, each with a last axis that is the units'."""
        named = vars(self).items()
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
        ends = {k: (getattr(base, k), x) for k, x in vars(self).items() if moves(k, x, base)}
        return self.replace(**{k: x + beta * (y - x) for k, (x, y) in ends.items()})

    def tilted(self, input: Tensor) -> "Unit":
        """Return a layer without a scale, whose distribution is this one's given ``input``."""
        return Tilted(self.replace(scale=None), input)

    def tail_variance(self, like: Tensor) -> Tensor:
        """Return each unit's largest variance under inputs without bound: 0 if it is bounded."""
        far = torch.full_like(like, _FAR, dtype=torch.float64)
        rises = self.mean(2 * far) - self.mean(far), self.mean(-far) - self.mean(-2 * far)
        return (torch.maximum(*rises) / _FAR).nan_to_num(math.inf, math.inf)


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
