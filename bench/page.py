"""Writing a run's figures between the markers of the docs, and drawing its plot."""

import re

import floors
import torch

from fastrbm._backends import cpu
from fastrbm.benchmark import machine

PAGES = "README.md", "docs/benchmarks.md"
PLOT = "docs/benchmarks.png"
BLOCK = re.compile(r"(<!-- (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(x):
    return f"{x:,.0f}" if x >= 100 else f"{x:.1f}" if x >= 3 else f"{x:.2f}"


def speed(timing):
    low, high = timing.speedup_quartiles
    return f"**{number(timing.speedup)}** ({number(low)} to {number(high)})"


def table(rows):
    """Rows are dicts by column. A key that starts with an underscore is not shown."""
    columns = list(dict.fromkeys(name for row in rows for name in row if name[0] != "_"))
    lines = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    head, *body = ("| " + " | ".join(line) + " |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def hardware():
    return (
        f"Measured on {machine.processor()}, with {torch.get_num_threads()} threads, `{cpu.BEST}`, "
        f"float32 and torch {torch.__version__.partition('+')[0]}.\n"
        f"There a large `torch.mm` runs at {floors.blas_share():.0%} of the rate of torch's "
        "fastest product."
    )


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.3 + 0.32 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    own = [row["_own"] for row in rows]
    medians = [x.speedup for x in own]
    spreads = [[abs(x.speedup_quartiles[side] - x.speedup) for x in own] for side in (0, 1)]
    axes.barh(places, [x - 1 for x in medians], 0.6, left=1, xerr=spreads, label="fastrbm")
    for key, label, marker, colour in (
        ("_other", "fastest other", "o", "tab:orange"),
        ("_bare", "bare matmuls", "D", "tab:green"),
        ("_floor", "estimated floor", "|", "black"),
    ):
        axes.plot([row[key] for row in rows], places, marker, color=colour, label=label)
    titles, ticks = [row["Work"].replace("`", "") for row in rows], [0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", yticks=places, yticklabels=titles, xlabel="Speed against plain torch")
    axes.set_xticks(ticks, [f"{x}×" for x in ticks])
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=100)


def write(root, tables):
    """Rewrite every marked block, or none if one has no figures. Return what was done."""
    blocks = {name: table(rows) for name, rows in tables.items()} | {"hardware": hardware()}
    texts = {name: (root / name).read_text() for name in PAGES}
    wanted = {match[2] for text in texts.values() for match in BLOCK.finditer(text)}
    if missing := wanted - blocks.keys():
        return f"The docs are unchanged, as the run has no {', '.join(sorted(missing))}."
    draw(tables["headline"], root / PLOT)
    for name, text in texts.items():
        (root / name).write_text(BLOCK.sub(lambda x: f"{x[1]}{blocks[x[2]]}\n{x[3]}", text))
    return f"Wrote {', '.join(PAGES)} and {PLOT}."
