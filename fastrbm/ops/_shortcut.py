"""The way from an ordinary call straight to the CPU kernels.

Checks in Python and torch's dispatcher cost ten times what a small sweep does. The native module
makes the same checks itself, and declines whatever needs an error or a conversion.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import cpu
from fastrbm._backends.choice import forced
from fastrbm._backends.cpu_native import Runtime, native
from fastrbm._backends.problem import Backend
from fastrbm.ops._checks import Placement
from fastrbm.ops._layers import Bernoulli, Categorical, Gaussian, SpikeSlab, Spin
from fastrbm.ops._library import WATCHERS, is_plain
from fastrbm.ops._random import KEY_BOUND, resolve_key

ON_CPU = Placement("the weight", torch.empty(0, device="cpu"))


def _settings_of(backend: Backend) -> Runtime | None:
    return backend.runtime() if type(backend) is cpu.CpuBackend else None


if native:
    _KINDS = Bernoulli, Gaussian, Spin, Categorical
    native.install_gate(WATCHERS, _settings_of, cpu.CpuBackend(), _KINDS)

# Whether the native module must not even be asked. Dynamo cannot follow a call into it.
is_barred: Callable[[], bool] = torch.compiler.is_dynamo_compiling if native else lambda: True


class _Scratch(threading.local):
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.key = torch.empty(2, dtype=torch.int64, device="cpu")


_scratch = _Scratch()


def _is_on_cpu(generator: Any) -> bool:
    return isinstance(generator, torch.Generator) and generator.device == ON_CPU.device


def brief_key(generator: torch.Generator | None, key: Tensor | None) -> Tensor:
    """Return the key that `resolve_key` would, which holds only until this thread's next call."""
    if key is None and (generator is None or _is_on_cpu(generator)):
        return _scratch.key.random_(KEY_BOUND, generator=generator)
    return resolve_key(ON_CPU, generator, key)


def is_open() -> bool:
    """Whether a call may go straight to the CPU kernels. They ask this themselves too."""
    return not is_barred() and native.is_open(forced())


def wants_one_node() -> bool:
    """Whether a loss may record itself as a node of its own."""
    # Activation checkpointing must find the same tensors saved when it runs again.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.is_grad_enabled() and hooks is None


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
    threads: int = 0,
) -> Any:
    """Return the native call, or None. Its methods return None if they meet a bad value."""
    if is_barred():
        return None
    return native.ordinary_call(steps, state, weights, layers, clamp, base, threads, forced())


def ordinary_slab_call(
    steps: Any, visible: Any, weight: Any, units: Any, clamp: Any = None, beta: Any = None
) -> Any:
    """As `ordinary_call`, for a spike-and-slab RBM."""
    if not is_open() or type(units) is not SpikeSlab:
        return None
    if isinstance(beta, Tensor):
        if not is_plain(beta):
            return None
        beta = beta.detach().unsqueeze(-1)
    return native.ordinary_slab_call(steps, visible, weight, units, clamp, beta, forced())


def is_ordinary(x: Any, dtype: torch.dtype) -> bool:
    """Whether the native module can read this as a contiguous array."""
    return is_open() and is_plain(x) and x.dtype == dtype and x.is_cpu and x.is_contiguous()


def steps_along(betas: Any) -> int:
    """Return the number of steps, or 0 unless the native module can read ``betas`` as they are."""
    return betas.shape[0] - 1 if is_ordinary(betas, torch.float32) and betas.ndim == 1 else 0
