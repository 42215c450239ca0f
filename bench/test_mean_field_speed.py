"""Mean field against a loop in plain torch that also sums over the observed units only once."""

import pytest
import torch

from fastrbm.benchmark.timing import BASELINE, interleave
from fastrbm.benchmark.workloads import MeanFieldWorkload, Stack

FACES = 4096, 500, 500, 500
RIGHT_HALF = torch.arange(4096) % 64 >= 32
SCATTERED = torch.rand(64, 4096, generator=torch.Generator().manual_seed(0)) < 0.5

# sizes, Gaussian visibles, rows, sweeps, the observed visibles
WORKLOADS = {
    "deep, all visibles held": (FACES, True, 64, 10, None),
    "deep, half observed": (FACES, True, 64, 10, RIGHT_HALF),
    "deep, a mask for each row": (FACES, True, 64, 10, SCATTERED),
    "500-500-500": ((500, 500, 500), False, 64, 10, None),
    "500-500-500, one row": ((500, 500, 500), False, 1, 10, None),
    "64-32-16": ((64, 32, 16), False, 64, 10, None),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_mean_field(name, report):
    sizes, gaussian, rows, steps, observed = WORKLOADS[name]
    model = Stack.random(sizes, gaussian=gaussian)
    workload = MeanFieldWorkload(model, model.random_state(rows), steps, observed)
    runs = {"fastrbm": workload.run_fastrbm, BASELINE: workload.run_plain_torch}
    report("mean-field", name, interleave(runs, rounds=15))
    torch.testing.assert_close(*(run() for run in runs.values()), rtol=0, atol=1e-4)
