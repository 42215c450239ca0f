"""What models and losses expect of a sampler."""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from fastrbm.views.protocol import Viewable


@runtime_checkable
class Sampler(Protocol):
    """A sampler holds settings only. Its chains live in a state that the caller carries.

    To train a deep model it also needs ``joint(state)``, which gives every layer's samples.
    """

    def init(
        self,
        model: Viewable,
        n_chains: int,
        *,
        data: Any = None,
        generator: torch.Generator | None = None,
    ) -> Any: ...

    def step(
        self,
        model: Viewable,
        state: Any,
        *,
        repeats: int = 1,
        generator: torch.Generator | None = None,
    ) -> tuple[Any, Any]: ...

    def visible(self, state: Any) -> Tensor: ...


def check_sampler(sampler: Sampler) -> Sampler:
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a sampler such as fastrbm.Gibbs(), not {sampler!r}.")
    return sampler
