"""The tile configurations that ship, and which are worth a trial on a problem."""

from itertools import pairwise
from typing import NamedTuple

from fastrbm._backends.operands import varies_by_row
from fastrbm._backends.problem import Problem


class Tile(NamedTuple):
    """A program computes ``rows`` by ``units`` fields, summing over ``depth`` inputs at a time.

    It then finishes them ``strip`` units at a time. With ``cublas``, torch forms the fields, and
    the program only draws from them.
    """

    rows: int
    units: int
    depth: int
    warps: int
    stages: int
    cublas: bool = False
    strip: int = 16

    @property
    def padding(self) -> int:
        """Layers are padded to a multiple of this, so that no load of a product needs a mask."""
        return max(self.units, self.depth)

    @property
    def constants(self) -> tuple[int, int, int, int]:
        return self.rows, self.units, self.depth, self.strip

    @property
    def shared_bytes(self) -> int:
        """What the pipeline of bfloat16 tiles takes at most."""
        return 2 * self.stages * self.depth * (self.rows + self.units)


# Hopper's wgmma needs 64 rows.
SQUARE = Tile(64, 64, 64, warps=4, stages=4)
# Four times the programs, for a few hundred chains. Each uses one Philox word of four.
NARROW = Tile(64, 16, 64, warps=4, stages=6)
# 128 x 256 spills registers on sm_80, and so does this when held to two blocks a multiprocessor.
LARGE = Tile(128, 128, 64, warps=8, stages=4)
# These two have more to do for each unit, so each thread takes fewer at once.
ANNEALING = SQUARE._replace(strip=8)
BACKWARD = Tile(64, 64, 64, warps=8, stages=4)
CUBLAS = SQUARE._replace(cublas=True)
# Swaps have no product. A program decides this many rows, or copies as many words as its tile has.
STREAMING = Tile(32, 32, 16, warps=4, stages=1)

# Offsets within a tile of 128 rows are 32-bit.
_MOST_UNITS = 2**23

SHIPPED = {
    "gibbs": (SQUARE, NARROW, LARGE, CUBLAS),
    "anneal": (ANNEALING, NARROW),
    "tempered_gibbs": (ANNEALING, NARROW),
    "mean_field": (SQUARE, NARROW),
    "energy": (SQUARE,),
    "free_energy": (SQUARE, LARGE),
    "gradients": (BACKWARD,),
}


def has_registers(tile: Tile, problem: Problem) -> bool:
    """Whether the parameters fit beside this tile's sums."""
    return tile != LARGE or not varies_by_row(problem)


def worth_trying(op: str, problem: Problem, shared_bytes: int) -> list[Tile]:
    """Each tile costs seconds to compile, so offer one only where it could win."""
    sizes = problem.sizes()
    if max(sizes) > _MOST_UNITS:
        return []
    square_programs = problem.rows * min(sizes) / (SQUARE.rows * SQUARE.units)
    multiplications = problem.rows * sum(lower * upper for lower, upper in pairwise(sizes))
    could_win = {
        NARROW: square_programs < 128 and max(sizes) > 256,
        LARGE: square_programs >= 256 and min(sizes) >= 128,
        CUBLAS: multiplications >= 2**33,
    }
    return [
        tile
        for tile in SHIPPED[op]
        if could_win.get(tile, True)
        and has_registers(tile, problem)
        and tile.shared_bytes <= shared_bytes
    ]


def for_interpreter(problem: Problem) -> Tile:
    """The interpreter's time goes with the number of programs, up to its limit on a block."""
    units = 16 if max(problem.sizes()) <= 16 else 64
    rows = min(max(units, 1 << (problem.rows - 1).bit_length()), 2**13)
    return Tile(rows, units, units, warps=4, stages=1, strip=units)
