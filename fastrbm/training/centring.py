"""Optimiser steps in coordinates that do not depend on where the units' means lie.

With an offset ``k_l`` for each layer's input to the others (``h``, ``v``, or ``v / σ²``), a
coupling is written ``((x_l - k_l) W) · (x_{l+1} - k_{l+1})``, and the biases take up the difference
(Montavon and Müller, 2012). The model is the same, but a step in W no longer shifts every unit's
mean input. With each offset halfway between the data's mean and the model's, a plain step in these
coordinates is the enhanced gradient of Cho, Raiko and Ilin.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fastrbm._arguments import amount
from fastrbm._ranks import Ranks
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.training.phases import Phases, check_layered, checked, joined
from fastrbm.training.transforms import Constrain, Penalise, Trained, Transform
from fastrbm.training.trust import Trusted
from fastrbm.units.states import as_means

# The running midpoint spans several times as many steps as the usual momentum does.
_MIDPOINT_PACE = 0.02


class Centre(Transform):
    """Subclasses set ``means``, the value that each layer is measured from."""

    means: list[Tensor]

    def __init__(self, model: BoltzmannMachine, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks

    def _offsets(self, trained: Trained) -> list[Tensor]:
        biases, inputs = self.tensors.biases, self.model.sent(self.means)
        # An offset needs its neighbours' biases to be free to take it up.
        free = [True, *(bias in trained for bias in biases), True]
        return [x if free[i] and free[i + 2] else torch.zeros_like(x) for i, x in enumerate(inputs)]

    def _shift_biases(self, offsets: Sequence[Tensor], sign: int) -> None:
        weights, biases, _ = self.tensors
        for i, weight in enumerate(weights):
            biases[i].view(-1).addmv_(weight, offsets[i + 1], alpha=sign)
            biases[i + 1].view(-1).addmv_(weight.T, offsets[i], alpha=sign)

    def enter(self, phases: Phases, trained: Trained) -> None:
        weights, biases, log_variance = self.tensors = self.model.tensors()
        offsets = self._offsets(trained)
        grads = [(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in biases]
        if log_variance is not None and log_variance in trained and log_variance.grad is not None:
            log_variance.grad.addcmul_(offsets[0], weights[0] @ grads[1])
        for i, weight in enumerate(weights):
            if weight in trained and weight.grad is not None:
                weight.grad.addcmul_(offsets[i][:, None], grads[i + 1], value=-1)
                weight.grad.addcmul_(grads[i][:, None], offsets[i + 1], value=-1)
        self._shift_biases(offsets, 1)

    def leave(self, trained: Trained) -> None:
        self._shift_biases(self._offsets(trained), -1)


class AboutData(Centre):
    """Its offsets are running means of the batches, from layer ``first`` up."""

    def __init__(
        self,
        model: BoltzmannMachine,
        ranks: Ranks,
        means: list[Tensor],
        pace: float,
        first: int = 1,
    ) -> None:
        super().__init__(model, ranks)
        self.means, self.pace, self.first = means, pace, first

    def _features(self, phases: Phases) -> Tensor:
        """Return an RBM's mean features: the chains', less the gradient of their bias.

        That spares a product with the weights.
        """
        hidden, log_weights = phases.hidden, phases.log_weights
        if hidden is None or not hidden.is_floating_point():
            hidden = self.model.view().sides().means(1, [phases.model[0], None])[1]
        mean = hidden.mean(0) if log_weights is None else log_weights.exp() @ hidden
        grad = self.model.tensors().biases[1].grad
        return mean if grad is None else mean.sub_(grad.flatten())

    def follow(self, phases: Phases) -> None:
        data = cast(Sequence[Tensor], phases.data)
        if not all(x.is_floating_point() for x in data[self.first :]):
            data = [*map(as_means, self.model.view().units(), data)]
        latest = [x.mean(0) for x in data[self.first :]]
        latest = self.ranks.mean(
            latest if len(phases.data) > 1 else [*latest, self._features(phases)]
        )
        for mean, x in zip(self.means[self.first :], latest, strict=True):
            mean.lerp_(x, self.pace)

    def enter(self, phases: Phases, trained: Trained) -> None:
        self.follow(phases)
        super().enter(phases, trained)

    def state(self) -> dict[str, Any]:
        return {"offsets": self.means}


class AboutOwnCentre(AboutData):
    """Measures Gaussian visibles from their mean under the hidden offsets, even as it moves.

    Behind a flow or a GRU the data's mean is not fixed. About any other point, the weights of units
    that are mostly off would all grow in one direction, and make a mode far from the data.
    """

    def follow(self, phases: Phases) -> None:
        super().follow(phases)
        (weight,), (bias, _), _ = self.model.tensors()
        torch.addmv(bias, weight, self.means[1], out=self.means[0])

    def enter(self, phases: Phases, trained: Trained) -> None:
        super().enter(phases, trained)
        (weight,), (visible, hidden), log_variance = self.tensors
        if visible.grad is not None and hidden.grad is not None:
            visible.grad.addcdiv_(weight @ hidden.grad, cast(Tensor, log_variance).exp(), value=-1)

    def leave(self, trained: Trained) -> None:
        if (centre := self.tensors.biases[0]) in trained:
            self.means[0].copy_(centre)
        super().leave(trained)


class AboutMidpoint(Centre):
    """Its offsets lie halfway between the means of the two phases.

    An optimiser with a memory gets a running mean of those. The midpoint swings with the chains'
    shares of the modes, and it would apply old gradients about other offsets than their own. That
    overshoots, and each swing, whichever its direction, makes the weights grow.
    """

    def attach(self, optimiser: torch.optim.Optimizer) -> None:
        self.optimiser = optimiser

    def state(self) -> dict[str, Any]:
        """It has the running sums of the midpoints and of 1, where ``state_dict`` finds them."""
        groups, weights = self.optimiser.param_groups, self.model.tensors().weights
        if isinstance(self.optimiser, torch.optim.SGD) and not any(x["momentum"] for x in groups):
            return {}
        if (sums := groups[0].get("midpoints")) is None:
            sums = weights[0].new_zeros(len(weights[0]) + sum(x.shape[1] for x in weights) + 1)
        groups[0]["midpoints"] = sums.to(weights[0])
        return {"midpoints": groups[0]["midpoints"]}

    def enter(self, phases: Phases, trained: Trained) -> None:
        phases = checked(phases, view := self.model.view())
        assert phases.data[0] is not None and phases.log_weights is not None
        n_rows = len(phases.data[0])
        shares = torch.cat(
            [view.weights[0].new_full((n_rows,), 1 / n_rows), phases.log_weights.exp()]
        )
        sides = view.sides()
        visible, *hidden = sides.means(1, joined(phases.data, phases.model))
        units = view.visible_units(visible), *map(as_means, sides.units[1:], hidden)
        self.means = self.ranks.mean([0.5 * shares.to(x) @ x for x in units])
        if (sums := self.state().get("midpoints")) is not None:
            sums.lerp_(torch.cat([*self.means, sums.new_ones(1)]), _MIDPOINT_PACE)
            self.means = [*(sums[:-1] / sums[-1]).split([len(x) for x in self.means])]
        super().enter(phases, trained)
        self.before = self._input(trained)

    def leave(self, trained: Trained) -> None:
        super().leave(trained)
        self.after = self._input(trained)

    def _input(self, trained: Trained) -> Tensor:
        return self._offsets(trained)[0] @ self.tensors.weights[0]

    def shortened(self, undone: Tensor, trained: Trained) -> None:
        """As σ moves, a step that is straight in these coordinates bends in the hidden bias."""
        self.tensors.biases[1].add_(self.after.lerp(self.before, undone) - self._input(trained))


def check_optimiser(optimiser: torch.optim.Optimizer, model: BoltzmannMachine) -> None:
    held = {x for group in optimiser.param_groups for x in group["params"]}
    if held.isdisjoint(model.parameters()):
        raise ValueError("optimiser holds none of model's parameters. Build it from this model's.")


class EnhancedGradient(Trusted):
    """Makes a torch optimiser follow the enhanced gradient of Cho, Raiko and Ilin.

    With SGD, the weights follow the difference between the data's covariances and the model's. A
    step then gives the same model wherever a Gaussian unit's origin lies, and whichever value of a
    binary unit is called 1. Any optimiser but plain SGD measures the units from running means,
    which its ``state_dict`` keeps.

    Args:
        optimiser: An elementwise one over the model's parameters, such as SGD or Adam. Those that
            it does not hold count as frozen.
        weight_decay: Adds this times half the sum of the squared weights to the loss. Unlike the
            optimiser's own, it keeps those invariances.
        trust_limit: A step is shortened if it changes the rows' log-probabilities by a standard
            deviation of more than this many nats. By default it is `fit`'s. It may be infinite.
        distributed: Whether the means are taken over all ranks, which then step together. By
            default they are, under torchrun or in a process group.

    Example:
        >>> model = fastrbm.DBM([6, 5, 4])
        >>> loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
        >>> enhanced = EnhancedGradient(model, torch.optim.SGD(model.parameters(), lr=0.01))
        >>> loss(torch.ones(8, 6)).backward()
        >>> enhanced.step(loss.phases)
    """

    def __init__(
        self,
        model: BoltzmannMachine,
        optimiser: torch.optim.Optimizer,
        *,
        weight_decay: float = 0.0,
        trust_limit: float | None = None,
        distributed: bool | None = None,
    ) -> None:
        if not isinstance(optimiser, torch.optim.Optimizer):
            raise TypeError(f"optimiser must be a torch optimiser, not {type(optimiser).__name__}.")
        check_optimiser(optimiser, check_layered(model))
        self.weight_decay = amount("weight_decay", weight_decay, zero=True)
        ranks = Ranks.join(distributed, model.tensors().weights[0].device)
        self._penalty = Penalise([], weight_decay)
        chain = Constrain(model), AboutMidpoint(model, ranks), self._penalty
        super().__init__(model, optimiser, chain, trust_limit, ranks)

    def step(self, phases: Phases) -> None:
        """Take a step from the gradients that the parameters hold, and clear those."""
        check_optimiser(self.optimiser, self.model)
        self._penalty.weights, self._penalty.decay = self.model.tensors().weights, self.weight_decay
        super().step(phases)
