"""Builds the real CUDA sources and their binding against the CPU emulation in emulation/."""

import hashlib
import importlib.util
import os
import sysconfig
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from native_tools import ROOT, require, run

EMULATION, CUDA = Path(__file__).parent / "emulation", ROOT / "csrc/cuda"
SOURCES = tomllib.loads((CUDA / "builds.toml").read_text())["sources"]
COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]


def build(cache, flags=("-O2",), fiber_flags=None, edit=None, binding_flags=("-O0",)):
    """Return the path of a module. ``edit`` is (source, old, new), and plants a fault."""
    require("g++")
    folders = EMULATION, ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include")
    headers = sorted([*EMULATION.rglob("*.h"), *CUDA.glob("*.h"), *ROOT.glob("csrc/common/**/*.h")])
    environment = "".join([*map(Path.read_text, headers), *map(str, folders), pybind11.__version__])

    def made(suffix, identity, make):
        # Named by content and renamed when whole, so that parallel runs can share the folder.
        path = cache / (hashlib.sha256(identity.encode()).hexdigest()[:16] + suffix)
        if not path.exists():
            make(draft := path.with_suffix(f".{os.getpid()}"))
            draft.rename(path)
        return path

    def compile_source(source, flags):
        text = source.read_text()
        if edit and source.name == edit[0]:
            assert text.count(edit[1]) == 1
            text = text.replace(*edit[1:])
        copy = made(".cpp", text, lambda path: path.write_text(text))
        command = "g++", *COMMON, *flags, *(f"-I{folder}" for folder in folders), "-c", copy
        return made(".o", f"{command}{environment}", lambda path: run(*command, "-o", path))

    jobs = {CUDA / "module.cpp": binding_flags, EMULATION / "fibers.cpp": fiber_flags or flags}
    jobs |= {CUDA / name: flags for name in SOURCES}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        command = "g++", "-shared", *flags, *pool.map(compile_source, jobs, jobs.values())
    return made(".so", str(command), lambda path: run(*command, "-o", path))


def load(path):
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cuda", path))
    module.__spec__.loader.exec_module(module)
    return module
