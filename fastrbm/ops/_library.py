"""The namespace that the ops are registered in. Its schemas are no part of the public API."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

# A plain Library costs a quarter of what torch.library.custom_op does on each call.
LIBRARY = torch.library.Library("fastrbm", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an op for every device, and return it. ``fake`` gives the shapes of its results."""
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastrbm::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.fastrbm, name).default


def is_transformed() -> bool:
    # A registered backward raises under torch.func.grad and gives zeros under jvp, so there the
    # reference runs instead, and torch differentiates it.
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether the code may not branch on a tensor's values."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def wants_plain_gradients(grad: torch.Tensor) -> bool:
    """Whether a backward pass needs more than the kernels' first derivative of one plain tensor."""
    return (
        torch.is_grad_enabled()
        or is_transformed()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )
