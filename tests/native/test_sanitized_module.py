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

# Tells the engine of one more unit than the tensor holds, which no call through ops can do.
OVERRUN = """
import torch
from fastrbm import _cpu
short, enough = torch.zeros(15), torch.zeros(16)
operand = enough.data_ptr(), [], []
layers = [
    (0, 16, (short.data_ptr(), [16], [1]), None, operand, None, None, None, None, 0),
    (0, 1, operand, None, operand, None, None, None, None, 0),
]
call = _cpu.Call([], layers, [(enough.data_ptr(), 1, 1)], ("portable", 0, 1, 0, 0))
call.energy(enough.data_ptr())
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
