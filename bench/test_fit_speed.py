"""A whole run of `fit` against a loop in plain torch, over many shapes."""

from itertools import product

import pytest
import torch
from fitting import plain_fit
from grids import ratio

import fastrbm
from fastrbm.training import jumps

SHAPES = (16, 16), (100, 37), (4096, 16), (16, 4096), (784, 500), (4096, 4096)
BATCHES = 1, 17, 130, 1024
RATE = 1e-3
OPTIONS = {"its defaults": {}, "plain PCD": {"reweight": False, "jump": False}}


def runs(shape, size, options):
    n_chains = max(size, 128)  # The fewest that `fit` takes by default
    steps = min(max(2**28 // (n_chains * shape[0] * shape[1]), 5), 100)
    data = torch.rand(steps * size, shape[0]).round()
    jump = jumps.are_worthwhile(fastrbm.RBM(*shape).view(), data, tempered=False)
    alike = {"reweight": True, "jump": jump} | options

    def fused():
        model = fastrbm.RBM(*shape)
        given = {"batch_size": size, "n_chains": n_chains, "learning_rate": RATE, **options}
        fastrbm.fit(model, data, epochs=1, progress=False, **given)
        return model.weight

    return fused, lambda: plain_fit(shape, data, size, n_chains, RATE, **alike)[0]


# In the widest model the two sets of options differ in next to none of the work.
@pytest.mark.parametrize(("name", "shape"), [*product(OPTIONS, SHAPES)][:-1], ids=str)
def test_fit(name, shape, tables, cell):
    row = {"`fit` with": name, "Units": f"{shape[0]} × {shape[1]}"}
    for size in BATCHES:
        found = ratio(*runs(shape, size, OPTIONS[name]))
        row[f"{size:,}"] = cell(found, f"`fit` with {name}", shape, size)
    tables["fit"].append(row)
