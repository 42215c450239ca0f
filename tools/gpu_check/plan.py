"""The checks, most valuable first, and the choice among them."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fastrbm._backends.choice import FAMILIES
from gpu_check.calls import OPS
from gpu_check.models import KINDS
from gpu_check.runner import Check
from gpu_check.timed import STAGES

ROOT = Path(__file__).resolve().parents[2]

# Parts of the names of fastrbm's kernels. Torch's own would take racecheck too long.
_KERNELS = (
    *("sweep", "pack_", "layer_", "weight_gradient", "energies", "swap", "weigh_", "move_"),
    *("masked_", "gated_", "invert_"),
)


def _is_named(check: Check, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(check.name, x) or fnmatchcase(check.name, f"{x}/*") for x in patterns)


class Plan:
    def __init__(self, device: str, data: Path | None) -> None:
        self.device, self.data, self.rehearsal = device, data, device == "cpu"
        folders = [str(ROOT / name) for name in (".", "tools", "examples")]
        self.variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")])),
            "TRITON_INTERPRET": str(int(self.rehearsal)),
            # The processes fill the cores already.
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        self.no_gpu = "only a GPU can tell" if self.rehearsal else None

    def _one(self, name: str, function: str, *arguments: str, **options: Any) -> Check:
        command = sys.executable, "-m", "gpu_check.one", function, self.device, *arguments
        return Check(name, command, variables=self.variables, **options)

    def _build(self) -> Check:
        return Check(
            "build",
            [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"],
            timeout=500,
            variables={"FASTRBM_REQUIRE_NATIVE": "1"},
            alone=True,
            vital=True,
            why_skipped="a rehearsal takes the modules as they are" if self.rehearsal else None,
        )

    def _ops(self, stage: str, function: str, backends: Sequence[str]) -> Iterator[Check]:
        for op in OPS:
            for backend in backends:
                family = FAMILIES.get(backend)
                if family is None or re.sub("^(categorical|drelu)_", "", op) in family.ops:
                    why = self.no_gpu if backend == "cuda" else None
                    yield self._one(
                        f"{stage}/{backend}/{op}", function, backend, op, why_skipped=why
                    )

    def _timings(self, stage: str) -> Iterator[Check]:
        for name in STAGES[stage]:
            yield self._one(f"{stage}/{name}", "speed.time", name, timed=True, timeout=300)

    def _sanitized(self, tool: str, *flags: str) -> Iterator[Check]:
        toolkit, name = (
            Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"),
            "compute-sanitizer",
        )
        sanitizer = shutil.which(name) or shutil.which(name, path=toolkit)
        watch = str(sanitizer), f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
        for check in self._ops(tool, "kernels.launch", list(FAMILIES)):
            yield replace(
                check,
                command=[*watch, *flags, *check.command],
                # Torch's pool would hide an overrun inside one of its large allocations.
                variables={**check.variables, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
                timeout=120,
                open_ended=True,
                why_skipped=self.no_gpu or (None if sanitizer else f"there is no {name}"),
            )

    def _suite(self) -> Iterator[Check]:
        absent = [x for x in ("pytest", "hypothesis", "scipy") if not importlib.util.find_spec(x)]
        pytest = [sys.executable, "-m", "pytest", "-p", "gpu_check.suite", "-q", "--tb=short"]
        pytest += ["-m", "kernels", "--gpu", *["--collect-only"] * self.rehearsal]
        paths = [
            path.relative_to(ROOT)
            for path in sorted(
                (ROOT / "tests").rglob("test_*.py"), key=lambda x: (x.parent.name != "ops", x)
            )
            if re.search(r"\bbackend\b|mark\.kernels", path.read_text())
        ]
        # Collecting one file shows that the options hold.
        for path in paths[:1] if self.rehearsal else paths:
            yield Check(
                f"suite/{path.parent.name}/{path.stem}",
                [*pytest, str(path)],
                timeout=90,
                variables=self.variables,
                open_ended=True,
                why_skipped=f"{', '.join(absent)} is not installed" if absent else None,
            )

    def checks(self) -> list[Check]:
        no_data = None if self.data else "it needs --data"
        own_kernels = [word for x in _KERNELS for word in ("--kernel-name", f"kns={x}")]
        return [
            self._build(),
            *self._ops("kernels", "kernels.check", list(FAMILIES)),
            *self._timings("reach"),
            self._one("reach/launches", "costs.launches", timed=True),
            self._one("reach/host", "costs.host", timed=True),
            self._one(
                "reach/mnist", "mnist.check", str(self.data), timed=True, why_skipped=no_data
            ),
            *(self._one(f"models/{x}", "models.check", x, timeout=240) for x in KINDS),
            *self._timings("speed"),
            self._one("usage/info", "commands.info", timeout=240, open_ended=True),
            self._one("usage/commands", "commands.tables"),
            self._one("usage/compile", "kernels.compiled"),
            *self._ops("usage", "kernels.check", ["default", "reference"]),
            *self._sanitized("memcheck"),
            *self._timings("more-speed"),
            *self._suite(),
            *self._sanitized("racecheck", *own_kernels),
        ]


def chosen(
    checks: Sequence[Check], only: Sequence[str], skip: Sequence[str], start: str | None
) -> list[Check]:
    """A vital check stays unless it is skipped by name, as the disk may be new."""
    starts = [start] if start else []
    for pattern in (*only, *skip, *starts):
        if not any(_is_named(x, [pattern]) for x in checks):
            raise ValueError(f"no check is named {pattern!r}; --list shows them")
    first = next((i for i, x in enumerate(checks) if _is_named(x, starts)), 0)
    return [
        x
        for i, x in enumerate(checks)
        if (x.vital or (i >= first and _is_named(x, only or ["*"]))) and not _is_named(x, skip)
    ]
