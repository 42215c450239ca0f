"""The samplers against plain torch over many shapes, to find any where they lose."""

from dataclasses import replace

import annealing
import pytest
from grids import gibbs, ratio

from fastrbm.benchmark.workloads import Stack, TemperingWorkload, Workload, fire

SHAPES = (
    *((16, 16), (100, 37), (1000, 16), (16, 4096), (4096, 16)),
    *((256, 256), (784, 500), (1500, 1001), (4096, 4096)),
)
CHAINS = 1, 3, 17, 64, 255, 1024, 4096

# In a call of more multiply-adds than this, further steps only dilute the packing.
LONG_CALL = 2e10


def tempering(workload):
    stack = Stack([workload.weight], [workload.visible_bias, workload.hidden_bias])
    start = stack.random_state(3, -(-len(workload.start) // 3))
    return gibbs(TemperingWorkload(stack, start, workload.steps))


# the calls, Gaussian visibles, steps
KINDS = {
    "Gibbs, 1 step": (gibbs, False, 1),
    "Gibbs, 10 steps": (gibbs, False, 10),
    "Gaussian Gibbs, 1 step": (gibbs, True, 1),
    "Gaussian Gibbs, 10 steps": (gibbs, True, 10),
    "`anneal`, 1 step": (annealing.bare_steps, False, 1),
    "`anneal`, 10 steps": (annealing.bare_steps, False, 10),
    "`tempered_gibbs`, 1 round": (tempering, False, 1),
    "`tempered_gibbs`, 10 rounds": (tempering, False, 10),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(shape, tables, cell):
    models = {x: Workload.random(*shape, max(CHAINS), 1, gaussian=x) for x in (False, True)}
    row, worst = {"Units": f"{shape[0]} × {shape[1]}"}, {}
    for chains in CHAINS:
        ratios, work = {}, 2 * chains * shape[0] * shape[1]
        for kind, (calls, gaussian, steps) in KINDS.items():
            if steps == 1 or steps * work < LONG_CALL:
                model = models[gaussian]
                workload = replace(model, start=model.start[:chains], steps=steps, draw=fire)
                ratios[kind] = ratio(*calls(workload))
        least = min(ratios, key=ratios.get)
        row[f"{chains:,}"], worst[least, chains] = (
            cell(ratios[least], least, shape, chains),
            ratios[least],
        )
    kind, _ = min(worst, key=worst.get)
    tables["grid"].append(row | {"Least in the row": kind})
    # With half their units on, the models give the kernels no sparsity to gain by.
    assert (
        abs(replace(models[False], start=models[False].start[:255]).run_fastrbm().mean() - 0.5)
        < 0.1
    )
