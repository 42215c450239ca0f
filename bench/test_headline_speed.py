"""Each headline job beside its rivals, its bare products and its floor."""

import math
from dataclasses import asdict

import floors
import jobs
import page
import pytest
import torch

from fastrbm.benchmark.timing import BASELINE, summarise, take_turns

IN_README = "trained", "large", "200-sites", "ais", "tempering", "pcd-10", "pcd-1", "gdbm", "masked"


def on_one_thread(run):
    def alone():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return run()
        finally:
            torch.set_num_threads(threads)

    return alone


@pytest.mark.parametrize("name", jobs.ROWS)
def test_job(name, make_job, tables, benchmark):
    row = jobs.ROWS[name]
    job = make_job(row)
    others = {rival: run for rival, make in job.others.items() if (run := make())}
    peaks = floors.peaks()
    runs = {
        # After the pause, the first turn finds the cores asleep, so it counts for nothing.
        "waking": peaks["BLAS"],
        "fastrbm": job.fused,
        BASELINE: job.plain,
        "one thread": on_one_thread(job.fused),
        "bare": floors.bare(job.products),
        **peaks,
        **others,
    }
    assert benchmark.pedantic(job.fused, rounds=3, warmup_rounds=1).isfinite().all()
    turns = take_turns(
        runs, 5 if job.operations > 1e10 else 21, pause=0.25 if "scikit-learn" in others else 0
    )
    timings = {timing.name: timing for timing in summarise(turns)}
    benchmark.extra_info.update({rival: asdict(timing) for rival, timing in timings.items()})

    def against(rival):
        return next(x.speedup for x in summarise(turns, rival) if x.name == "fastrbm")

    own, bare = timings["fastrbm"], timings["bare"].speedup
    floor = max(timings[x].speedup for x in peaks) * floors.PEAK_SIZE**3 / job.operations
    threads = against("one thread")
    rivals = sorted((timings[rival] for rival in others), key=lambda x: -x.speedup)
    speed, aim = page.speed(own), f"{row.target:g}"
    if row.against:
        rival, target = row.against
        speed += f"; {page.number(against(rival))} against {rival}"
        aim += f"; {target:g}"
    tables["headline"].append(
        {
            "Work": row.title,
            "ms": page.number(1e3 * own.seconds),
            "Speed": speed,
            "Aim": aim,
            "Others": ", ".join(f"{x.name} {page.number(x.speedup)}" for x in rivals),
            "Bare matmuls": page.number(bare),
            "Floor": page.number(floor),
            "Against one thread": page.number(threads),
            "_own": own,
            "_other": next((x.speedup for x in rivals if x.name != jobs.OWN_LOOP), math.nan),
            "_bare": bare,
            "_floor": floor,
        }
    )
    if name in IN_README:
        tables["summary"].append({"Work": row.title, "Against plain torch": f"{own.speedup:.1f}×"})
    if row.function is jobs.gibbs and len(result := job.plain()) > 1:
        # All are timed on the same job: their samples have the same density of units that are on.
        for run in (job.fused, *others.values()):
            assert abs(run().mean() - result.mean()) < 0.04
