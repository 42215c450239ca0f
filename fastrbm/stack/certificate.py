"""Whether a stack's partition function is finite."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fastrbm.stack.sides import Sides
from fastrbm.units.linear import Linear
from fastrbm.units.states import scaled
from fastrbm.units.unit import Unit

# Units whose tails have less than this variance are bounded.
_BOUNDED = 1e-9


def is_plainly_finite(layers: Sequence[Unit]) -> bool:
    """Whether the kinds alone show it: Z is then a finite sum of integrals that all converge."""
    apart = all(isinstance(x, Linear) or isinstance(y, Linear) for x, y in pairwise(layers))
    return apart and all(x.kind is not None for x in layers)


def _widest(sides: Sides, index: int) -> Tensor:
    """Return each unit's standard deviation under extreme inputs, times its scale."""
    layer, zeros = sides.units[index], sides.zeros(index)
    widths = scaled(layer, layer.tail_variance(zeros).sqrt()).abs()
    return widths.reshape(-1, len(zeros)).amax(0)


def unbounded_neighbours(sides: Sides) -> int | None:
    """Return the first of two adjacent layers that are both unbounded."""
    are_free = [(_widest(sides, i).square() > _BOUNDED).any() for i in range(len(sides.units))]
    return next((i for i, pair in enumerate(pairwise(are_free)) if all(pair)), None)


@torch.no_grad()
def certify(sides: Sides) -> None:
    """Raise unless Z is sure to be finite. ``sides`` is in float64.

    Far out, each unit's energy is at least x² / 2σ². So Z is finite if the matrix of the weights
    between the even and the odd layers, each times the σ at both ends, has a norm below 1.
    """
    widths = [_widest(sides, i) for i in range(len(sides.units))]
    for i, width in enumerate(widths):
        if width.isinf().any():
            _check_heavy_tails(sides, i, widths)
    widths = [x.nan_to_num(posinf=0) for x in widths]
    blocks = [[x[:, None] * y * 0 for y in widths[1::2]] for x in widths[::2]]
    for i, weight in enumerate(sides.weights):
        block = widths[i][:, None] * weight * widths[i + 1]
        blocks[(i + 1) // 2][i // 2] = block.T if i % 2 else block
    matrix = torch.cat([torch.cat(row, 1) for row in blocks])
    if matrix.norm() >= 1 and (norm := torch.linalg.matrix_norm(matrix, 2)) >= 1:
        raise ValueError(
            "Z can be infinite, as adjacent layers are both unbounded. Their weights, times each "
            f"unit's largest standard deviation and its scale, have a spectral norm of {norm:.3g}, "
            "and only one below 1 rules that out."
        )


def _check_heavy_tails(sides: Sides, index: int, widths: list[Tensor]) -> None:
    """Tails that are heavier than a Gaussian's need bounded inputs, under which they converge."""
    layer, least, most = sides.units[index], sides.zeros(index), sides.zeros(index)
    problem = f"Z can be infinite, as the {type(layer).__name__} units of layer {index} have"
    for j in {index - 1, index + 1} & {*range(len(widths))}:
        if (widths[j].square() > _BOUNDED).any():
            raise ValueError(
                f"{problem} heavier tails than a Gaussian, and layer {j} is unbounded too."
            )
        weight, other = sides.weights[j] if j < index else sides.weights[index].T, sides.units[j]
        low, high = (scaled(other, x)[..., None] * weight for x in other.extremes(sides.zeros(j)))
        least, most = least + low.minimum(high).sum(-2), most + low.maximum(high).sum(-2)
    if not all(layer.log_partition(scaled(layer, x)).isfinite().all() for x in (least, most)):
        raise ValueError(f"{problem} no finite log_partition at the extremes of their input.")
