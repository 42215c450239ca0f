"""Build, check and time fastrbm on a GPU, and write one archive. See docs/gpu-check.md."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

from gpu_check.report import Report
from gpu_check.runner import run_all

# It runs in a process of its own, so that this one never holds the GPU.
_PROBE = """
import json, os, sys, torch, triton
free, total = torch.cuda.mem_get_info()
torch.ones(1, device="cuda").item()
print(json.dumps({
    "gpu": torch.cuda.get_device_name(), "capability": torch.cuda.get_device_capability(),
    "bytes": total, "free_bytes": free, "cores": os.cpu_count(), "python": sys.version,
    "torch": torch.__version__, "cuda": torch.version.cuda, "triton": triton.__version__,
}))
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    add, cores = parser.add_argument, os.cpu_count() or 1
    add("--out", type=Path, default=Path("out"), help="the archive's folder (default: out)")
    add("--data", type=Path, help="the folder that holds mnist.npz")
    add("--seconds", type=float, default=560, help="the deadline (default: 560)")
    add("--jobs", type=int, default=min(cores, 14), help="processes at once (default: up to 14)")
    add("--only", nargs="+", default=[], metavar="NAME", help="stages, checks or patterns")
    add("--skip", nargs="+", default=[], metavar="NAME", help="likewise")
    add("--start", metavar="NAME", help="leave out the checks before this one")
    add("--list", action="store_true", help="name the chosen checks, and run none")
    add("--rehearse", action="store_true", help="try these scripts on the CPU, with tiny sizes")
    return parser


def _machine() -> dict[str, Any] | None:
    result = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if result.returncode:
        reason = (result.stderr.strip().splitlines() or ["it crashed"])[-1]
        advice = "Name a Python with a CUDA build of torch: make gpu-check PYTHON=..."
        print(f"gpu-check: {sys.executable} cannot use a GPU: {reason}\n{advice}", file=sys.stderr)
        return None
    facts: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    with suppress(OSError, subprocess.SubprocessError):
        # It shows the driver, and any other user of the GPU.
        facts["nvidia-smi"] = subprocess.check_output("nvidia-smi", text=True, timeout=20)
    return facts


def main() -> int:
    began, parser = time.monotonic(), _parser()
    options = parser.parse_args()
    if options.data and not (options.data / "mnist.npz").is_file():
        parser.error(f"{options.data} holds no mnist.npz")
    machine = {"gpu": None} if options.rehearse or options.list else _machine()
    if machine is None:
        return 2

    from gpu_check import plan  # It imports torch, whose absence the probe explains better.

    whole = plan.Plan(
        "cpu" if options.rehearse else "cuda", options.data and options.data.resolve()
    )
    try:
        checks = plan.chosen(whole.checks(), options.only, options.skip, options.start)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print(*(check.name for check in checks), sep="\n")
        return 0
    report = Report(checks, machine, options.out.resolve())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as logs, chdir(plan.ROOT), suppress(KeyboardInterrupt):
        seconds = options.seconds - (time.monotonic() - began)
        run_all(checks, report.record, seconds=seconds, jobs=options.jobs, logs=Path(logs))

    print(f"\n{machine['gpu'] or 'A rehearsal on the CPU'}\n{report.summary()}")
    build = report.outcomes.get("build")
    if build and build.status not in ("passed", "skipped"):
        print(build.log[-3000:], "FASTRBM_NVCC= leaves the CUDA module out.", sep="\n")
    elif left := report.having("unfinished"):
        print(f"To go on, add: --start {left[0]}")
    print(f"The archive is {report.path}")
    return int(report.verdict == "failed")


if __name__ == "__main__":
    sys.exit(main())
