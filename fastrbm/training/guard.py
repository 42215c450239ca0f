"""Noticing that training has diverged, and going back to before it did."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

import torch
from torch import nn

from fastrbm._backends import faults

# Adam's steps are bounded, so a wild rate gives absurd weights long before infinite ones. A weight
# this large, in nats or in spreads of its column, is certain hundreds of times over.
_ABSURD_WEIGHT = 1000.0


class Guard:
    """If its ``with`` block fails or is interrupted, restores the last approved parameters."""

    def __init__(self, model: nn.Module, largest_weight: Callable[[], float]) -> None:
        self.model, self._largest_weight, self.step = model, largest_weight, 0
        self.parameters = [parameter.detach() for parameter in model.parameters()]
        self.good, self.spare = ([x.clone() for x in self.parameters] for _ in range(2))
        self.limit = _ABSURD_WEIGHT + 2 * largest_weight()

    def check(self) -> None:
        """Raise if the parameters are bad, as far as that shows without a loss."""
        self._check_weights()
        if not all(x.isfinite().all() for x in self.parameters):
            raise ValueError("A parameter is no longer finite.")

    def _check_weights(self) -> None:
        if not (largest := self._largest_weight()) < self.limit:
            raise ValueError(f"A weight has reached {largest:.3g}.")

    def approve(self, step: int, loss: float) -> None:
        """Keep the parameters that gave this loss after ``step`` steps, unless they are bad."""
        faults.raise_reported(self.good[0].device)
        if not math.isfinite(loss):
            raise ValueError(f"The loss is {loss}.")
        self._check_weights()
        self.step = step + 1
        # An interrupt during the copy must find a whole set.
        torch._foreach_copy_(self.spare, self.parameters)
        self.good, self.spare = self.spare, self.good

    def __enter__(self) -> "Guard":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.model.zero_grad()
        if error is None:
            return
        with torch.no_grad():
            for parameter, good in zip(self.model.parameters(), self.good, strict=True):
                parameter.copy_(good)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The data was checked beforehand, so after the first step a bad value means divergence."""
        try:
            yield
        except ValueError as error:
            if self.step == 0:
                raise
            raise RuntimeError(
                f"Training diverged at step {self.step}. {error} The model keeps its parameters "
                "from before that step. Lower learning_rate."
            ) from None
