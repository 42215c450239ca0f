"""Build, test and time the kernels on a GPU, and write a JSON report. Run it from the checkout."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpu_check.stages import Stage, run_all


def missing(*modules: str) -> str | None:
    absent = [name for name in modules if not importlib.util.find_spec(name)]
    return f"{', '.join(absent)} is not installed" if absent else None


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def plan(rehearsal: bool) -> list[Stage]:
    """Return the stages, most valuable first: the device's verdict, then the headline speeds."""
    python, device = sys.executable, "cpu" if rehearsal else "cuda"
    search = os.pathsep.join(filter(None, [".", "tools", os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": search, "TRITON_INTERPRET": str(int(rehearsal))}
    workers = [] if missing("xdist") else [f"--numprocesses={min(os.cpu_count() or 1, 14)}"]
    suite = [
        python,
        "-m",
        "pytest",
        "-m",
        "kernels",
        "--gpu",
        "-q",
        "--tb=line",
        "-p",
        "gpu_check.failures",
    ]
    suite += ["--collect-only"] if rehearsal else workers
    checks, speed, flow_speed = (
        [python, "-m", f"gpu_check.{name}", device] for name in ("checks", "speed", "flow_speed")
    )
    build = [python, "setup.py", "--quiet", "build_ext", "--help" if rehearsal else "--inplace"]
    sanitizer = find_sanitizer()
    watched = [str(sanitizer), "--error-exitcode=1", "--report-api-errors=no"]
    for part in (
        "sweep",
        "pack_",
        "layer_",
        "weight_gradient",
        "energies",
        "swap",
        "weigh_",
        "move_",
        "masked_",
        "gated_",
        "invert_",
    ):
        watched += ["--kernel-name", f"kns={part}"]
    return [
        Stage("build", build, 0.67, {"FASTRBM_REQUIRE_NATIVE": "1"}),
        Stage("device", [*checks, "layers"], 0.55, variables),
        Stage("speed", [*speed, "headline"], 0.45, variables),
        Stage("flows", [*checks, "flows"], 0.37, variables),
        Stage("flow-speed", flow_speed, 0.27, variables),
        Stage(
            "suite",
            suite,
            0.08,
            {**variables, "OMP_NUM_THREADS": "1"},
            missing("pytest", "hypothesis", "scipy"),
        ),
        *(
            Stage(
                tool,
                [*watched, f"--tool={tool}", *checks, "agreement"],
                # Torch's pool would hide an overrun inside one of its large allocations.
                variables={**variables, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
                why_skipped="there is no GPU"
                if rehearsal
                else None
                if sanitizer
                else "no compute-sanitizer",
                optional=True,
            )
            for tool in ("memcheck", "racecheck")
        ),
        Stage("more-speed", [*speed, "others"], 0, variables, optional=True),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="the deadline (default: 570)")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"))
    parser.add_argument("--only", nargs="+", choices=[stage.name for stage in plan(False)])
    parser.add_argument(
        "--rehearse", action="store_true", help="try this script itself, on the CPU"
    )
    options = parser.parse_args()
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    if (
        not options.rehearse
        and (result := subprocess.run(probe, capture_output=True, text=True)).returncode
    ):
        reason = (result.stderr.strip().splitlines() or ["it crashed"])[-1]
        print(f"gpu-check: {sys.executable} cannot use a GPU: {reason}", file=sys.stderr)
        print(
            "Name a Python with a CUDA build of torch: make gpu-check PYTHON=...", file=sys.stderr
        )
        return 2
    stages = [x for x in plan(options.rehearse) if not options.only or x.name in options.only]
    passed = run_all(stages, options.seconds, options.out)
    print(f"{'Passed' if passed else 'NOT passed'}. The report is {options.out / 'report.json'}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
