"""Training on batches that arrive one by one, with no end known."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastrbm import PIAF, ContrastiveLoss, Gibbs, Scaled
from fastrbm.sklearn._steps import MachineSteps
from fastrbm.training import jumps, networks, rates

# A smaller batch is filled up with recent rows. The chains jump to the modes of the batch, so it
# must show them all.
_FULL_BATCH = 64
_CHAINS, _SWEEPS = 128, 10

# The rate rises for this many steps, to this share of the one that `fit` peaks at.
_WARM_UP, _SHARE = 30, 0.4

# Real rows get noise of this many standard deviations, as a floor under what is learned.
_NOISE = 0.01


class Stream:
    """The chains and the optimiser of a model.

    Args:
        age: The steps that the model has had already.
    """

    def __init__(
        self, scaled: Scaled, generator: torch.Generator, age: int, recent: Tensor
    ) -> None:
        self.scaled, self.generator, self.age, self.steps = scaled, generator, age, 0
        model, machine = scaled.base, scaled.base.machine
        view = cast(jumps.Jumpable, machine.view())
        jump = jumps.are_worthwhile(view, recent, tempered=False)
        self.loss = ContrastiveLoss(
            model, Gibbs(_SWEEPS), n_chains=_CHAINS, reweight=True, jump=jump, generator=generator
        )
        self.machine, self.networks = MachineSteps(machine), None
        if isinstance(model, PIAF):
            self.networks = torch.optim.Adam(model.flow.parameters(), betas=(0.9, 0.99), fused=True)

    @torch.enable_grad()
    def step(self, rows: Tensor, recent: Tensor, ceiling: float) -> None:
        """Learn from a batch, at a rate of at most ``ceiling``."""
        model, age = self.scaled.base, self.age + self.steps + 1
        model.zero_grad()
        self.loss(self._batch(rows, recent)).backward()
        gradients = [x.grad for x in model.parameters() if x.grad is not None]
        if not nn.utils.get_total_norm(gradients).isfinite():
            self.loss.set_extra_state(dict.fromkeys(self.loss.get_extra_state()))
            raise RuntimeError(
                f"Training diverged at step {age}. The model keeps its parameters from before that "
                "step. Look for outliers in X."
            )
        self.steps += 1
        rise = min(1.0, self.steps / _WARM_UP) ** 2
        assert self.loss.phases is not None
        rate = min(ceiling, _SHARE * rates.default_peak(model.machine, age))
        self.machine.step(self.loss.phases, rise * rate)
        if isinstance(model, PIAF) and self.networks is not None:
            rate = _SHARE * networks.default_peak(max((model.n_visible, *model.hidden)))
            self.networks.param_groups[0]["lr"] = rise * min(ceiling, rate, 0.1 / math.sqrt(age))
            self.networks.step()
        model.zero_grad()

    def _batch(self, rows: Tensor, recent: Tensor) -> Tensor:
        source: dict[str, Any] = {"generator": self.generator, "device": "cpu"}
        picks = torch.randint(len(recent), (max(0, _FULL_BATCH - len(rows)),), **source)
        batch = torch.cat([rows, recent[picks]])
        if self.scaled.base.binary:
            return torch.bernoulli(batch, generator=self.generator)
        batch = self.scaled.encode(batch)
        return batch + _NOISE * torch.randn(batch.shape, **source).to(batch)
