"""A torch optimiser's step in other coordinates than the model's.

Each transform takes the parameters and their gradients to its coordinates, in place, and after the
optimiser's step takes the parameters back.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fastrbm._backends import faults
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.training import masks
from fastrbm.training.phases import Phases

# The parameters that the step may move.
Trained = Collection[Tensor]

# A gradient is cut to this many times the running mean of its norm, which moves at this pace. A
# flow's gradient on one odd row can be thousands of times the usual, and would stall Adam.
_LONGEST, _PACE = 2.0, 0.1


class Transform:
    def attach(self, optimiser: torch.optim.Optimizer) -> None:
        """Learn which optimiser will step."""

    def held(self) -> dict[Tensor, Tensor]:
        """Return the entries of any parameters that no transform and no step may move."""
        return {}

    def enter(self, phases: Phases, trained: Trained) -> None:
        """Act before the optimiser does."""

    def leave(self, trained: Trained) -> None:
        """Act after it."""

    def shortened(self, undone: Tensor, trained: Trained) -> None:
        """Act after this share of the step has been undone, in the model's coordinates."""

    def state(self) -> dict[str, Any]:
        """Return the tensors that a checkpoint must keep, under names of their own."""
        return {}


class Update:
    """An optimiser within transforms, of which the first is the outermost.

    No transform moves a weight whose gradient a hook has zeroed.
    """

    def __init__(
        self, optimiser: torch.optim.Optimizer, transforms: Sequence[Transform] = ()
    ) -> None:
        self.optimiser, self.transforms = optimiser, transforms
        for transform in transforms:
            transform.attach(optimiser)

    def trained(self) -> list[Tensor]:
        groups = self.optimiser.param_groups
        return [x for group in groups for x in group["params"] if x.requires_grad]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as the optimiser does. `step` does so too."""
        self.optimiser.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, phases: Phases) -> None:
        """Take a step from the gradients that the parameters hold, and clear those."""
        trained, entered = set(self.trained()), []
        held = masks.held(trained) if self.transforms else {}
        for transform in self.transforms:
            named = transform.held().items()
            held |= {
                x: y | held.get(x, False) for x, y in named if x in trained and x.grad is not None
            }
        try:
            for transform in self.transforms:
                before = {x: x.clone() for x in held}
                transform.enter(phases, trained)
                entered.append((transform, before))
                for x, entries in held.items():
                    cast(Tensor, x.grad).masked_fill_(entries, 0)
            self.optimiser.step()
        finally:
            for transform, before in reversed(entered):
                transform.leave(trained)
                for x, entries in held.items():
                    torch.where(entries, before[x], x, out=x)
        for parameter in trained:
            parameter.grad = None


@dataclass(eq=False)
class Capturable(Transform):
    """Torch's Adam wants to be told of a capture, and warns if it is told and there is none."""

    optimiser: torch.optim.Optimizer
    device: torch.device

    def enter(self, phases: Phases, trained: Trained) -> None:
        for group in self.optimiser.param_groups:
            group["capturable"] = faults.is_capturing(self.device)


@dataclass(eq=False)
class Penalise(Transform):
    """Adds ``decay`` times half the sum of the squared weights to the loss."""

    weights: Sequence[Tensor]
    decay: float

    def enter(self, phases: Phases, trained: Trained) -> None:
        for weight in self.weights if self.decay else ():
            if weight in trained and weight.grad is not None:
                weight.grad.add_(weight, alpha=self.decay)


@dataclass(eq=False)
class Scale(Transform):
    """Measures a parameter in ``unit()``, which broadcasts against it."""

    parameter: Tensor
    unit: Callable[[], Tensor]

    def enter(self, phases: Phases, trained: Trained) -> None:
        if self.parameter in trained:
            self.entered = self.unit()
            self.parameter.div_(self.entered)
            if self.parameter.grad is not None:
                self.parameter.grad.mul_(self.entered)

    def leave(self, trained: Trained) -> None:
        if self.parameter in trained:
            self.parameter.mul_(self.entered)


class Standardise(Scale):
    """Measures the weights of Gaussian visibles in σ, and has them follow σ as it moves.

    Behind a flow or a GRU, the spread that an RBM has to explain changes many times over.
    """

    def __init__(self, weight: Tensor, log_variance: Tensor) -> None:
        super().__init__(weight, lambda: torch.exp(0.5 * log_variance)[:, None])
        self.log_variance = log_variance

    def enter(self, phases: Phases, trained: Trained) -> None:
        weight, grad = self.parameter, self.log_variance.grad
        if weight.grad is not None and grad is not None:
            grad.add_(torch.linalg.vecdot(weight, weight.grad), alpha=0.5)
        super().enter(phases, trained)

    def leave(self, trained: Trained) -> None:
        self.entered = self.unit()
        super().leave(trained)


@dataclass(eq=False)
class VarianceFloor(Transform):
    log_variance: Tensor
    least: Tensor

    def leave(self, trained: Trained) -> None:
        if self.log_variance in trained:
            self.log_variance.clamp_(min=self.least)


@dataclass(eq=False)
class PrecisionCeiling(Transform):
    """The same floor for a spike-and-slab RBM, whose precision is highest with every spike on."""

    model: SpikeSlabRBM
    most: Tensor

    def leave(self, trained: Trained) -> None:
        log_precision, shares = self.model.log_precision, self.model.log_modulation
        if log_precision in trained:
            added = 0 if shares is None else softplus(shares.logsumexp(1))
            log_precision.clamp_(max=self.most - added)
        elif shares is not None and shares in trained:
            room = (self.most - log_precision).expm1().clamp(min=1e-6).log()
            shares -= (shares.logsumexp(1) - room).clamp(min=0)[:, None]


@dataclass(eq=False)
class Constrain(Transform):
    """Keeps a model's masks, and its gauge."""

    model: BoltzmannMachine

    def held(self) -> dict[Tensor, Tensor]:
        return {weight: ~mask for weight, mask in self.model.weight_masks().items()}

    def leave(self, trained: Trained) -> None:
        if self.model.domain.categories:
            # A hook may tie a weight to zero, which leaves it no gauge to choose.
            self.model.settle_gauge({x for x in trained if not masks.may_be_masked(x)})


class Clip(Transform):
    """Cuts each network's gradient to a multiple of its usual norm."""

    def __init__(self, networks: Sequence[Sequence[Tensor]]) -> None:
        self.networks, self.usual = networks, [first.new_zeros(()) for first, *_ in networks]

    def enter(self, phases: Phases, trained: Trained) -> None:
        for parameters, usual in zip(self.networks, self.usual, strict=True):
            if grads := [x.grad for x in parameters if x.grad is not None]:
                norm = nn.utils.get_total_norm(grads)
                torch.where(usual > 0, usual, norm, out=usual)
                # Torch would read a limit that is a tensor, so the norm is made relative instead.
                nn.utils.clip_grads_with_norm_(parameters, _LONGEST, (norm / usual).nan_to_num())
                usual.lerp_(norm.minimum(_LONGEST * usual), _PACE)

    def state(self) -> dict[str, Any]:
        return {"norms": self.usual}
