"""What the grids of shapes share. Plain torch draws in place there, which is its fastest way."""

import statistics
import time

from fastrbm.benchmark.timing import BASELINE, interleave

# A ratio below this is a loss beyond noise, and one below the next is a close call.
LEAST_RATIO, CLOSE_RATIO = 0.9, 1.15

# A pair of calls that takes more seconds than these gets few rounds, or a single one.
_LONG, _VERY_LONG = 0.05, 1.5


def gibbs(workload):
    return workload.run_fastrbm, workload.run_plain_torch


def _seconds(call):
    began = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - began
    assert result.isfinite().all()
    return seconds


def rough_ratio(fused, plain):
    """Time one call of each, which will do only for long calls."""
    return _seconds(plain) / _seconds(fused)


def ratio(fused, plain):
    """A close call gets a longer run, whose result stands whichever way it goes."""
    own, other = _seconds(fused), _seconds(plain)
    runs, pair = {"fastrbm": fused, BASELINE: plain}, own + other

    def of_rounds(rounds):
        if pair < _LONG:
            return interleave(runs, rounds)[0].speedup
        return statistics.median(rough_ratio(fused, plain) for _ in range(rounds))

    rounds = (5, 31) if pair < _LONG else (3, 11) if pair < _VERY_LONG else (1, 3)
    first = of_rounds(rounds[0])
    return first if first > CLOSE_RATIO else of_rounds(rounds[1])
