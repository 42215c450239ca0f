"""Which backend runs an op."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor

from fastrbm._backends import cpu, cuda, triton
from fastrbm._backends.dispatch import Dispatcher, Family
from fastrbm._backends.problem import Backend, Problem
from fastrbm._backends.reference import ReferenceBackend

FAMILIES: dict[str, Family] = {"triton": triton.Family(), "cuda": cuda.Family()}
NAMES = ("reference", "cpu", *FAMILIES)

_BACKENDS: dict[str, Backend] = {
    "reference": ReferenceBackend(),
    "cpu": cpu.CpuBackend(),
    **{name: Dispatcher(name, [family]) for name, family in FAMILIES.items()},
}
_ANY_GPU_KERNEL = Dispatcher("gpu", [FAMILIES["cuda"], FAMILIES["triton"]], ReferenceBackend())
_forced: ContextVar[Backend | None] = ContextVar("fastrbm_backend", default=None)
forced = _forced.get


def dispatchers() -> list[Dispatcher]:
    return [x for x in (_ANY_GPU_KERNEL, *_BACKENDS.values()) if isinstance(x, Dispatcher)]


def why_off(name: str) -> str | None:
    """Return the reason that a backend is off, or None."""
    if name not in _BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose from {', '.join(_BACKENDS)}.")
    if name in FAMILIES:
        return FAMILIES[name].why_off()
    return cpu.UNAVAILABLE if name == "cpu" else None


def backend(name: str, *, instruction_set: str | None = None) -> AbstractContextManager[None]:
    """Run the ops in a ``with`` block on one backend, and raise if it cannot take them.

    ``name`` is "reference", "cpu", "triton" or "cuda". For "cpu", ``instruction_set`` picks one of
    those that ``fastrbm info`` lists. The choice holds in the current thread only.
    """
    if reason := why_off(name):
        raise RuntimeError(f"The {name} backend is off: {reason}.")
    if instruction_set is None:
        return force(_BACKENDS[name])
    if name != "cpu":
        raise ValueError(f"instruction_set applies to the cpu backend, not to {name}.")
    if not cpu.INSTRUCTION_SETS.get(instruction_set):
        usable = ", ".join(name for name, runs in cpu.INSTRUCTION_SETS.items() if runs)
        raise ValueError(f"instruction_set {instruction_set!r} cannot run here. Use {usable}.")
    return force(cpu.CpuBackend(instruction_set))


@contextmanager
def force(chosen: Backend | None) -> Iterator[None]:
    token = _forced.set(chosen)
    try:
        yield
    finally:
        _forced.reset(token)


@functools.cache
def _warn_of_missing_module() -> None:
    warnings.warn(
        f"fastrbm is using its slow reference backend: {cpu.UNAVAILABLE}.",
        RuntimeWarning,
        stacklevel=2,
    )


def choose(weight: Tensor) -> Backend:
    """Return the backend for tensors of this device and dtype."""
    if chosen := _forced.get():
        if reason := chosen.refusal(weight.device, weight.dtype):
            raise RuntimeError(f"The {chosen.name} backend cannot run this call: {reason}.")
        return chosen
    if weight.is_cuda:
        return _ANY_GPU_KERNEL
    reason = _BACKENDS["cpu"].refusal(weight.device, weight.dtype)
    if reason is None:
        return _BACKENDS["cpu"]
    if reason is cpu.UNAVAILABLE:
        _warn_of_missing_module()
    return _BACKENDS["reference"]


def choose_for(problem: Problem) -> Backend:
    """As `choose`, but only the reference has the kinds without kernels."""
    if all(layer.kind is not None for layer in problem.layers):
        return choose(problem.weights[0])
    return _BACKENDS["reference"]


def autocasting(device: torch.device) -> bool:
    # Torch 2.11 cannot compile the question of availability, so the usual devices skip it.
    kind = device.type
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return available and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Stop autocast from lowering the precision of plain torch code."""
    return torch.autocast(device.type, enabled=False) if autocasting(device) else nullcontext()
