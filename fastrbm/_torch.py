"""All that the package needs of torch's private API, so that a change there breaks one file."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import (
    GetAttrKey,
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
)

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only"]

foreach_copy_ = torch._foreach_copy_
is_zero_tensor = Tensor._is_zerotensor  # Such a tensor has no memory.
EXTENSION_PATH = torch._C.__file__


def register_attributes(cls: type, serialised_name: str | None) -> None:
    """Make a class a pytree of its attributes, but for numbers, strings and None."""

    def flatten(x: Any) -> tuple[list[Any], list[Any]]:
        named = vars(x).items()
        fixed = {k: v for k, v in named if v is None or isinstance(v, int | float | str)}
        return [v for k, v in named if k not in fixed], [[*vars(x)], fixed]

    def with_keys(x: Any) -> tuple[list[Any], list[Any]]:
        names, fixed = context = flatten(x)[1]
        return [(GetAttrKey(k), vars(x)[k]) for k in names if k not in fixed], context

    def unflatten(children: Iterable[Any], context: list[Any]) -> Any:
        (names, fixed), x, rest = context, object.__new__(cls), iter(children)  # type: ignore[var-annotated]
        for name in names:
            object.__setattr__(x, name, fixed[name] if name in fixed else next(rest))
        return x

    register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=serialised_name,
        flatten_with_keys_fn=with_keys,
    )


def are_transforms_active() -> bool:
    """Whether a transform of torch.func is running."""
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether such a transform or forward-mode differentiation is running."""
    return are_transforms_active() or forward_ad._current_level >= 0


def outside_transforms() -> AbstractContextManager[Any]:
    return torch._C._DisableFuncTorch()


def is_batch_of_gradients(grad: Tensor) -> bool:
    """Whether ``is_grads_batched`` or a vectorised Jacobian has wrapped this gradient."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def set_differentiation(backward: bool, forward: bool) -> tuple[bool, bool]:
    """Switch both modes of differentiation in this thread, and return what they were."""
    before = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    torch._C._set_grad_enabled(backward)
    torch._C._set_fwd_grad_enabled(forward)
    return before


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table, which can hold a name that a property of its class has too."""
    return module._parameters


def has_gradient_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook would run in either pass of the module, or in an optimiser's step."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return (
        any(getattr(nn.modules.module, f"_global_{kind}") for kind in kinds)
        or any(getattr(part, f"_{kind}") for part in module.modules() for kind in kinds)
        or bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
        or any(map(has_gradient_hook, module.parameters()))
    )


@contextmanager
def overriding_stale_streams() -> Iterator[None]:
    """Let a capture go on although an old autograd graph ties parameters to another stream.

    Torch can from 2.13 on, and only the setter is public.
    """
    if not hasattr(torch.autograd.graph, "set_override_stale_capture_stream"):
        yield
        return
    before = torch._C._override_stale_capture_stream()
    torch.autograd.graph.set_override_stale_capture_stream(True)
    try:
        yield
    finally:
        torch.autograd.graph.set_override_stale_capture_stream(before)
