"""Training on batches that arrive one by one, with no end known."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from fastrbm._backends.choice import without_autocast
from fastrbm._ranks import ALONE, seeded
from fastrbm._transfers import send
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.scaled import Scaled
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.training import (
    balance,
    centring,
    clusters,
    jumps,
    memory,
    networks,
    rates,
    recipes,
    states,
    transforms,
    trust,
)
from fastrbm.training.batches import drawn, generator_on
from fastrbm.training.guard import Guard
from fastrbm.training.hidden_scale import HiddenScale
from fastrbm.training.loss import ContrastiveLoss
from fastrbm.training.step import Batch, Step

_CHAINS, _SWEEPS = 128, 10

# The rate rises for this many steps, to this share of the one that `fit` peaks at.
_WARM_UP, _SHARE = 30, 0.4

# Real rows get noise of this many standard deviations, as a floor under what is learned.
_NOISE = 0.01

# A stream has no statistics to step by. So its offsets follow the batches at this pace, and this
# epsilon keeps Adam from giving full steps to the weights of a column that hardly ever changes.
_PACE, _EPSILON = 0.1, 1e-3


class Stream:
    """The chains and the optimiser of a model. It is pickled as plain tensors, and no rows.

    Args:
        age: The steps that the model has had already.
        sample: Some recent rows.
    """

    def __init__(
        self, scaled: Scaled, generator: torch.Generator, age: int, sample: Tensor
    ) -> None:
        view = cast(jumps.Jumpable, scaled.base.machine.view())
        self._build(scaled, generator, age, 0, jumps.are_worthwhile(view, sample, tempered=False))
        if isinstance(machine := scaled.base.machine, BoltzmannMachine):
            rows = scaled.base.encoded_rows("X", scaled.encode(sample)).to(
                next(scaled.parameters())
            )
            means = [rows.mean(0), *recipes.hidden_means(machine, rows, ALONE)]
            states.load_into(self.step.optimiser_state(), {"offsets": means})

    def _build(
        self,
        scaled: Scaled,
        generator: torch.Generator,
        age: int,
        steps: int,
        jump: bool,
        clustered: bool = False,
        next_look: int = 0,
    ) -> None:
        self.scaled, self.age, self.steps = scaled, age, steps
        self.clustered, self.next_look = clustered, next_look
        self.generator = generator = generator_on(scaled.scale.device, generator)
        model, machine = scaled.base, scaled.base.machine
        wrappers = networks.trained(model)
        chain: list[transforms.Transform] = [transforms.Clip([x for x, _ in wrappers])]
        if isinstance(machine, BoltzmannMachine):
            weights, biases, log_variance = machine.tensors()
            means = list(map(torch.zeros_like, biases))
            chain += HiddenScale.of(machine, ALONE, generator)
            chain.append(centring.AboutData(machine, ALONE, means, _PACE, first=0))
            if log_variance is not None:
                chain.append(transforms.Standardise(weights[0], log_variance))
                chain.append(transforms.Scale(biases[0], lambda: torch.exp(0.5 * log_variance)))
        # The machine comes first, and has no fixed peak.
        peaks: list[tuple[list[Tensor], float]]
        peaks = [
            ([*machine.parameters()], 0.0),
            *((x, networks.default_peak(n)) for x, n in wrappers),
        ]
        update = recipes.adam([(x, peak, recipes.SHORT_MEMORY) for x, peak in peaks], chain)
        update.optimiser.param_groups[0]["eps"] = _EPSILON
        loss = ContrastiveLoss(
            model, Gibbs(_SWEEPS), n_chains=_CHAINS, reweight=True, jump=jump, generator=generator
        )
        self.step = Step(
            loss, update, None, trust.default_limit(machine), prepare=self._prepared, wary=True
        )

    def _prepared(self, rows: Tensor) -> Tensor:
        rows, binary = self.scaled.encode(rows), self.scaled.base.binary
        like = next(self.scaled.parameters())
        return drawn(rows.to(like), binary, None if binary else _NOISE, self.generator)

    @torch.enable_grad()
    def learn(self, batches: Iterable[Tensor], ceiling: float) -> None:
        """Take a step for each batch, at rates of at most ``ceiling``."""
        step, device = self.step, self.scaled.scale.device
        machine, weights = (
            step.loss.model.machine,
            recipes.judged_weights(step.loss.model.machine, None),
        )
        done = self.age + self.steps
        step.guard = guard = Guard(
            [*step.loss.parameters()], weights, done, "Look for outliers in X."
        )
        step.update.zero_grad()
        with guard.restoring(), guard.watching(), without_autocast(device):
            for rows in batches:
                self.steps += 1
                age, rise = self.age + self.steps, min(1.0, self.steps / _WARM_UP) ** 2
                for group in step.update.optimiser.param_groups:
                    rate = _SHARE * rates.default_peak(machine, age)
                    if group["peak"]:
                        rate = min(_SHARE * group["peak"], 0.1 / math.sqrt(age))
                    group["lr"].fill_(rise * min(ceiling, rate))
                step(Batch(send(rows, device)))
            guard.check()

    def balance(self, recent: Tensor) -> None:
        """Give any clusters the shares that they have in these rows, which the rate's noise upsets.

        The first rows may not show them, so it looks again whenever the steps have doubled.
        """
        model, rows = self.scaled.base, send(recent, self.scaled.scale.device)
        if not self.clustered and self.steps >= self.next_look:
            self.clustered = clusters.is_clustered(recent, model.machine.domain)
            self.next_look = 2 * self.steps
            self.step.loss.jump = self.step.loss.jump or self.clustered
        if self.clustered:
            rows = self._prepared(rows)
            with without_autocast(rows.device):
                balance.on_rows(model, rows)

    def __getstate__(self) -> dict[str, Any]:
        loss, names = (
            self.step.loss,
            ("scaled", "generator", "age", "steps", "clustered", "next_look"),
        )
        settings = {name: getattr(self, name) for name in names} | {"jump": loss.jump}
        chains = loss.state() | {"scouts": None}
        # Scouts and chains start again at rows of the data, and may not have left them.
        if chains["chains"] is not None:
            machine = self.scaled.base.machine
            generator = seeded(self.age + self.steps, self.scaled.scale.device)
            chains["chains"] = new = memory.stand_ins(machine.view(), chains["chains"], generator)
            if chains["weighing"] is not None:
                with torch.no_grad():
                    chains["weighing"] = chains["weighing"][0], machine.state_energy(new)
        return {"settings": settings, "chains": chains, "optimiser": self.step.optimiser_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(**state["settings"])
        self.step.loss.set_extra_state(state["chains"])
        states.load_into(self.step.optimiser_state(), state["optimiser"])
