"""The adaptive learning rate of Cho, Raiko and Ilin."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor

from fastrbm._arguments import amount
from fastrbm._backends.choice import without_autocast
from fastrbm._ranks import ALONE, Ranks
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.stack.stack import Stack
from fastrbm.training.centring import check_optimiser
from fastrbm.training.phases import Phases, check_layered, checked, joined
from fastrbm.training.transforms import Update
from fastrbm.training.trust import Trusted
from fastrbm.views.protocol import Partial


class AdaptiveRate:
    """Takes an optimiser's steps, each at the best of a few rates near the last one.

    A rate is scored by the likelihood of a further batch after the step, with the change in Z
    estimated from the chains' samples. For a deep model that is the mean-field bound.

    Args:
        optimiser: A torch optimiser or an `EnhancedGradient`. The rate starts from its own.
        upper_bound: The largest rate of any of its groups.
        change: The rates tried are the last one, and those that differ by this fraction.
        trust_limit: As for `EnhancedGradient`, which keeps its own.
        distributed: As for `EnhancedGradient`. The scores are then those of all ranks' rows.

    Example:
        >>> model = fastrbm.RBM(6, 4)
        >>> loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> loss(torch.ones(8, 6)).backward()
        >>> round(AdaptiveRate(model, sgd, upper_bound=0.1).step(loss.phases, torch.ones(8, 6)), 5)
        0.0101
    """

    def __init__(
        self,
        model: BoltzmannMachine,
        optimiser: torch.optim.Optimizer | Update,
        *,
        upper_bound: float,
        change: float = 0.01,
        trust_limit: float | None = None,
        distributed: bool | None = None,
    ) -> None:
        if not isinstance(optimiser, torch.optim.Optimizer | Update):
            raise TypeError(
                "optimiser must be a torch optimiser or an EnhancedGradient, not "
                f"{type(optimiser).__name__}."
            )
        self.model, self.optimiser = check_layered(model), optimiser
        self._ranks = Ranks.join(distributed, model.tensors().weights[0].device)
        if not isinstance(optimiser, Update):
            optimiser = Trusted(model, optimiser, (), trust_limit, self._ranks)
        elif trust_limit is not None:
            raise ValueError("Give trust_limit to the EnhancedGradient, which takes the steps.")
        self._update = optimiser
        check_optimiser(optimiser.optimiser, model)
        self.upper_bound, self.change = amount("upper_bound", upper_bound), amount("change", change)
        if self.change >= 1:
            raise ValueError(f"change must be below 1, not {change}.")
        amount("The optimiser's rate", self.rate)

    @property
    def rate(self) -> float:
        """The rate of the last step, in the group where it is largest."""
        return float(self._largest())

    def _largest(self) -> Tensor:
        rates = (group["lr"] for group in self._update.optimiser.param_groups)
        return reduce(torch.maximum, (torch.as_tensor(x, dtype=torch.float64) for x in rates))

    def _multiply(self, factor: Tensor) -> None:
        """A rate that is a tensor stays one, and is not read."""
        for group in self._update.optimiser.param_groups:
            rate = (factor * group["lr"]).clamp(max=self.upper_bound)
            is_tensor = isinstance(group["lr"], Tensor)
            group["lr"] = group["lr"].copy_(rate) if is_tensor else rate.item()

    def step(self, phases: Phases, batch: Any) -> float:
        """Take a step from the gradients that the parameters hold, and clear those.

        Args:
            phases: The rows that gave the gradients.
            batch: Other rows of the data, such as the next batch.

        Returns:
            The rate that was used.
        """
        self.advance(phases, batch)
        return self.rate

    @torch.no_grad()
    def advance(self, phases: Phases, batch: Any) -> None:
        """Do as `step`, without reading the rate. This is no part of the public API."""
        model, view = self.model, self.model.view()
        given, phases = phases, checked(phases, view)
        batch = view.typed(view.rows("batch", batch))
        with without_autocast(batch.device):
            data = checked(Phases(model.data_state(batch), phases.model), view).data
            learned = [x for x in model.parameters() if x.requires_grad]
            before = [x.clone() for x in learned]
            start = cast(Tensor, phases.log_weights) - view.sides().log_mass(0, phases.model)
            self._multiply((self.upper_bound / self._largest()).clamp(max=1))
            self._update.step(given)
            # The first is the rate as it is, which a tie keeps.
            one = batch.new_ones((), dtype=torch.float64)
            most = (self.upper_bound * one / self._largest()).clamp(max=1 + self.change)
            factors = torch.stack([one, (1 - self.change) * one, most])
            after = [x.clone() for x in learned]

            def moved(factor: Tensor) -> Stack:
                for x, old, new in zip(learned, before, after, strict=True):
                    torch.lerp(new, old, (1 - factor).to(x), out=x)
                return model.view()

            found = scores(map(moved, factors), joined(data, phases.model), start, self._ranks)
            moved(best := factors.take(found.argmax()))
            self._multiply(best)


def scores(stacks: Iterable[Stack], rows: Partial, start: Tensor, ranks: Ranks = ALONE) -> Tensor:
    """Return the data's mean log-probability under each stack, less a constant.

    ``rows`` is the data and then the chains, and ``start`` is the chains' log-weights less their
    unnormalised log-probabilities before the step.
    """
    n_chains, results = len(start), []
    for stack in stacks:
        mass = stack.sides().log_mass(0, rows)
        results += [mass[:-n_chains].mean(), (start + mass[-n_chains:]).logsumexp(0)]
    of_data, log_z = ranks.stack(torch.stack(results).view(-1, 2)).unbind(-1)
    return (of_data.mean(0) - log_z.logsumexp(0) + math.log(ranks.size)).nan_to_num(-math.inf)
