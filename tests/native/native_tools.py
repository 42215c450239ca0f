"""What the tests that rebuild the C++ share: finding tools, running them, copying the tree."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# The caller's own settings would change what is built, imported or reported.
_IGNORED = (
    "FASTRBM_",
    "PYTHONPATH",
    "PYTHONWARNINGS",
    "GIT_",
    "TRITON_",
    "ASAN_",
    "UBSAN_",
    "TSAN_",
)


def unavailable(reason):
    """Skip, except in CI, where a check that did not run must not pass for one that did."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            unavailable(f"{program} is not installed")


def run(*command, cwd=None, check=True, **variables):
    """Run a command with extra environment variables, and show its output if it fails."""
    inherited = {name: x for name, x in os.environ.items() if not name.startswith(_IGNORED)}
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=900,
    )
    if check and result.returncode != 0:
        output = f"{result.stdout[-4000:]}\n{result.stderr[-8000:]}"
        pytest.fail(f"{' '.join(result.args)} exited with {result.returncode}:\n{output}")
    return result


@contextmanager
def locked(directory):
    """Keep pytest's other workers out of this block, so that they do not repeat a build."""
    import fcntl  # Windows has none, and every test imports this module.

    with open(directory / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def preloaded(sanitizer):
    """Return the variables with which Python can load a module built for "asan" or "tsan"."""
    # Python does not link libstdc++, and a sanitizer must find it at start-up to intercept `throw`.
    names = f"lib{sanitizer}.so", "libstdc++.so"
    paths = [run("g++", f"-print-file-name={name}").stdout.strip() for name in names]
    if not all(map(os.path.isabs, paths)):
        unavailable(f"g++ has no {names[0]}")
    # Python and torch free little at exit. check.cpp covers the CPU engine's leaks.
    return {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0"}


def copy_project(destination):
    """Copy what a build reads, without anything that an earlier build left."""
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("csrc", "fastrbm"):
        shutil.copytree(ROOT / name, destination / name, ignore=built)
    for name in (".gitignore", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, destination)
    return destination
