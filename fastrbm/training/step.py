"""One step of training, for every model, sampler and gradient.

Its state is tensors that it updates in place, and it reads nothing back from the device. So the
host can run ahead of a GPU, and a CUDA graph can replay it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fastrbm import _data
from fastrbm._backends import faults
from fastrbm._ranks import ALONE, Ranks
from fastrbm._torch import foreach_copy_
from fastrbm.training import states, trust
from fastrbm.training.adaptive import AdaptiveRate
from fastrbm.training.chains import Chains
from fastrbm.training.guard import Guard
from fastrbm.training.phases import Phases
from fastrbm.training.transforms import Update


class Batch(NamedTuple):
    rows: Any  # Or padded sequences
    lengths: Any = None
    further: Tensor | None = None  # Other rows, on which the adaptive rate tries its steps


class Outcome(NamedTuple):
    loss: Tensor
    auxiliary_loss: Tensor | None
    phases: Phases
    info: Any  # The sampler's


@dataclass(eq=False)
class Step:
    """Samples, takes the gradient, and updates the parameters.

    Attributes:
        prepare: Turns rows as they were read into checked rows for the loss. Without it, the loss
            checks them.
        trust_limit: In nats.
        importance: What one of this rank's rows counts for.
        wary: Whether a gradient whose square overflows, and would stall Adam for good, counts as a
            bad loss. That is for rows whose scale nothing has checked.
    """

    loss: Chains
    update: Update
    guard: Guard | None = None
    trust_limit: float | None = None
    adaptive: AdaptiveRate | None = None
    prepare: Callable[[Tensor], Tensor] | None = None
    autocast: torch.dtype | None = None
    ranks: Ranks = ALONE
    importance: float = 1.0
    wary: bool = False

    def __call__(self, batch: Batch) -> Outcome:
        # Each rank would raise a late error at another point, and leave the others waiting.
        with faults.deferred() if self.guard else nullcontext():
            return self._take(batch)

    def _take(self, batch: Batch) -> Outcome:
        outcome = self.gradients(batch)
        further = batch.further
        if self.prepare and further is not None:
            further = self.prepare(further)
        with _data.unchecked(), self._trust_region(outcome.phases):
            if self.adaptive:
                self.adaptive.advance(outcome.phases, further)
            else:
                self.update.step(outcome.phases)
        return outcome

    def gradients(self, batch: Batch) -> Outcome:
        """Leave the mean gradient of all ranks in the parameters, and show the guard the loss."""
        loss, rows = self.loss, self.prepare(batch.rows) if self.prepare else batch.rows
        # Within a caller's autocast block, the cache would outlast the step and hold old weights.
        lowered = self.autocast and torch.autocast(
            rows.device.type, self.autocast, cache_enabled=False
        )
        with _data.unchecked() if self.prepare else nullcontext(), lowered or nullcontext():
            value = loss(rows, batch.lengths)
        value.backward(inputs=(trained := self.update.trained()))
        grads = [x.grad for x in trained if x.grad is not None]
        phases = cast(Phases, loss.phases)
        outcome = Outcome(value.detach(), loss.auxiliary_loss, phases, loss.info)
        if self.ranks.size > 1:
            # One message carries the gradients, and all that the ranks must decide alike.
            shared = [*grads, *(x for x in outcome[:2] if x is not None)]
            weight = len(cast(Tensor, phases.data[0])) * self.importance
            foreach_copy_(shared, self.ranks.mean(shared, weight))
        if self.guard:
            spoiler = 0 * nn.utils.get_total_norm(grads) if self.wary else None
            self.guard.approve(outcome.loss if spoiler is None else outcome.loss + spoiler)
        return outcome

    def _trust_region(self, phases: Phases) -> AbstractContextManager[Tensor | None]:
        if self.trust_limit is None:
            return nullcontext()
        machine, energies = self.loss.model.machine, cast(Tensor, self.loss.energies)
        return trust.region(machine, phases, energies, self.trust_limit, self.ranks)

    def optimiser_state(self) -> dict[str, Any]:
        """Return the live tensors of the optimiser, by parameter, and of its transforms."""
        optimiser, named = self.update.optimiser, self.loss.model.named_parameters()
        state = {"moments": {name: optimiser.state[x] for name, x in named if x in optimiser.state}}
        for transform in self.update.transforms:
            state |= transform.state()
        return state | ({"rate": optimiser.param_groups[0]["lr"]} if self.adaptive else {})

    def state(self) -> dict[str, Any]:
        """Return all that a step changes, as it lies in memory."""
        return {
            "chains": self.loss.state(),
            "parameters": [x.detach() for x in self.loss.parameters() if x.requires_grad],
            "optimiser": self.optimiser_state(),
            "guard": self.guard.state() if self.guard else {},
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a copy of `state`."""
        self.update.zero_grad()
        self.loss.set_extra_state(state["chains"])
        states.load_into(self.state(), {**state, "chains": {}})
