"""Time and peak memory of the headline jobs, with ten times the chains and ten times the steps."""

import jobs
import memory
import page
import pytest

from fastrbm.benchmark.timing import summarise, take_turns


@pytest.mark.parametrize("name", jobs.ROWS)
def test_scaling(name, make_job, tables, request):
    row = jobs.ROWS[name]
    made = {title: make_job(row, scale) for title, scale in row.scales().items()}
    runs = {title: job.fused for title, job in made.items()}
    assert runs["10 × chains"]().isfinite().all()
    _, *larger = summarise(
        take_turns(runs, 1 if made["as it is"].operations > 1e10 else 5), "as it is"
    )
    times = {f"Time, {timing.name}": page.number(1 / timing.speedup) for timing in larger}
    peaks = zip(runs, memory.peaks(name, request.config.getoption("--data")), strict=True)
    tables["scaling"].append({"Work": row.title, **times, **{f"MiB, {k}": x for k, x in peaks}})
