"""Fixtures that let tests with CPU tensors run the GPU kernels, with a GPU or without."""

import importlib.util
import math

import emulated_cuda
import pytest
import strict_interpreter
import torch
from native_tools import locked, unavailable
from torch.utils._pytree import tree_map_only

from fastrbm._backends import choice, cuda, dispatch, faults, operands, verification
from fastrbm._backends.problem import Problem
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.subjects import outline


class Narrowed:
    """A family that offers one variant: the given one, or else its likeliest."""

    def __init__(self, name, variant=None):
        self.family, self.variant = choice.FAMILIES[name], variant

    def __getattr__(self, name):
        return getattr(self.family, name)

    def variants(self, *arguments):
        return [self.variant] if self.variant else self.family.variants(*arguments)[:1]


def moved(tensor, device):
    """Copy the whole storage, so that the strides, the alignment and the junk between stay."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.detach().as_strided([size], [1], 0).to(device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Ferry(dispatch.Dispatcher):
    """Takes each call to a backend on ``device``, and waits for its results or its error."""

    def __init__(self, backend, device):
        self.name, self.backend, self.device = backend.name, backend, device

    def refusal(self, device, dtype):
        return self.backend.refusal(self.device, dtype)

    def _run(self, op, problem, steps, *arguments):
        call = verification.map_call(lambda x: moved(x, self.device), problem, *arguments)
        results = getattr(self.backend, op)(*call)
        faults.wait(self.device)
        results = tree_map_only(torch.Tensor, torch.Tensor.cpu, results)
        # The dispatcher's methods then find the report as if the CPU had made it.
        reported = faults.slots(self.device).clone()
        faults.slots(self.device).zero_()
        faults.slots(outline(problem).device).copy_(reported)
        return results


@pytest.fixture(scope="session")
def device(request):
    return torch.device("cuda:0" if request.config.getoption("--gpu") else "cpu")


@pytest.fixture(scope="session")
def emulation(request):
    with locked(cache := request.config.cache.mkdir("emulation")):
        return emulated_cuda.load(emulated_cuda.build(cache))


@pytest.fixture
def gpu_backend(request, device, monkeypatch):
    """Give a function from "triton" or "cuda", and perhaps a variant, to a backend."""
    monkeypatch.setattr(dispatch, "switched_off", {})
    allocators = [(owner, owner.empty) for owner in (Problem, operands)]

    def spoiling(empty):
        def spoiled(*arguments):
            tensor = empty(*arguments)
            return tensor.fill_(math.nan if tensor.is_floating_point() else 127)

        return spoiled

    def make(name, variant=None):
        for owner, empty in allocators:
            monkeypatch.setattr(owner, "empty", spoiling(empty))
        if name == "gpu-reference":
            return Ferry(ReferenceBackend(), device)
        if device.type == "cpu" and name == "triton":
            if not importlib.util.find_spec("triton"):
                unavailable("Triton is not installed")
            strict_interpreter.install(monkeypatch)
        elif device.type == "cpu":
            module = request.getfixturevalue("emulation")
            monkeypatch.setattr(cuda, "_load", lambda: (module, None))
            cuda._plan.cache_clear()  # A test may emulate another GPU.
        backend = dispatch.Dispatcher(name, [Narrowed(name, variant)])
        return backend if device.type == "cpu" else Ferry(backend, device)

    return make
