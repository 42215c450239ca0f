"""What the grids of shapes share. Plain torch draws in place there, which is its fastest way."""

from fastrbm.benchmark.timing import BASELINE, interleave

# In a call of more multiply-adds than this, further steps only dilute the packing.
LONG_CALL = 2e10

# A ratio below this is a loss beyond noise.
LEAST_RATIO = 0.9


def gibbs(workload):
    return workload.run_fastrbm, workload.run_plain_torch


def ratio(fused, plain, *, long):
    runs = {"fastrbm": fused, BASELINE: plain}
    first = interleave(runs, rounds=3 if long else 5)[0].speedup
    # A close call gets a longer run, whose result stands whichever way it goes.
    if first > (1 if long else 1.15):
        return first
    return interleave(runs, rounds=7 if long else 31)[0].speedup
