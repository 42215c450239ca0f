"""Hidden states that are spread widely, from which chains find modes that the data lacks."""

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm.stack.sides import Sides
from fastrbm.units.states import by_site, categories_of

# A scout follows one hidden unit's weights for up to this many times their length.
_FURTHEST = 30.0


def scattered_bits(
    sizes: list[int], like: Tensor, n: int, generator: torch.Generator | None
) -> Tensor:
    """Return coins of any bias for odd layers of these sizes.

    In every other row, one unit of the first layer is pushed past 0 or 1, which leads to a mode
    that takes many units along that direction.
    """
    draws = uniform((n, sum(sizes) + 3), like.device, generator)
    coins, chance, unit, length = draws.split_with_sizes([sum(sizes), 1, 1, 1], 1)
    odd = (coins < (1.5 * chance - 0.25)).to(like)
    push = (_FURTHEST ** (2 * length - 1).abs() * (length - 0.5).sign()).to(like)
    odd[::2].scatter_add_(1, (unit[::2] * sizes[0]).long(), push[::2])
    # Others have a single unit on, or off: each unit in turn, as far as the chains go.
    singles = odd[1::2][: 2 * sum(sizes)]
    units = uniform((sum(sizes),), like.device, generator).argsort().repeat(2)[: len(singles)]
    singles.zero_().scatter_(1, units[:, None], 1)
    singles[sum(sizes) :] = 1 - singles[sum(sizes) :]
    return odd


def scattered_values(sides: Sides, n: int, generator: torch.Generator | None) -> Tensor:
    """Return such states for layers of any kind, within their ranges. An open end counts as ±1."""
    sizes, parts = [weight.shape[1] for weight in sides.weights[::2]], []
    for i, bits in enumerate(scattered_bits(sizes, sides.weights[0], n, generator).split(sizes, 1)):
        if categories_of(layer := sides.units[2 * i + 1]) > 1:
            parts.append(by_site(layer, bits).argmax(-1).to(bits))
            continue
        ends = [x.to(bits) for x in layer.extremes(sides.zeros(2 * i + 1))]
        low, high = (x.nan_to_num(posinf=1, neginf=-1) for x in ends)
        parts.append(torch.lerp(low, high, bits).clamp(*ends))
    return torch.cat(parts, 1)
