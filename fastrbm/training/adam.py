"""Adam for the optimisers that the library keeps to itself."""

from collections.abc import Iterable
from typing import Any

import torch


class Adam(torch.optim.Adam):
    """Torch's fused Adam, with its state and its kernel. A group has one device and dtype."""

    def __init__(self, parameters: Iterable[Any], **options: Any) -> None:
        super().__init__(parameters, fused=True, **options)
        self._one = torch.ones((), device="cpu")  # A Python number is wrapped for each tensor.

    def advance(self) -> None:
        """Do as ``step`` and ``zero_grad``, whose hooks and wrappers outlast a small update."""
        groups = [[x for x in group["params"] if x.grad is not None] for group in self.param_groups]
        states = [list(map(self.state.get, parameters)) for parameters in groups]
        if all(map(all, states)):
            for arguments in zip(self.param_groups, groups, states, strict=True):
                self._update(*arguments)
        else:
            self.step()  # It makes the state.
        for parameters in groups:
            for x in parameters:
                x.grad = None

    def _update(self, group: dict[str, Any], parameters: list[Any], states: list[Any]) -> None:
        if not parameters:
            return
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, self._one if steps[0].is_cpu else 1)
        torch._fused_adam_(
            [x.detach() for x in parameters],
            [x.grad for x in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
