"""Parallel tempering against the same algorithm in plain torch, and against plain sweeps."""

from dataclasses import replace

import page
import pytest

from fastrbm.benchmark.timing import BASELINE, summarise, take_turns
from fastrbm.benchmark.workloads import Stack, TemperingWorkload

FACES = 4096, 500, 500, 500

# sizes, Gaussian visibles, rungs, chains, rounds a call
WORKLOADS = [
    ((784, 500), False, 16, 32, 20),
    ((64, 32), False, 8, 8, 100),
    (FACES, True, 8, 4, 1),
    (FACES, True, 20, 64, 1),
]


@pytest.mark.parametrize(("sizes", "gaussian", "rungs", "chains", "steps"), WORKLOADS, ids=str)
def test_tempering(sizes, gaussian, rungs, chains, steps, tables):
    model = Stack.random(sizes, gaussian=gaussian)
    workload = TemperingWorkload(model, model.random_state(rungs, chains), steps)
    workload = replace(workload, start=[workload.run_fastrbm(), *workload.start[1:]])
    runs = {
        "fastrbm": workload.run_fastrbm,
        BASELINE: workload.run_plain_torch,
        "ops.gibbs": workload.run_gibbs,
    }
    turns = take_turns(runs, rounds=15)
    tables["tempering"].append(
        {
            "Model": "deep" if gaussian else f"{sizes[0]} × {sizes[1]}",
            "Rungs × chains": f"{rungs} × {chains}",
            "Rounds": str(steps),
            "Speed": page.speed(summarise(turns)[0]),
            # The speed of gibbs against tempering is what the swaps multiply the cost by.
            "Cost": page.number(summarise(turns, "fastrbm")[2].speedup),
        }
    )
    assert abs(workload.run_fastrbm().mean() - workload.run_plain_torch().mean()) < 0.05
