"""The way from an ordinary call straight to the CPU kernels.

Checks in Python and torch's dispatcher cost ten times what a small sweep does. The native module
makes the same checks itself, and declines whatever needs an error or a conversion.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import choice, cpu
from fastrbm._backends.cpu_native import native
from fastrbm._backends.problem import Backend
from fastrbm.ops._checks import Placement
from fastrbm.ops._layers import Bernoulli, Categorical, Gaussian, SpikeSlab, Spin
from fastrbm.ops._library import is_plain, is_watched
from fastrbm.ops._random import KEY_BOUND, resolve_key

ON_CPU = Placement("the weight", torch.empty(0, device="cpu"))
_KINDS = Bernoulli, Gaussian, Spin, Categorical
_DEFAULT = cpu.CpuBackend()


class _Scratch(threading.local):
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.key = torch.empty(2, dtype=torch.int64, device="cpu")


_scratch = _Scratch()


def brief_key(generator: torch.Generator | None, key: Tensor | None) -> Tensor:
    """Return the key that `resolve_key` would, which holds only until this thread's next call."""
    if generator is None and key is None:
        return _scratch.key.random_(KEY_BOUND)
    return resolve_key(ON_CPU, generator, key)


def direct_backend(forced: Backend | None = None) -> cpu.CpuBackend | None:
    """Return the CPU backend, if a call may go straight to it. ``forced`` was a forward pass's."""
    if is_watched() or cpu.UNAVAILABLE:
        return None
    backend = forced or choice.forced() or _DEFAULT
    return backend if type(backend) is cpu.CpuBackend else None


def recorder(function: Any) -> Callable[..., Any]:
    """Return an autograd function's ``apply``, without torch's Python around either pass.

    That only serves the transforms, which never take the shortcut.
    """
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def ordinary_call(
    steps: Any,
    state: Any,
    weights: Any,
    layers: Any,
    clamp: Any,
    base: Any = None,
    threads: int | None = None,
) -> Any:
    """Return the native call, or None. Its methods return None if they meet a bad value."""
    backend = direct_backend()
    if backend is None or not _is_count(steps):
        return None
    return native.ordinary_call(
        _KINDS, state, weights, layers, clamp, base, backend.runtime(threads)
    )


def ordinary_slab_call(
    steps: Any, visible: Any, weight: Any, units: Any, clamp: Any = None, beta: Any = None
) -> Any:
    """As `ordinary_call`, for a spike-and-slab RBM."""
    backend = direct_backend()
    if backend is None or not _is_count(steps) or type(units) is not SpikeSlab:
        return None
    if isinstance(beta, Tensor):
        if not is_plain(beta):
            return None
        beta = beta.detach().unsqueeze(-1)
    return native.ordinary_slab_call(visible, weight, units, clamp, beta, backend.runtime())


def _is_count(steps: Any) -> bool:
    return type(steps) is int and 0 < steps < 2**63


def is_ordinary(x: Any, dtype: torch.dtype) -> bool:
    """Whether the native module can read this as a contiguous array."""
    return not is_watched() and is_plain(x) and x.dtype == dtype and x.is_cpu and x.is_contiguous()


def steps_along(betas: Any) -> int:
    """Return the number of steps, or 0 unless the native module can read ``betas`` as they are."""
    return betas.shape[0] - 1 if is_ordinary(betas, torch.float32) and betas.ndim == 1 else 0
