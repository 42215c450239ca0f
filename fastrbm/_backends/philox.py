"""Philox4x32-10 in plain torch, with the counter layout of csrc/common/philox.h."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def encrypt(counter: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """Return the four words of each counter. All are 32-bit values held in int64."""
    c0, c1, c2, c3 = counter
    rounds = torch.arange(10, device=seed.device)
    for key0, key1 in zip(
        seed + rounds * 0x9E3779B9, (seed >> 32) + rounds * 0xBB67AE85, strict=True
    ):
        # The products may wrap, and c1 and c3 keep high bits: only the masked bits matter.
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = (second >> 32 ^ c1 ^ key0) & _LOW, (first >> 32 ^ c3 ^ key1) & _LOW
        c1, c3 = second, first
    return [c0, c1 & _LOW, c2, c3 & _LOW]


def words(key: Tensor, step: int, layer: int, shape: Sequence[int]) -> Tensor:
    """Return a word for each unit of a ``(..., units)`` layer, with units padded to 64."""
    *batch, units = shape
    rows, tiles = math.prod(batch), -(-units // 64)
    group = torch.arange(16 * tiles, device=key.device).view(tiles, 16)
    row = torch.arange(rows, device=key.device).view(rows, 1, 1)
    position = key[1] + (step + (layer << 48))
    four = encrypt([group, row, position & _LOW, position >> 32 & _LOW], key[0])
    return torch.stack(four, dim=2).view(*batch, 64 * tiles)


class Uniforms(NamedTuple):
    """A call for the first ``length`` numbers of a key's stream."""

    key: Tensor
    length: int


def uniforms(stream: Uniforms) -> Tensor:
    """Return float64 values in [0, 1), from the top 31 bits of the words of a single row."""
    drawn = words(stream.key, 0, 0, (stream.length,))[: stream.length]
    return (drawn >> 1).double() * 2.0**-31


class Coins(NamedTuple):
    """A call for a bit with each of these contiguous probabilities."""

    probabilities: Tensor
    key: Tensor


def bernoulli(coins: Coins) -> Tensor:
    """Return zeros and ones, from the top 24 bits of the words of rows of 64."""
    chances, n = coins.probabilities, coins.probabilities.numel()
    drawn = words(coins.key, 0, 0, (-(-n // 64), 64)).flatten()[:n].view(chances.shape)
    return ((drawn >> 8).to(chances) * 2.0**-24 < chances).to(chances)


def noise(kind: str, words: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what a unit draws with: 24 bits, a uniform number from 23, or a standard normal."""
    if kind == "normal":
        return normals(words, dtype)
    return (words >> 8).to(dtype) if kind == "bits" else ((words >> 9).to(dtype) + 0.5) * 2.0**-23


def normals(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn words into standard normals by Box and Muller's transform, pairing units 16 apart."""
    radial, angular = words.unflatten(-1, (words.shape[-1] // 32, 2, 16)).unbind(-2)
    radius = torch.sqrt(-2 * torch.log((radial >> 1 | 1).to(dtype) * 2.0**-31))
    angle = (angular >> 8).to(dtype) * (2 * math.pi / 2**24)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-2).flatten(-3)
