"""The samplers keep within budgets a little above what they cost, and the counts are right."""

import json
import sys

import pytest
import sass
from kernel_costs import ROWS
from native_tools import ROOT, require, run

FIGURES = (
    *("registers", "spilled bytes", "shortest loop", "longest loop", "draw"),
    *("L2 at 256 chains", "L2 at 4,096 chains"),
)
# The bytes from L2 are in MB. None stands for a figure that is left out.
BUDGETS = {
    "cuda/gibbs/80": (128, 0, 3.3, 4.4, 27, 40, 640),
    "cuda/gibbs/90": (128, 0, 3.3, 4.4, 30, 0, 580),
    "cuda/gibbs/100": (128, 0, 3.3, 4.4, 30, None, None),
    **{
        f"cuda/{op}/{gpu}": (128, 0, 3.3, 4.4, None, *traffic)
        for op in ("anneal", "tempered_gibbs")
        for gpu, traffic in {80: (40, 640), 90: (0, 580), 100: (None, None)}.items()
    },
    "triton/gibbs/square/80": (255, 96, 2.6, 2.6, 35, 11, 172),
    "triton/gibbs/square/90": (216, 0, 12.6, 12.6, 35, 11, 172),
    "triton/gibbs/square/100": (216, 0, 18, 18, 36, 11, 172),
    "triton/gibbs/narrow/80": (144, 0, 4.2, 4.2, 74, 11, 172),
    "triton/gibbs/narrow/90": (128, 0, 10.4, 10.4, 80, 11, 172),
    "triton/gibbs/narrow/100": (128, 0, 15.8, 15.8, 77, 11, 172),
    "triton/gibbs/paired/90": (255, 0, 11, 11, 33, 5.2, 83),
    "triton/gibbs/paired/100": (255, 64, 28, 28, 34, 5.2, 83),
    "triton/anneal/annealing/80": (255, 96, 2.7, 2.7, None, 11, 172),
    "triton/anneal/annealing/90": (248, 0, 12.6, 12.6, None, 11, 172),
    "triton/anneal/annealing/100": (255, 320, 18.2, 18.2, None, 11, 172),
    "triton/tempered_gibbs/annealing/80": (255, 96, 2.7, 2.7, None, 11, 172),
    "triton/tempered_gibbs/annealing/90": (208, 0, 12.6, 12.6, None, 11, 172),
    "triton/tempered_gibbs/annealing/100": (255, 368, 18, 18, None, 11, 172),
    **{
        f"triton/{op}/narrow/{gpu}": (registers, 0, loop, loop, None, 11, 172)
        for op in ("anneal", "tempered_gibbs")
        for gpu, registers, loop in [(80, 144, 4.2), (90, 128, 10.4), (100, 136, 15.8)]
    },
}
# Each of Triton's rows compiles for some seconds.
IN_CI = (
    *("cuda", "triton/gibbs/square", "triton/gibbs/paired/90"),
    *("triton/anneal/annealing/90", "triton/tempered_gibbs/annealing/90"),
)


def measured(rows):
    require("nvcc", "g++")
    output = run(sys.executable, ROOT / "tools/kernel_costs.py", "--json", *rows, PYTHONPATH=ROOT)
    figures = {}
    for x in map(json.loads, output.stdout.splitlines()):
        counts = x["registers"], x["spilled_bytes"], *x["per_product"], x["per_draw"]
        traffic = [l2_bytes / 1e6 for l2_bytes, _ in x["traffic"]] or [None, None]
        figures[f"{x['kernel']}/{x['capability']}"] = *counts, *traffic
    assert list(figures) == rows
    return figures


def beyond(figures, budgets):
    """Return the figures that are over their budgets, or that lack one, or are missing."""
    return {
        name: (x, most)
        for name, x, most in zip(FIGURES, figures, budgets, strict=True)
        if (x is not most if None in (x, most) else x > most)
    }


def assert_within_budgets(figures):
    assert not {row: over for row, x in figures.items() if (over := beyond(x, BUDGETS[row]))}


def test_each_row_has_a_budget():
    assert sorted(BUDGETS) == sorted(ROWS)


@pytest.mark.slow
def test_the_samplers_keep_within_their_budgets_and_a_costlier_kernel_would_not():
    figures = measured([row for row in ROWS if row.startswith(IN_CI)])
    assert_within_budgets(figures)
    # Between them, these kernels break each budget of CUDA's on an H100.
    costlier = "cuda/gibbs/80", "triton/gibbs/square/80", "triton/gibbs/square/90"
    broken = {x for row in costlier for x in beyond(figures[row], BUDGETS["cuda/gibbs/90"])}
    assert broken == set(FIGURES)
    assert "draw" in beyond(figures["cuda/anneal/90"], BUDGETS["cuda/gibbs/90"])


@pytest.mark.long
def test_the_other_tiles_keep_within_their_budgets():
    assert_within_budgets(measured([row for row in ROWS if not row.startswith(IN_CI)]))


def listing(*code):
    return "\n".join(
        f"/*{16 * i:04x}*/  {x} ;  /* 0x000fe20000000f00 */" for i, x in enumerate(code)
    )


@pytest.mark.parametrize(
    ("product", "work"),
    [("IMMA.16832.S8.S8", 2), ("IGMMA.64x64x32.S8.S8", 16), ("UTCIMMA", None)],
)
def test_only_the_innermost_loop_of_int8_products_counts(product, work):
    code = listing(
        *("HMMA.16816.F32.BF16 R0", "@P0 BRA 0x0"),
        *("NOP", f"{product} R0", "@!P1 BRA 0xa0", f"{product} R4", "BRA.U !UP0, 0x30"),
        *(f"{product} R0", "@P2 BRA 0x20", "EXIT"),
        *("SYNCS.PHASECHK P1", "@!P1 BRA 0xa0", "BRA 0x50"),
    )
    assert sass.product_loops(sass.instructions(code)) == [(4, 2, work)]


def test_a_draw_counts_the_whole_blocks_of_philox_and_of_its_exponential():
    philox = ["IMAD.WIDE.U32 R2, R3, -0x2daee0ad, RZ"] * 6
    code = sass.instructions(
        listing(
            *("NOP", "@P0 BRA 0xb0"),
            *(*philox, "LOP3.LUT R0", "@P1 BRA 0xb0"),
            "FFMA R0",
            *("MUFU.EX2 R0, R0", "MUFU.EX2 R1, R1", "FSETP.GEU.AND P0", "@P2 EXIT"),
            *("STG.E R0", "EXIT"),
        )
    )
    assert sass.per_draw(code, 2) == (8 + 4) / 2
    with pytest.raises(ValueError, match="2 exponentials and 6 products of Philox are not 1 draws"):
        sass.per_draw(code, 1)
    with pytest.raises(ValueError, match="0 products"):
        sass.per_draw([x.replace("-0x2daee0ad", "R9") for x in code], 2)


def test_a_listing_must_be_of_one_kernel():
    for text in ("", listing("EXIT") * 2):
        with pytest.raises(ValueError, match="one whole kernel"):
            sass.instructions(text)
