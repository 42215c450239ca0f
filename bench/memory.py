"""Print the MiB by which a job's first call raises the resident set, at each of its scales.

It needs a process of its own, in which the allocator returns whatever is freed.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs


def peaks(name, folder):
    own = {"MALLOC_MMAP_THRESHOLD_": "16384", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, __file__, name, *([folder] if folder else [])
    return subprocess.check_output(command, env=os.environ | own, text=True).split()


def _mebibytes(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024


def _rise(run):
    """A new thread has no scratch to reuse."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _mebibytes("VmRSS")
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run).result()
        rise = _mebibytes("VmHWM") - before
    assert result.isfinite().all()
    return rise


if __name__ == "__main__":
    row, folder = jobs.ROWS[sys.argv[1]], Path(sys.argv[2]) if sys.argv[2:] else None
    row.make(folder).fused()  # This loads the code, which is no part of the job's memory.
    for scale in row.scales().values():
        print(f"{_rise(row.make(folder, scale).fused):.1f}")
