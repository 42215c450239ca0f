"""Weights that the user holds still, by a gradient hook, by pruning or by a parametrisation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

from torch import Tensor, nn
from torch.nn.utils import prune

from fastrbm._torch import has_gradient_hook

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def may_be_masked(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and has_gradient_hook(parameter)


def held(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Return the entries that have no gradient, of each matrix with a hook."""
    return {x: x.grad == 0 for x in parameters if x.grad is not None and may_be_masked(x)}


def is_free(tensor: Tensor) -> bool:
    """Whether it is a parameter that may be set to anything."""
    is_masked = may_be_masked(tensor) and not tensor.all()
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad and not is_masked


def refuse_pruned(model: nn.Module) -> None:
    """Pruning computes a tensor anew only as its module is called, which a loss never does."""
    if prune.is_pruned(model):
        raise ValueError(
            "Under torch.nn.utils.prune, only fit trains a model, and only if just its matrices "
            "are pruned. Call prune.remove, and keep a weight's mask by "
            "weight.register_hook(lambda grad: grad * mask)."
        )


def hooking_pruned(train: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """While ``train`` runs, give its model's pruned matrices a gradient hook instead."""

    @wraps(train)
    def hooked(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        model = arguments[0] if arguments else options.get("model")
        with ExitStack() as stack:
            for module in [*model.modules()] if isinstance(model, nn.Module) else ():
                for key, mask in [*module.named_buffers(recurse=False)]:
                    name = key.removesuffix("_mask")
                    if mask.ndim == 2 and hasattr(module, f"{name}_orig"):
                        stack.enter_context(_hooked(module, name, mask))
            return train(*arguments, **options)

    return hooked


@contextmanager
def _hooked(module: nn.Module, name: str, mask: Tensor) -> Iterator[None]:
    weight = module.get_parameter(f"{name}_orig")
    hidden = weight.detach().clone()
    prune.remove(module, name)
    try:
        with weight.register_hook(mask.mul) if weight.requires_grad else nullcontext():
            yield
    finally:
        weight.detach().copy_(weight.detach().where(mask != 0, hidden))
        prune.custom_from_mask(module, name, mask)
