"""Fixtures for every test."""

import gc
import os
from pathlib import Path

import pytest
import quick_interpreter
import torch
from hypothesis import HealthCheck, settings
from instruction_sets import RUNNABLE
from stand_ins import Ferry, device, emulation, gpu_backend  # noqa: F401

import fastrbm
from fastrbm._backends import choice, dispatch, verification
from fastrbm.training import cluster_start

# The same examples on every run. Fixtures only pick a backend or a seed, so examples share them.
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=30,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU kernels on a real device")
    parser.addoption("--mnist", type=Path, help="a folder with mnist.npz, for the kernels to learn")


def pytest_configure(config):
    os.environ["FASTRBM_CACHE"] = ""  # Each test makes its own trials.
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("--gpu") else "1"
    if config.getoption("--gpu"):
        # Each new layout costs Triton a compilation.
        settings.register_profile("few", settings.get_profile("seeded"), max_examples=4)
        settings.load_profile("few")


def pytest_collection_finish():
    # Otherwise each full collection of garbage walks everything that torch and scipy have defined.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report whatever outlives the interpreter as a leak.


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        if metafunc.config.getoption("--gpu"):
            names = ["triton", "cuda", "gpu-reference"]
        else:
            # The models' tests make hundreds of sweeps, which would take minutes to simulate.
            names = ["triton", "cuda"] if metafunc.definition.path.parent.name == "ops" else []
        kernels = [pytest.param(name, marks=pytest.mark.kernels) for name in names]
        metafunc.parametrize("backend", ["reference", *RUNNABLE, *kernels], indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Run the test once on each backend and instruction set, and give the backend's name."""
    name = "cpu" if request.param in RUNNABLE else request.param
    if name in ("cpu", "reference"):
        block = fastrbm.backend(name, instruction_set=request.param if name == "cpu" else None)
    else:
        # These tests are stricter than the comparison on first use, which has tests of its own.
        monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
        monkeypatch.setattr(dispatch, "_passed", set())
        kernels = request.getfixturevalue("gpu_backend")(name)
        if name == "triton" and not isinstance(kernels, Ferry):
            quick_interpreter.install(monkeypatch)
        if name == "cuda" and not isinstance(kernels, Ferry):
            kernels = Ferry(kernels, torch.device("cpu"))  # This keeps the way to a GPU tested.
        block = choice.force(kernels)
    with block:
        yield name


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    """Give ``torch.set_num_threads``, and undo it after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def on_tile(gpu_backend, monkeypatch):  # noqa: F811
    """Give a function from a tile, or None for the interpreter's, to a block that forces it."""
    gpu_backend("triton")
    from fastrbm._backends.triton.calls import INTERPRETED, Kernels

    if INTERPRETED:
        quick_interpreter.install(monkeypatch)
    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_passed", set())
    return lambda tile=None: choice.force(gpu_backend("triton", tile and Kernels(tile)))


@pytest.fixture
def random_start(monkeypatch):
    """Leave `fit`'s steps to learn the clusters, which it would otherwise start from."""
    monkeypatch.setattr(cluster_start, "applies", lambda _: False)
