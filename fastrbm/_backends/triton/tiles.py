"""The tile configurations that ship, and which are worth a trial on a problem."""

from typing import NamedTuple

import torch

from fastrbm._backends.resampling import MOST_IN_A_BLOCK
from fastrbm._backends.subjects import Outline


class Tile(NamedTuple):
    """A program computes ``rows`` by ``units`` fields, summing over ``depth`` inputs at a time.

    It then finishes them ``strip`` units at a time. A value in the pipeline takes ``value_bytes``
    at most. A product of bits has a depth and stages of its own.
    """

    rows: int
    units: int
    depth: int
    warps: int
    stages: int
    strip: int = 16
    value_bytes: int = 2
    bit_depth: int = 64
    bit_stages: int = 0

    @property
    def padding(self) -> int:
        """Layers are padded to a multiple of this, so that no load of a product needs a mask."""
        return max(self.units, self.depth)

    @property
    def constants(self) -> tuple[int, int, int, int]:
        return self.rows, self.units, self.depth, self.strip

    @property
    def shared_bytes(self) -> int:
        """What the pipeline of tiles takes at most, or for `PAIRED` those of both programs."""
        of_terms = self.value_bytes * self.stages * self.depth * (self.rows + self.units)
        of_bits = self.bit_stages * self.bit_depth * (self.rows + 3 * self.units)
        return 2 * TALL.shared_bytes if self == PAIRED else max(of_terms, of_bits)


# Hopper's wgmma needs 64 rows.
SQUARE = Tile(64, 64, 64, warps=4, stages=4, bit_depth=128, bit_stages=3)
# Four times the programs, for a few hundred chains. Each uses one Philox word of four, and loads
# all three terms of its factors at once.
NARROW = Tile(64, 16, 64, warps=4, stages=3, value_bytes=6, bit_depth=128, bit_stages=4)
# These two fill the registers with their sums, of three planes of digits or of one term. A
# multiprocessor holds two programs, so that one multiplies while the other draws.
TALL = Tile(128, 64, 64, warps=4, stages=4, bit_stages=5)
PAIRED = Tile(128, 128, 64, warps=4, stages=3, bit_depth=128)
# Its sums take half as many registers from each thread, which leaves room for an energy's work.
LARGE = Tile(128, 128, 64, warps=8, stages=4)
# These two have more to do for each unit, so each thread takes fewer at once.
ANNEALING = SQUARE._replace(strip=8)
BACKWARD = Tile(64, 64, 64, warps=8, stages=4)
# Swaps have no product. A program decides this many rows, or copies as many words as its tile has.
STREAMING = Tile(32, 32, 16, warps=4, stages=1)
# One program gathers among the float64 weights of all the chains, through shared memory.
POPULATION = Tile(MOST_IN_A_BLOCK, 1, 1, warps=8, stages=1, value_bytes=8)
# These read the caller's tensors. A gradient comes with the layer's result, and the terms of
# float32 factors pass through shared memory too. Those of a deeper tile spill on sm_80.
MASKED = Tile(64, 64, 16, warps=4, stages=5, value_bytes=7)
# A few hundred rows want more programs, and fewer steps in each.
SHORT_MASKED = Tile(16, 64, 64, warps=4, stages=3, value_bytes=7)
HALVES = Tile(64, 64, 32, warps=4, stages=5, value_bytes=4)
# This has no registers for the addresses of values that are read singly.
LARGE_HALVES = Tile(128, 128, 64, warps=8, stages=3, value_bytes=3)
# A program takes all the weights of some units, ``depth`` at a time.
DIGITS = Tile(1, 8, 512, warps=8, stages=1)
# A program takes whole rows, this many units at a time.
LONG_ROWS = Tile(4, 128, 16, warps=4, stages=1)
SHORT_ROWS = Tile(32, 16, 32, warps=4, stages=1)
# A program takes whole rows, and finds this many units at a time without the tensor cores.
INVERSE = Tile(4, 2, 256, warps=4, stages=1)
# A sum of gathered rows has no use for 64 rows, and short tiles give it more programs.
GATHERING = Tile(4, 64, 16, warps=4, stages=1, strip=64)
NARROW_GATHERING = Tile(16, 16, 16, warps=4, stages=1)
# A program updates this many rows of sites, and takes ``depth`` of their categories at a time.
SITES = Tile(4, 16, 8, warps=4, stages=1)

# Offsets within a tile of 128 rows are 32-bit.
_MOST_UNITS = 2**23

SHIPPED = {
    "gibbs": (SQUARE, NARROW, PAIRED),
    "anneal": (ANNEALING, NARROW),
    "tempered_gibbs": (ANNEALING, NARROW),
    "mean_field": (SQUARE, NARROW),
    "energy": (SQUARE, NARROW),
    "free_energy": (SQUARE, NARROW, LARGE),
    "gradients": (BACKWARD, PAIRED),
    "replica_exchange": (STREAMING,),
    "spike_slab_gibbs": (ANNEALING, NARROW),
    "spike_slab_anneal": (ANNEALING, NARROW),
    "masked_linear": (MASKED, SHORT_MASKED, HALVES, LARGE_HALVES),
    "masked_linear_gradients": (MASKED, SHORT_MASKED, HALVES, LARGE_HALVES),
    "gated_affine": (LONG_ROWS, SHORT_ROWS),
    "gated_affine_gradients": (LONG_ROWS, SHORT_ROWS),
    "made_inverse": (INVERSE,),
    "uniforms": (STREAMING,),
    "bernoulli": (STREAMING,),
    "resample": (POPULATION,),
}

# Those for a model with a categorical layer. Its other ops only gather.
WITH_SITES = {
    op: tuple(tile for tile in SHIPPED[op] if tile != PAIRED)
    for op in ("gibbs", "anneal", "tempered_gibbs", "mean_field")
}
_WITHOUT_PRODUCT = {SQUARE: GATHERING, ANNEALING: GATHERING, NARROW: NARROW_GATHERING}


def without_product(tile: Tile) -> Tile:
    """Return the tile, of the same width, for fields that are only gathered or read."""
    return _WITHOUT_PRODUCT.get(tile, tile)


def for_layer(tile: Tile, burden: int, of_bits: list[bool]) -> Tile:
    """Return the tile for a layer's draws, given whether each of its neighbours sends bits.

    ``burden`` counts 1 each for sending real values, annealing, parameters that differ by row and a
    rectified neighbour. It is 3 for means, a clamp or rectified units. The less it is, the wider a
    strip fits the registers.
    """
    if tile == PAIRED and (any(of_bits) or burden != 0):
        tile = TALL if burden == 0 and len(of_bits) == 1 else SQUARE
    strip = {0: 64, 1: 32, 2: 16}.get(burden, 0)
    return tile._replace(strip=min(tile.units, max(tile.strip, strip)))


def for_rectified(tile: Tile, by_row: bool) -> Tile:
    """Their parameters take so many registers, if each row has its own, that a strip is halved."""
    return tile._replace(strip=tile.strip // 2) if by_row else tile


def for_digits(tile: Tile) -> Tile:
    """Return the tile that packs the digits, beside a shipped tile or else the interpreter's."""
    return DIGITS if tile.stages > 1 else DIGITS._replace(units=tile.units)


def for_sites(tile: Tile, sites: int, categories: int) -> Tile:
    """Return the tile for a categorical layer, beside a shipped tile or else the interpreter's."""
    if tile in _WITHOUT_PRODUCT:
        return SITES
    width, depth = (min(1 << (size - 1).bit_length(), 64) for size in (sites, categories))
    return SITES._replace(rows=min(tile.rows, 2**20 // (width * depth)), units=width, depth=depth)


def has_registers(tile: Tile, shape: Outline) -> bool:
    """Whether all else that a program holds fits beside this tile's sums."""
    aligned = all(size % 16 == 0 for size in shape.sizes)
    if tile in (HALVES, LARGE_HALVES):
        return shape.dtype != torch.float32 and (aligned or tile == HALVES)
    if tile == SHORT_MASKED:
        return aligned
    return tile != LARGE or not shape.by_row


def worth_trying(op: str, shape: Outline, shared_bytes: int) -> list[Tile]:
    """Each tile costs seconds to compile, so offer one only where it could win."""
    rows, sizes = shape.rows, shape.sizes or [1]
    if max(sizes) > _MOST_UNITS:
        return []
    square_programs = rows * min(sizes) / (SQUARE.rows * SQUARE.units)
    fills_large_tiles = square_programs >= 256 and min(sizes) >= 128
    could_win = {
        NARROW: square_programs < 128 and max(sizes) > 256,
        LARGE: fills_large_tiles,
        PAIRED: fills_large_tiles,
        MASKED: shape.dtype == torch.float32,
        SHORT_MASKED: shape.dtype == torch.float32 and square_programs < 128 and max(sizes) > 64,
        LARGE_HALVES: fills_large_tiles,
        LONG_ROWS: max(sizes) > 32,
        SHORT_ROWS: max(sizes) <= 32,
    }
    return [
        tile
        for tile in SHIPPED[op]
        if could_win.get(tile, True)
        and has_registers(tile, shape)
        and tile.shared_bytes <= shared_bytes
    ]


def for_interpreter(shape: Outline) -> Tile:
    """The interpreter's time goes with the number of programs, up to its limit on a block."""
    units = 16 if max(shape.sizes) <= 16 else 64
    rows = min(max(units, 1 << (shape.rows - 1).bit_length()), 2**13)
    return Tile(rows, units, units, warps=4, stages=1, strip=units)
