"""What differs between a layer of sites, whose state is indices, and any other."""

from torch import Tensor

from fastrbm.units.categorical import Categorical
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.unit import Tilted, Unit


def categories_of(layer: Unit) -> int:
    """Return the units to a column of the layer's samples."""
    return layer.categories if isinstance(layer, Categorical) else 1


def times(layer: Unit, input: Tensor, x: Tensor) -> Tensor:
    """Return the product of an input with the layer's state, in the shape of its energy."""
    return layer.picked(input, x) if isinstance(layer, Categorical) else input * x


def as_means(layer: Unit, x: Tensor) -> Tensor:
    """Return a state with a value for each unit."""
    return layer.probabilities(x) if isinstance(layer, Categorical) else x


def by_site(layer: Unit, x: Tensor) -> Tensor:
    """Return flat means, or samples, as the ops take them."""
    return layer.by_site(x) if isinstance(layer, Categorical) and x.is_floating_point() else x


def unit_mask(layer: Unit, held: Tensor | None) -> Tensor | None:
    """Return a clamp that broadcasts over the layer's units."""
    if held is None or not isinstance(layer, Categorical) or held.shape[-1:] in ((), (1,)):
        return held
    return held.repeat_interleave(layer.categories, -1)


def scaled(layer: Unit, x: Tensor) -> Tensor:
    return x if layer.scale is None else layer.scale * x


def further(layer: Unit, field: Tensor) -> Unit:
    """Return the layer whose energy takes in this weighted sum, as if from one more neighbour."""
    input = scaled(layer, field)
    if isinstance(layer, Gaussian):  # With another mean, its energy would differ by a constant.
        return Tilted(layer, input)
    return (
        layer.tilted(input)
        if layer.scale is None
        else layer.tilted(input).replace(scale=layer.scale)
    )
