"""Checks of an op's arguments that need no values, so that torch.compile can trace them."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.choice import autocasting
from fastrbm.units.categorical import Categorical
from fastrbm.units.spin import Spin
from fastrbm.units.states import categories_of
from fastrbm.units.unit import Tilted, Unit, refuse_reserved, unreachable

_UP_TO_SINGLE = (torch.float32, torch.bfloat16, torch.float16)
_SEQUENCES = (list, tuple, Sequence, torch.nn.ParameterList)  # The usual ones are found fastest.
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As ``x.to(dtype)``, which is slow beside a small call even where it does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor. Call .to_dense() on a sparse one.")


def require_sequence(name: str, value: Any, length: int | None = None) -> None:
    if not isinstance(value, _SEQUENCES) or isinstance(value, str):
        raise TypeError(f"{name} must be a tuple or a list, not {type(value).__name__}.")
    if length is not None and len(value) != length:
        raise ValueError(
            f"{name} must have {length} entries, one for each layer that the weights join, "
            f"not {len(value)}."
        )


class Placement:
    """Checks that one call's tensors lie on the device of the one that is called ``lead``."""

    def __init__(self, lead: str, tensor: Tensor) -> None:
        require_tensor(lead, tensor)
        self.lead, self.device = lead, tensor.device

    def placed(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Check that this is a dense tensor on that device, and of ``dtype`` if given."""
        require_tensor(name, tensor)
        if tensor.device != self.device:
            raise ValueError(
                f"{name} is on device {tensor.device}, but {self.lead} is on {self.device}."
            )
        if dtype is not None and tensor.dtype != dtype:
            raise TypeError(f"{name} must have dtype {dtype}, not {tensor.dtype}.")
        return tensor


class Arguments(Placement):
    """Checks one call's tensors against its weights, and collects their common batch shape.

    Each method returns its argument in the dtype that the op computes in.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        layers: Sequence[Unit] | None = None,
        *,
        lone_name: str | None = None,
    ) -> None:
        """``layers`` say what each state and clamp must be."""
        require_sequence("weights", weights)
        if len(weights) == 0:
            raise ValueError("weights must hold at least one matrix.")
        super().__init__(lone_name or "weights[0]", weights[0])
        self.dtype = weights[0].dtype
        if self.dtype != torch.float64 and self.dtype not in _UP_TO_SINGLE:
            raise TypeError(f"{self.lead} must have a floating-point dtype, not {self.dtype}.")
        self.compute_dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
        self.batch: list[int] = []
        self.sizes: list[int] = []
        self.weights = [
            self._weight(lone_name or f"weights[{index}]", weight)
            for index, weight in enumerate(weights)
        ]
        self.categories, self.spins = [1] * len(self.sizes), [False] * len(self.sizes)
        if layers is not None:
            require_sequence("layers", layers, len(self.sizes))
            self.spins = [isinstance(layer, Spin) for layer in layers]
            self.categories = [
                self._categories(f"layers[{i}]", x, i) if isinstance(x, Categorical) else 1
                for i, x in enumerate(layers)
            ]

    def _categories(self, name: str, layer: Categorical, index: int) -> int:
        require_tensor(f"{name}.bias", layer.bias)
        shape, units = layer.bias.shape, self.sizes[index]
        if (
            not shape
            or shape[-1] < 2
            or units % shape[-1]
            or (len(shape) > 1 and shape[-2] != 1 and shape[-2] * shape[-1] != units)
        ):
            raise ValueError(
                f"{name}.bias must have shape (..., sites, categories), with at least 2 categories "
                f"and {units} in all to match the weights, but its shape is {tuple(shape)}."
            )
        return shape[-1]

    def _weight(self, name: str, weight: Tensor) -> Tensor:
        # Weights of half precision stay so, as the tensor cores take them as they are.
        if self.placed(name, weight).dtype != self.dtype:
            weight = self.floats(name, weight)
        if weight.ndim != 2 or weight.numel() == 0:
            raise ValueError(
                f"{name} must be a matrix of (lower units, upper units), with at least one of "
                f"each, not of shape {tuple(weight.shape)}."
            )
        if not self.sizes:
            self.sizes.append(weight.shape[0])
        elif weight.shape[0] != self.sizes[-1]:
            raise ValueError(
                f"{name} must have {self.sizes[-1]} rows, as the weights before it have that many "
                f"columns, not {weight.shape[0]}."
            )
        self.sizes.append(weight.shape[1])
        return weight

    def floats(self, name: str, tensor: Tensor) -> Tensor:
        dtype = self.placed(name, tensor).dtype
        if dtype == self.compute_dtype:
            return tensor
        if dtype != self.dtype and not (
            dtype in _UP_TO_SINGLE
            and self.compute_dtype == torch.float32
            and autocasting(self.device)
        ):
            raise TypeError(f"{name} has dtype {dtype}, but {self.lead} has {self.dtype}.")
        return tensor.to(self.compute_dtype)

    def join_batch(self, name: str, leading: Sequence[int]) -> None:
        batch = [1] * (len(leading) - len(self.batch)) + self.batch
        for axis, size in enumerate(leading, len(batch) - len(leading)):
            if batch[axis] == 1:
                batch[axis] = size
            elif size != 1 and size != batch[axis]:
                raise ValueError(
                    f"{name} has batch shape {tuple(leading)}, which does not broadcast with the "
                    f"{tuple(self.batch)} of the arguments before it."
                )
        self.batch = batch

    def _fit(self, name: str, tensor: Tensor, layer: int, *, exactly: bool = False) -> Tensor:
        shape, units = tensor.shape, self.sizes[layer] // self.categories[layer]
        if not (shape[-1] == units if shape else False) and (
            exactly or shape[-1:] not in ((), (1,))
        ):
            raise ValueError(
                f"{name} must {'have' if exactly else 'broadcast to'} shape (..., {units}) to "
                f"match the weights, but its shape is {tuple(shape)}."
            )
        if len(shape) > 1:
            self.join_batch(name, shape[:-1])
        return tensor

    def units(self, name: str, x: Tensor, layer: int, *, means: bool = False) -> Tensor:
        """Check one layer's state. With ``means``, sites may have probabilities."""
        if (categories := self.categories[layer]) == 1:
            if isinstance(x, Tensor) and x.dtype == torch.bool and not self.spins[layer]:
                x = x.to(self.compute_dtype)
            return self._fit(name, self.floats(name, x), layer, exactly=True)
        if self.placed(name, x).dtype in INTEGERS:
            return self._fit(name, x.long(), layer, exactly=True)
        if not (means and x.is_floating_point()):
            raise TypeError(
                f"{name} must hold integer indices, as its layer is categorical, not {x.dtype}."
            )
        if x.shape[-2:] != (shape := (self.sizes[layer] // categories, categories)):
            raise ValueError(
                f"{name} must be integer indices, or else probabilities of shape (..., {shape[0]}, "
                f"{shape[1]}), but it has {x.dtype} and the shape {tuple(x.shape)}."
            )
        self.join_batch(name, x.shape[:-2])
        return self.floats(name, x).flatten(-2)

    def state(self, state: Sequence[Tensor], *, means: bool = False) -> list[Tensor]:
        require_sequence("state", state, len(self.sizes))
        return [self.units(f"state[{i}]", x, i, means=means) for i, x in enumerate(state)]

    def start(
        self,
        state: Sequence[Tensor | None],
        clamp: Sequence[Tensor | None] | None,
        *,
        means: bool = False,
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Check the state that a sweep starts from, and its clamp."""
        require_sequence("state", state, len(self.sizes))
        clamp = [None] * len(self.sizes) if clamp is None else clamp
        require_sequence("clamp", clamp, len(self.sizes))
        for index, x in enumerate(state):
            if x is None and (index % 2 == 0 or clamp[index] is not None):
                raise ValueError(f"state[{index}] is None; only an unclamped odd layer may be.")
        return [
            None if x is None else self.units(f"state[{index}]", x, index, means=means)
            for index, x in enumerate(state)
        ], [
            None if held is None else self.mask(f"clamp[{index}]", held, index)
            for index, held in enumerate(clamp)
        ]

    def betas(self, betas: Tensor | Sequence[float]) -> Tensor:
        if not isinstance(betas, Tensor):
            try:
                betas = torch.tensor(betas, dtype=self.compute_dtype, device=self.device)
            except (TypeError, ValueError) as error:
                raise TypeError("betas must be a tensor or a list of numbers.") from error
        if self.placed("betas", betas).is_complex():
            raise TypeError(f"betas must be real, not {betas.dtype}.")
        if betas.ndim != 1 or betas.shape[0] < 2:
            raise ValueError(
                f"betas must list at least 2 values, not have shape {tuple(betas.shape)}."
            )
        return cast(betas, self.compute_dtype)

    def mask(self, name: str, mask: Tensor, layer: int) -> Tensor:
        return self._fit(name, self.placed(name, mask, torch.bool), layer)

    def parameter(self, name: str, value: Any, layer: int) -> Tensor:
        if not isinstance(value, Tensor) and isinstance(value, Real):
            return torch.full((), float(value), dtype=self.compute_dtype, device=self.device)
        return self._fit(name, self.floats(name, value), layer)

    def _layer(self, name: str, layer: Unit, index: int) -> Unit:
        if not isinstance(layer, Unit):
            raise TypeError(
                f"{name} must be an ops.Unit, such as ops.Bernoulli, not {type(layer).__name__}."
            )
        if type(layer).kind is None:
            refuse_reserved(type(layer), vars(layer))
        if isinstance(layer, Categorical):
            categories = self._categories(name, layer, index)
            bias = self.floats(f"{name}.bias", layer.bias)
            self.join_batch(f"{name}.bias", bias.shape[:-2])
            sites = self.sizes[index] // categories
            return layer.replace(bias=bias.expand(*bias.shape[:-2], sites, categories))
        given = layer.attributes()
        if layer.kind is None:  # Its numbers and its integers stay as they are.
            given = {k: x for k, x in layer.tensors().items() if x.is_floating_point()}
        return layer.replace(
            **{
                k: x if k == "scale" and x is None else self.parameter(f"{name}.{k}", x, index)
                for k, x in {**given, "scale": layer.scale}.items()
            }
        )

    def layers(self, layers: Sequence[Unit], name: str = "layers") -> list[Unit]:
        require_sequence(name, layers, len(self.sizes))
        return [self._layer(f"{name}[{i}]", layer, i) for i, layer in enumerate(layers)]

    def path(self, layers: Sequence[Unit], base: Sequence[Unit]) -> list[Unit]:
        """Check the layers at β = 1 and at β = 0, and return them in that order."""
        target, origin = self.layers(layers), self.layers(base, "base")
        for index, (layer, base_layer) in enumerate(zip(target, origin, strict=True)):
            start = base_layer.unit if isinstance(base_layer, Tilted) else base_layer
            if type(layer) is not type(start) or base_layer.scale is not None:
                raise ValueError(
                    f"base[{index}] must be of the kind of layers[{index}], with no scale."
                )
            if categories_of(layer) != categories_of(base_layer):
                raise ValueError(f"base[{index}] must have as many categories as layers[{index}].")
            if layer.kind is None and (name := unreachable(layer, start)):
                raise ValueError(
                    f"base[{index}].{name} must equal layers[{index}].{name}. Only numbers and "
                    "floating-point tensors that are plain, public attributes are interpolated."
                )
        return target + origin
