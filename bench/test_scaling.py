"""Time and peak memory of the headline jobs, with ten times the chains and ten times the steps."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import page
import pytest

from fastrbm.benchmark.timing import summarise, take_turns

SCALES = {"as it is": jobs.Scale(), "10 × chains": jobs.Scale(10), "10 × steps": jobs.Scale(1, 10)}


def mebibytes(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024


def peak_memory(run):
    """Return how far a first call raises the resident set. A new thread has no scratch to reuse."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run).result().isfinite().all()
    return mebibytes("VmHWM") - before


@pytest.mark.parametrize("name", jobs.ROWS)
def test_scaling(name, make_job, tables):
    row = jobs.ROWS[name]
    scales = {title: x for title, x in SCALES.items() if row.has_steps or x.steps == 1}
    made = {title: make_job(row, scale) for title, scale in scales.items()}
    runs = {title: job.fused for title, job in made.items()}
    peaks = {f"MiB, {title}": f"{peak_memory(run):.0f}" for title, run in runs.items()}
    turns = take_turns(runs, 1 if made["as it is"].operations > 1e10 else 5)
    _, *larger = summarise(turns, "as it is")
    times = {f"Time, {timing.name}": page.number(1 / timing.speedup) for timing in larger}
    tables["scaling"].append({"Work": row.title, **times, **peaks})
