"""Counts of instructions in a kernel's machine code, as `cuobjdump -sass` lists it."""

import re
from itertools import pairwise
from typing import NamedTuple

_BYTES = 16  # of an instruction
_INT8_PRODUCT = re.compile(r"\b(?:IMMA|IGMMA|UTCIMMA)\b\S*")
_JUMP = re.compile(r"\bBRA\b.* 0x([0-9a-f]+)$")
_ENDS_BLOCK = re.compile(r"\b(?:BRA|BRX|CALL|RET|EXIT)\b")
# A product with one of Philox's two multipliers, which are listed with a sign or without.
_PHILOX = re.compile(r"IMAD.*(?:-0x2daee0ad|-0x326172a9|0xd2511f53|0xcd9e8d57)")


class Loop(NamedTuple):
    """``work`` is a warp's share, in units of `mma.m16n8k32`, if the listing gives the shape."""

    instructions: int
    products: int
    work: float | None


def instructions(listing: str) -> list[str]:
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)
    if not found or any(int(at, 16) != _BYTES * i for i, (at, _) in enumerate(found)):
        raise ValueError("The listing is not that of one whole kernel.")
    return [text for _, text in found]


def _jumps(code: list[str]) -> dict[int, int]:
    return {i: int(to[1], 16) // _BYTES for i, x in enumerate(code) if (to := _JUMP.search(x))}


def _work(product: str) -> float | None:
    if product.startswith("IMMA.16832."):
        return 1
    # Four warps share a wgmma.
    shape = re.match(r"IGMMA\.(\d+)x(\d+)x32\.", product)
    return int(shape[1]) * int(shape[2]) / (4 * 16 * 8) if shape else None


def product_loops(code: list[str]) -> list[Loop]:
    """Return the innermost of the loops with int8 products.

    A loop ends in a conditional branch backwards. One without a condition returns from a wait that
    the compiler has moved out of line.
    """
    spans = [
        range(first, last + 1)
        for last, first in _jumps(code).items()
        if first <= last
        and re.search(r"\bU?P\d", code[last])
        and any(map(_INT8_PRODUCT.search, code[first:last]))
    ]
    loops = []
    for span in spans:
        if not any(x != span and x[0] in span and x[-1] in span for x in spans):
            works = [_work(x[0]) for i in span if (x := _INT8_PRODUCT.search(code[i]))]
            work = sum(filter(None, works)) if all(works) else None
            loops.append(Loop(len(span), len(works), work))
    return loops


def per_draw(code: list[str], draws: int) -> float:
    """Count every basic block with a product of Philox or an exponential, for a thread's ``draws``.

    That is sound only if each draw has code of its own, and nothing else takes an exponential.
    """
    ends = (i + 1 for i, x in enumerate(code) if _ENDS_BLOCK.search(x))
    edges = sorted({0, len(code), *ends, *_jumps(code).values()})
    blocks = [code[first:end] for first, end in pairwise(edges)]
    exponentials = sum("MUFU.EX2" in x for x in code)
    # Ten rounds of two products give four words. Neighbours share some of the first rounds.
    products = sum(bool(_PHILOX.search(x)) for x in code)
    if exponentials != draws or products < 3 * draws:
        raise ValueError(
            f"{exponentials} exponentials and {products} products of Philox are not {draws} draws."
        )
    drawing = (x for x in blocks if any("MUFU.EX2" in y or _PHILOX.search(y) for y in x))
    return sum(map(len, drawing)) / draws
