"""The real Python module, bindings and torch's threads included, under ASan and UBSan."""

import json
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
from engine_builds import shared_build
from native_tools import HERE, copy_project, preloaded, require, run

pytestmark = pytest.mark.slow

# A tensor that has one more unit than its memory holds.
OVERRUN = """
import ctypes
import torch
from fastrbm import backend, ops
memory = torch.zeros(15)
claimed = (ctypes.c_float * 16).from_address(memory.data_ptr())
state = torch.frombuffer(claimed, dtype=torch.float32), torch.zeros(1)
with backend("cpu", instruction_set="portable"):
    ops.energy(state, [torch.zeros(16, 1)], [ops.Bernoulli(0.0)] * 2)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    require("nm")
    preloaded("asan")
    build = shared_build(tmp_path_factory, "asan")
    project = copy_project(tmp_path_factory.mktemp("sanitized"))
    folders = project / "csrc", pybind11.get_include(), sysconfig.get_path("include")
    engine = [path for unit, path in build.objects.items() if unit != "check.cpp"]
    run(
        *(*build.compiler, "-O0", "-shared", *(f"-I{folder}" for folder in folders)),
        *(project / "csrc/cpu/module.cpp", *engine, "-o", project / "fastrbm/_cpu.so"),
    )
    return project


def run_sanitized(project, *arguments, check=True):
    return run(
        *(sys.executable, *arguments),
        cwd=project,
        check=check,
        PYTHONPATH=project,
        **preloaded("asan"),
    )


def test_awkward_calls_are_clean(project):
    report = json.loads(run_sanitized(project, HERE / "awkward_calls.py").stdout)
    assert "portable" in report["instruction_sets"]
    assert Path(report["module"]).parent == project / "fastrbm"
    imports = run("nm", "--dynamic", "--undefined-only", report["module"]).stdout
    assert "__asan_report_load" in imports and "__ubsan_handle" in imports


def test_reading_past_a_tensor_is_caught(project):
    result = run_sanitized(project, "-c", OVERRUN, check=False)
    assert result.returncode != 0 and "heap-buffer-overflow" in result.stderr, result.stderr
