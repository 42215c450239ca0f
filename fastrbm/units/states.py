"""What differs between a layer of sites, whose state is indices, and any other."""

from torch import Tensor

from fastrbm.units.categorical import Categorical
from fastrbm.units.unit import Unit


def categories_of(layer: Unit) -> int:
    """Return the units to a column of the layer's samples."""
    return layer.categories if isinstance(layer, Categorical) else 1


def times(layer: Unit, input: Tensor, x: Tensor) -> Tensor:
    """Return the product of an input with the layer's state, in the shape of its energy."""
    return layer.picked(input, x) if isinstance(layer, Categorical) else input * x


def as_means(layer: Unit, x: Tensor) -> Tensor:
    """Return a state with a value for each unit."""
    return layer.probabilities(x) if isinstance(layer, Categorical) else x


def unit_mask(layer: Unit, held: Tensor | None) -> Tensor | None:
    """Return a clamp that broadcasts over the layer's units."""
    if held is None or not isinstance(layer, Categorical) or held.shape[-1:] in ((), (1,)):
        return held
    return held.repeat_interleave(layer.categories, -1)


def scaled(layer: Unit, x: Tensor) -> Tensor:
    return x if layer.scale is None else layer.scale * x
