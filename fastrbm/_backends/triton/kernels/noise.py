"""Each unit's random number, with the counter layout of csrc/common/philox.h."""

import triton
import triton.language as tl

# What a unit draws with, as `philox.noise` has them.
BITS, NORMAL, UNIFORM = map(tl.constexpr, range(3))


@triton.jit
def _sine(quarter_turns: tl.tensor) -> tl.tensor:
    """Return sin(π x / 2) for x in [-1, 1]. The library's sine needs local memory."""
    x = quarter_turns * 1.5707963267948966
    square = x * x
    series = tl.fma(square, -1 / 39916800, 1 / 362880)
    series = tl.fma(series, square, -1 / 5040)
    series = tl.fma(series, square, 1 / 120)
    series = tl.fma(series, square, -1 / 6)
    return tl.fma(series * square, x, x)


@triton.jit
def _box_muller(radial: tl.tensor, angular: tl.tensor) -> tl.tuple:
    radius = tl.sqrt(-2 * tl.log((radial >> 1 | 1).to(tl.float32) * 2.0**-31))
    # The angle less π, in quarter turns: exact, and in [-2, 2).
    angle = (angular >> 8).to(tl.float32) * 2.0**-22 - 2
    cosine = _sine(tl.abs(angle) - 1)
    sine = _sine(tl.where(angle < 0, 1.0, -1.0) * (1 - tl.abs(tl.abs(angle) - 1)))
    return radius * cosine, radius * sine


@triton.jit
def philox(seed: tl.tensor, position: tl.tensor, groups: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Return a counter's four words. `tl.philox` takes two instructions for each product."""
    a, b = tl.broadcast(groups.to(tl.uint32), rows.to(tl.uint32))
    c, d = position.to(tl.uint32), (position >> 32).to(tl.uint32)
    low_key, high_key = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, b = (second >> 32).to(tl.uint32) ^ b ^ low_key, second.to(tl.uint32)
        c, d = (first >> 32).to(tl.uint32) ^ d ^ high_key, first.to(tl.uint32)
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b, c, d


@triton.jit
def noise(
    seed: tl.tensor,
    position: tl.tensor,
    rows: tl.tensor,
    first_unit: tl.tensor,
    width: tl.constexpr,
    form: tl.constexpr,
) -> tl.tensor:
    """Return the random numbers of an aligned strip of 16 or 64 units."""
    tl.static_assert(width == 16 or width == 64)
    a, b, c, d = philox(seed, position, first_unit // 64 * 16 + tl.arange(0, 16)[None, :], rows)
    if width == 16:
        upper, second = (first_unit & 32) != 0, (first_unit & 16) != 0
        a, b = tl.where(upper, c, a), tl.where(upper, d, b)
        if form == NORMAL:
            a, b = _box_muller(a, b)
        values = tl.where(second, b, a)
    else:
        if form == NORMAL:
            a, b = _box_muller(a, b)
            c, d = _box_muller(c, d)
        values = (
            tl.join(tl.join(a, c), tl.join(b, d)).permute(0, 2, 3, 1).reshape(rows.shape[0], 64)
        )
    if form == BITS:
        values = (values >> 8).to(tl.float32)
    elif form == UNIFORM:
        values = ((values >> 9).to(tl.float32) + 0.5) * 2.0**-23
    return values


@triton.jit
def words_at(seed: tl.tensor, position: tl.tensor, rows: tl.tensor, units: tl.tensor) -> tl.tensor:
    """Return the words of any units. Each uses one Philox word of four."""
    a, b, c, d = philox(seed, position, units // 64 * 16 + units % 16, rows)
    upper, second = (units & 32) != 0, (units & 16) != 0
    return tl.where(second, tl.where(upper, d, b), tl.where(upper, c, a))


@triton.jit
def bits_at(seed: tl.tensor, position: tl.tensor, rows: tl.tensor, units: tl.tensor) -> tl.tensor:
    """Return the 24-bit integers of any units."""
    return (words_at(seed, position, rows, units) >> 8).to(tl.float32)
