"""The namespace that the ops are registered in. Its schemas are no part of the public API."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import call, or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

# A plain Library costs a quarter of what torch.library.custom_op does on each call.
LIBRARY = torch.library.Library("fastrbm", "DEF")

# Each returns a true value while a transform, a mode, the tracer or the profiler is active.
WATCHERS = (
    torch._C._are_functorch_transforms_active,
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
)

# Any other key marks a tensor whose memory does not simply hold its values.
_PLAIN_KEYS = reduce(
    or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
        for device in ("CPU", "CUDA")
        for name in (device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
    ),
)


class Op:
    """A function that is registered with torch for every device.

    The dispatcher and its autograd wrapper cost more than a small kernel or its launch. So a call
    goes around them, unless they have something to do.
    """

    def __init__(self, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        """``fake`` gives the shapes of the results."""
        self._name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        LIBRARY.impl(self._name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastrbm::{self._name}", fake, lib=LIBRARY)
        self.registered, self._eager = getattr(torch.ops.fastrbm, self._name).default, run

    def __call__(self, *arguments: Any) -> Any:
        if is_watched() or not _are_plain(arguments):
            return self.registered(*arguments)
        return self._eager(*arguments)

    def differentiate(
        self,
        inputs: int | slice,
        save: Callable[[Any, tuple[Any, ...], Any], None],
        gradients: Callable[..., Sequence[Tensor]],
    ) -> None:
        """Make the op differentiable in ``arguments[inputs]``, a sequence of tensors.

        ``gradients(ctx, needed, *grads)`` returns the gradient of each of those that is needed.
        """
        run = self._eager

        def aligned(ctx: Any, needed: Sequence[bool], grads: Sequence[Tensor]) -> list[Any]:
            results = iter(gradients(ctx, list(needed), *grads))
            return [next(results) if wanted else None for wanted in needed]

        def registered_backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            # Autograd takes an empty list for a list of tensors, and wants a list back.
            results: list[Any] = [[] if x == [] else None for x in ctx.needs_input_grad]
            results[inputs] = aligned(ctx, ctx.needs_input_grad[inputs], grads)
            return tuple(results)

        class Eager(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, arguments: tuple[Any, ...], *_: Tensor) -> Any:
                save(ctx, arguments, output := run(*arguments))
                return output

            @staticmethod
            def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
                return None, *aligned(ctx, ctx.needs_input_grad[1:], grads)

        def eager(*arguments: Any) -> Any:
            tensors = arguments[inputs]
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
                return Eager.apply(arguments, *tensors)
            return run(*arguments)

        self._eager = eager
        torch.library.register_autograd(
            self.registered, registered_backward, setup_context=save, lib=LIBRARY
        )


def is_watched() -> bool:
    """Whether a compiler, a transform, a mode or the profiler must see each op that runs."""
    return is_compiling() or forward_ad._current_level >= 0 or any(map(call, WATCHERS))


def is_plain(x: Any) -> bool:
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and not torch._C._dispatch_keys(x).raw_repr() & ~_PLAIN_KEYS
    )


def _are_plain(arguments: Sequence[Any]) -> bool:
    for x in arguments:
        if isinstance(x, Tensor):
            if not is_plain(x):
                return False
        elif isinstance(x, (list, tuple)) and not _are_plain(x):
            return False
    return True


def is_transformed() -> bool:
    # A registered backward raises under torch.func.grad and gives zeros under jvp, so there the
    # reference runs instead, and torch differentiates it.
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def wants_plain_gradients(grad: torch.Tensor) -> bool:
    """Whether a backward pass needs more than the kernels' first derivative of one plain tensor."""
    return (
        torch.is_grad_enabled()
        or is_transformed()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )
