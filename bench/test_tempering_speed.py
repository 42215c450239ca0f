"""Parallel tempering against the same algorithm in plain torch, and against plain sweeps."""

from dataclasses import replace

import pytest
import torch

from fastrbm.benchmark.timing import BASELINE, summarise, take_turns
from fastrbm.benchmark.workloads import Stack, TemperingWorkload

FACES = 4096, 500, 500, 500

# sizes (None for the trained model), Gaussian visibles, rungs, chains, rounds a call
WORKLOADS = {
    "trained": (None, False, 16, 32, 20),
    "784x500": ((784, 500), False, 16, 32, 20),
    "64x32": ((64, 32), False, 8, 8, 100),
    "faces-few-chains": (FACES, True, 8, 4, 1),
    "faces": (FACES, True, 10, 16, 1),
    "faces-many-chains": (FACES, True, 20, 64, 1),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_tempering(name, request, record_property):
    sizes, gaussian, rungs, chains, steps = WORKLOADS[name]
    if sizes is None:
        model = request.getfixturevalue("trained_stack")
    else:
        model = Stack.random(sizes, gaussian=gaussian)
    workload = TemperingWorkload(model, model.random_state(rungs, chains), steps)
    # Chains that have settled flip fewer units than those that start from coins.
    settled = replace(workload, steps=100 if sizes is None else 1).run_fastrbm()
    workload = replace(workload, start=[settled, *workload.start[1:]])
    runs = {
        "fastrbm": workload.run_fastrbm,
        BASELINE: workload.run_plain_torch,
        "ops.gibbs": workload.run_gibbs,
    }
    turns = take_turns(runs, rounds=15)
    title = f"tempering {name}: {rungs} rungs, {chains} chains, {steps} rounds a call"
    record_property("ratios", (title, summarise(turns)))
    # The speed of gibbs against tempering is what the swaps multiply the cost by.
    record_property("ratios", ("  the cost of swaps", summarise(turns, "fastrbm")[::2]))


@pytest.mark.parametrize("gaussian", [False, True])
def test_the_rivals_do_the_same_job(gaussian):
    torch.manual_seed(0)
    model, chains = Stack.random((4, 3, 3, 2), gaussian=gaussian), 20_000
    # Each rung starts apart from its neighbours, so that the first swaps show in the means.
    start = model.random_state(4, chains)
    start[0][::2], start[0][1::2] = 0, 1
    early, late = (TemperingWorkload(model, start, steps) for steps in (1, 30))

    def largest_z(one, other):
        error = ((one.var(1) + other.var(1)) / chains).sqrt()
        return ((one.mean(1) - other.mean(1)).abs() / error).max()

    # Each of the 48 means would fail by chance twice in a billion seeds.
    assert largest_z(early.run_fastrbm(), early.run_plain_torch()) < 6
    assert largest_z(late.run_fastrbm(), late.run_plain_torch()) < 6
    assert largest_z(late.run_fastrbm(), late.run_gibbs()) < 6
    assert largest_z(early.run_fastrbm(), early.run_gibbs()) > 6
