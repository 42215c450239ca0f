"""What all random ops share.

A random op is a pure function of a key that its wrapper draws. If it drew inside itself,
torch.compile could merge two calls into one, and activation checkpointing would replay it wrongly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

from fastrbm._backends.choice import without_autocast
from fastrbm.ops._checks import Placement
from fastrbm.ops._library import LIBRARY, define


def define_random(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an op whose results carry no gradient, and that vmap runs entry by entry."""
    op = define(schema, run, fake)

    def mapped(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        def entry(select: Callable[[Tensor], Tensor]) -> Any:
            return tree_map(
                lambda x, dim: x if dim is None else select(x.movedim(dim, 0)), arguments, dims
            )

        if info.batch_size == 0:
            like = fake(*entry(lambda x: x.new_empty(x.shape[1:])))
            stacked = tree_map(lambda x: x.new_empty(0, *x.shape), like)
        else:
            results = [op(*entry(itemgetter(index))) for index in range(info.batch_size)]
            stacked = tree_map(lambda *tensors: torch.stack(tensors), *results)
        return stacked, tree_map(lambda _: 0, stacked)

    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_vmap(op, mapped, lib=LIBRARY)
    return op


@contextmanager
def sampling_mode(device: torch.device) -> Iterator[None]:
    """Keep gradients, tangents and autocast out of a backend that is written in torch."""
    with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False), without_autocast(device):
        yield


def resolve_key(
    arguments: Placement, generator: torch.Generator | None, key: Tensor | None
) -> Tensor:
    """Return the caller's key, or draw one."""
    if key is not None:
        if generator is not None:
            raise ValueError("Pass a generator or a key, not both.")
        if arguments.placed("key", key, torch.int64).shape != (2,):
            raise ValueError(f"key must have shape (2,), not {tuple(key.shape)}.")
        return key
    if generator is None:
        return torch.randint(2**62, (2,), device=arguments.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")
    key = torch.randint(2**62, (2,), generator=generator, device=generator.device)
    return key.to(arguments.device)
