"""What a kind of unit must give, and what follows from that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from numbers import Real
from types import FunctionType
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from fastrbm._torch import register_attributes, tree_flatten, tree_map_only

Parameter = Tensor | float

# The kinds that have kernels, by their numbers in csrc/common/units.h.
FUSED: dict[int, type["Unit"]] = {}

# Inputs from here on show how a unit's tails fall. It is bounded if its mean then rises by less
# than this.
_FAR, _SETTLED = 1e6, 1e-3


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
        if not cls.__module__.startswith("fastrbm."):
            _vet(cls)
        cls.kind = kind
        if kind is not None:
            FUSED[kind], named = cls, cls.__annotations__.items()
            cls._fields = tuple(k for k, x in named if k != "_" and "ClassVar" not in str(x))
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

    def in_dtype(self, dtype: torch.dtype) -> Self:
        """Return the layer with all its floating-point tensors in that dtype."""

        def cast(x: Tensor) -> Tensor:
            return x.to(dtype) if x.dtype != dtype and x.is_floating_point() else x

        return self.map(cast) if self.kind is not None else tree_map_only(Tensor, cast, self)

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
        return Tilted(self, input).replace(scale=None)

    def unbiased(self) -> "Unit":
        """Return a layer of this kind without a scale, and without any biases that are known."""
        return self if self.scale is None else Tilted(self, 0.0).replace(scale=None)

    def extremes(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return each unit's least and greatest value, or infinities, for a row of units."""

        def limit(input: Tensor) -> Tensor:
            mean = self.mean(2 * input)
            has_settled = (mean - self.mean(input)).abs() < _SETTLED
            return mean.where(has_settled & self.log_partition(input).isfinite(), input * math.inf)

        return limit(torch.full_like(like, -_FAR)), limit(torch.full_like(like, _FAR))

    def admits(self, x: Tensor) -> Tensor:
        """Return whether each value is one that the unit can take, as far as that can be told."""
        low, high = self.extremes(x.new_zeros(x.shape[-1]))
        return (x >= low - _SETTLED) & (x <= high + _SETTLED) & self.energy(x).isfinite()

    def tail_variance(self, like: Tensor) -> Tensor:
        """Return each unit's variance under extreme inputs: 0 if bounded, and at worst inf."""
        far = torch.full_like(like, _FAR)
        rises = self.mean(2 * far) - self.mean(far), self.mean(-far) - self.mean(-2 * far)
        converges = (self.log_partition(2 * far) + self.log_partition(-2 * far)).isfinite()
        variance = (torch.maximum(*rises).abs() / _FAR).nan_to_num(math.inf, math.inf)
        return variance.where(converges, math.inf)


RESERVED = {x for x in vars(Unit) if x[0] != "_"} - {"scale", *Unit.__abstractmethods__}


def refuse_reserved(kind: type, names: Iterable[str]) -> None:
    if taken := RESERVED.intersection(names):
        raise TypeError(f"ops.Unit uses the name {min(taken)}. Choose another in {kind.__name__}.")


def _vet(cls: type[Unit]) -> None:
    """Refuse a user's class that cannot work, and have its methods' results checked."""
    own = Unit.__abstractmethods__ & vars(cls).keys()
    if own and cls.kind is not None:
        raise TypeError(
            f"{cls.__name__} changes the distribution of a built-in kind, on which the rest of "
            "that class relies. Derive it from ops.Unit instead."
        )
    if vars(cls).get("__slots__"):
        raise TypeError(f"{cls.__name__} cannot have slots, as its parameters are found by vars.")
    refuse_reserved(cls, vars(cls))
    for name in own:
        if isinstance(method := vars(cls)[name], FunctionType):
            setattr(cls, name, _elementwise(method))


def _elementwise(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(method)
    def checked(self: Unit, *arguments: Any, **named: Any) -> Tensor:
        result, given = method(self, *arguments, **named), (*arguments, *named.values())[0]
        shape, wanted = tuple(getattr(result, "shape", ())), tuple(getattr(given, "shape", ()))
        sizes = zip(shape[::-1], wanted[::-1], strict=False)
        if len(shape) < len(wanted) or any(n not in (1, m) for m, n in sizes):
            raise ValueError(
                f"{method.__qualname__} must return a value for each unit, in the shape {wanted} "
                f"of its argument, not {shape}."
            )
        return result

    return checked


def unreachable(layer: Unit, base: Unit) -> str | None:
    """Return an attribute that differs in a layer's base, and that no path can interpolate."""
    for name, value in layer.attributes().items():
        if name != "scale" and not moves(name, value, base):
            (own, form), (other, its) = map(tree_flatten, (value, getattr(base, name, None)))
            if form != its or not all(map(_are_equal, own, other)):
                return name
    return None


def _are_equal(x: Any, y: Any) -> bool:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return x is y or x.equal(y)
    return x is y or (x == y) is True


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

    def __init__(self, unit: Unit, input: Parameter) -> None:
        self.unit, self.input, self.scale = unit, input, unit.scale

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
