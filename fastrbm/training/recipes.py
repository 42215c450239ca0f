"""The optimiser, the coordinates and the limits with which `fit` steps each kind of model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fastrbm._arguments import amount, one_of
from fastrbm._ranks import Ranks
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.rbm import GaussianRBM
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.stack.certificate import is_plainly_finite, unbounded_neighbours
from fastrbm.stack.mean_field import posterior
from fastrbm.stack.stack import Stack
from fastrbm.training import centring, networks, rates, transforms, trust, whitening
from fastrbm.training.adaptive import AdaptiveRate
from fastrbm.training.batches import Batches
from fastrbm.training.chains import Chains
from fastrbm.training.guard import Guard
from fastrbm.training.hidden_scale import HiddenScale
from fastrbm.training.sparsity import PenaliseStack
from fastrbm.training.statistics import Statistics
from fastrbm.training.step import Step
from fastrbm.training.transforms import Penalise, Scale, Transform, Update

GRADIENTS = "centred", "whitened", "enhanced", "plain"

# The hidden offsets start from this many rows. They follow the batches at the first pace, or at the
# second behind a network.
_FIRST_ROWS, _PACE, _FAST_PACE = 128, 0.0275, 0.1

# Adam forgets sooner where networks keep changing what the machine sees.
SHORT_MEMORY = 0.9, 0.99

# A discrete unit takes full steps if it has this share of the typical column's spread.
_FULL_STEP_SPREAD = 0.25


@dataclass(frozen=True)
class Options:
    """Those of `fit` that shape a step."""

    learning_rate: float | None
    network_rate: float | None
    gradient: str
    adaptive_rate: bool
    weight_decay: float
    min_std: float
    l1: float = 0.0
    l1_squared: float = 0.0

    def check(self, model: Model | Recurrent) -> None:
        for name in ("learning_rate", "network_rate"):
            if getattr(self, name) is not None:
                amount(name, getattr(self, name))
        for name in ("weight_decay", "l1", "l1_squared"):
            amount(name, getattr(self, name), zero=True)
        amount("min_std", self.min_std)
        one_of("gradient", self.gradient, GRADIENTS)
        if not isinstance(model, BoltzmannMachine) and (
            self.adaptive_rate or self.gradient != "centred"
        ):
            raise ValueError(
                "gradient and adaptive_rate apply only to an RBM or a DBM, of any visibles, "
                f"not to a {type(model).__name__}."
            )
        if not isinstance(machine := model.machine, BoltzmannMachine):
            if self.l1 or self.l1_squared:
                raise ValueError(f"l1 and l1_squared do not apply to a {type(machine).__name__}.")
        else:
            _require_bounded_neighbours(machine.view())
        if self.network_rate is not None and model.machine is model:
            raise ValueError("network_rate applies only to a PIAF or a Recurrent model.")
        if isinstance(model.machine, SpikeSlabRBM) and not model.machine.constrained:
            raise ValueError(
                "fit needs a SpikeSlabRBM with constrained=True, as training could otherwise make "
                "its Z infinite."
            )

    def default_peak(self, machine: Model, n_steps: int) -> float:
        if self.adaptive_rate and isinstance(machine, BoltzmannMachine):
            return rates.default_bound(machine)
        return rates.run_peak(machine, n_steps, enhanced=self.gradient == "enhanced")


def _require_bounded_neighbours(stack: Stack) -> None:
    if is_plainly_finite(stack.layers):
        return
    if (first := unbounded_neighbours(stack.sides(torch.float64))) is not None:
        raise ValueError(
            f"fit cannot train this model, as its layers {first} and {first + 1} are both "
            "unbounded, so training could make Z infinite."
        )


def build(
    loss: Chains,
    batches: Batches,
    statistics: Statistics,
    options: Options,
    n_steps: int,
    done: int,
) -> tuple[Step, rates.Schedule]:
    """Return the step of a run that has ``done`` some of its steps, and the course of its rates."""
    model, machine, ranks = loss.model, loss.model.machine, batches.ranks
    if networks.flow_of(model):
        # A flow has no variance to put a floor under, so its data gets one.
        batches.noise = (options.min_std * batches.statistics.spread).to(batches.like)
    default = options.default_peak(machine, n_steps)
    peak, spread = options.learning_rate or default, statistics.spread.to(batches.like)
    wrapped_gaussian = isinstance(machine, GaussianRBM) and machine is not model

    parts: list[tuple[Sequence[Tensor], float, tuple[float, float]]]
    if wrapped_gaussian or isinstance(machine, SpikeSlabRBM):
        fast = peak * rates.variance_boost(default, n_steps)
        parts = [
            ([x], fast if name in ("log_variance", "log_precision") else peak, SHORT_MEMORY)
            for name, x in machine.named_parameters()
        ]
        chain = _scale_free(machine, spread, statistics.scatter, options, ranks)
    else:
        assert isinstance(machine, BoltzmannMachine)
        parts = [([*machine.parameters()], peak, (0.9, 0.999))]
        chain = layered(machine, statistics, batches.sample, options, ranks)
    chain = [
        *HiddenScale.of(machine, ranks, batches.generator),
        *_penalty(machine, spread, options),
        *chain,
    ]
    rate = options.learning_rate if options.network_rate is None else options.network_rate
    wrappers = networks.trained(model)
    parts += [(x, rate or networks.default_peak(width), SHORT_MEMORY) for x, width in wrappers]
    matrices = [x for network, _ in wrappers for x in network if x.ndim > 1]
    chain += [transforms.Clip([x for x, _ in wrappers]), Penalise(matrices, options.weight_decay)]

    adaptive = None
    if options.adaptive_rate and isinstance(machine, BoltzmannMachine):
        update = Update(torch.optim.SGD(_groups(parts), fused=True), chain)
        adaptive = AdaptiveRate(machine, update, upper_bound=peak, distributed=ranks.size > 1)
    else:
        update = adam(parts, chain)
    is_deep = isinstance(machine, BoltzmannMachine) and len(machine.tensors().weights) > 1
    is_limited = (
        is_deep or not machine.view().has_marginal or adaptive or options.gradient == "enhanced"
    )
    weights = judged_weights(machine, None if wrapped_gaussian else spread)
    step = Step(
        loss,
        update,
        Guard([*model.parameters()], weights, done, "Lower learning_rate."),
        trust.default_limit(machine) if is_limited else None,
        adaptive,
        batches.prepared,
        ranks=ranks,
        importance=batches.importance,
    )
    return step, rates.Schedule(update.optimiser, peak, n_steps, adaptive is not None)


def _penalty(machine: Model, spread: Tensor, options: Options) -> list[Transform]:
    if not isinstance(machine, BoltzmannMachine):
        return []
    weights, _, log_variance = machine.tensors()
    decay = 0 if all(x.is_leaf for x in weights) else options.weight_decay
    factors = options.l1, options.l1_squared, decay
    unit = None if log_variance is None else spread
    return [PenaliseStack(machine, unit, *factors)] if any(factors) else []


def _groups(parts: Sequence[tuple[Sequence[Tensor], float, Any]]) -> list[dict[str, Any]]:
    """Each group is launched apart, so parts that are stepped alike share one."""
    merged: dict[tuple[float, Any], list[Tensor]] = {}
    for parameters, peak, betas in parts:
        if learned := [x for x in parameters if x.requires_grad]:
            merged.setdefault((peak, betas), []).extend(learned)
    return [
        {"params": x, "peak": peak, "betas": betas, "lr": rates.as_tensor(peak, x[0])}
        for (peak, betas), x in merged.items()
    ]


def adam(
    parts: Sequence[tuple[Sequence[Tensor], float, tuple[float, float]]],
    chain: Sequence[Transform],
) -> Update:
    """Return Adam over ``parts`` of parameters, each with its peak rate and its betas.

    Its state is made here, and not in the first step, so that saved state can be copied into it.
    """
    optimiser = torch.optim.Adam(_groups(parts), fused=True)
    for x in (learned := Update(optimiser).trained()):
        moments = {name: torch.zeros_like(x) for name in ("exp_avg", "exp_avg_sq")}
        optimiser.state[x] = {"step": x.new_zeros((), dtype=torch.float32), **moments}
    return Update(optimiser, [*chain, transforms.Capturable(optimiser, learned[0].device)])


def _step_lengths(model: BoltzmannMachine, mean: Tensor) -> Tensor:
    """Return each discrete visible's share of a full step in its weights.

    Adam gives full steps even to the weights of a unit that the data never changes. Nothing in the
    data holds those, and together they grow a mode far from it, which no chain finds and which
    takes nearly all the probability.
    """
    chance: Tensor = model.domain.probability(mean)
    variance = (chance * (1 - chance)).clamp(min=1e-12)
    typical = variance.square().sum() / variance.sum()
    return ((variance / typical).sqrt() / _FULL_STEP_SPREAD).clamp(1e-3, 1)


def _scale(parameter: Tensor, unit: Tensor) -> list[Transform]:
    return [Scale(parameter, lambda: unit)] if ((unit - 1).abs() > 1e-6).any() else []


def _least_log_variance(spread: Tensor, options: Options) -> Tensor:
    return 2 * (spread.log() + math.log(options.min_std))


@torch.no_grad()
def hidden_means(model: BoltzmannMachine, rows: Tensor, ranks: Ranks) -> list[Tensor]:
    view = model.view()
    _, *hidden = posterior(view, view.typed(rows[:_FIRST_ROWS]))
    return ranks.mean([x.mean(0) for x in hidden])


def layered(
    model: BoltzmannMachine, statistics: Statistics, sample: Tensor, options: Options, ranks: Ranks
) -> list[Transform]:
    """Measure each layer from its offset, and the visibles in spreads of their columns."""
    weights, (bias, *_), log_variance = model.tensors()
    mean, spread = (x.to(bias, copy=True) for x in (statistics.mean, statistics.spread))
    chain: list[Transform] = [transforms.Constrain(model)]
    if options.gradient == "enhanced":
        chain.append(centring.AboutMidpoint(model, ranks))
    elif options.gradient != "plain":
        means = [mean, *hidden_means(model, sample, ranks)]
        chain.append(centring.AboutData(model, ranks, means, _PACE))
    if model.domain.discrete:
        unit = _step_lengths(model, mean)
    else:  # The built-in Gaussian visibles are shifted by their weights, and others multiplied.
        unit = 1 / spread if log_variance is None else spread
    if log_variance is not None:
        floor = transforms.VarianceFloor(log_variance, _least_log_variance(spread, options))
        chain += [floor, *_scale(bias, spread)]
    chain += [*_scale(weights[0], unit[:, None]), Penalise(weights, options.weight_decay)]
    if statistics.scatter is not None:
        # Steps of a share of the columns' spread would shake tight clusters apart.
        share = statistics.scatter.to(spread) / spread
        chain += [*_scale(bias, share), *_scale(weights[0], share[:, None])]
        unit = spread * share
    if options.gradient == "whitened":
        scale = unit if log_variance is None else 1 / unit
        found = ranks.first(lambda: whitening.shrinkage(sample, model.domain, scale))
        chain.append(whitening.Whiten(weights[0], found.to(bias)))
    return chain


def _scale_free(
    machine: Model, spread: Tensor, scatter: Tensor | None, options: Options, ranks: Ranks
) -> list[Transform]:
    """Coordinates that do not depend on the visibles' scale, even as that changes."""
    least, decay = _least_log_variance(spread, options), options.weight_decay
    bias = _scale(
        cast(Tensor, machine.visible_bias), spread if scatter is None else scatter.to(spread)
    )
    if isinstance(machine, SpikeSlabRBM):
        ceiling = transforms.PrecisionCeiling(machine, -least)
        chain = [*bias, ceiling, Penalise([machine.free_weight], decay)]
        if scatter is not None:  # Its slabs' means are large, and multiply each step.
            chain.append(
                Scale(machine.free_weight, lambda: 1 / machine.slab_mean.abs().clamp(min=1))
            )
        return chain
    assert isinstance(machine, GaussianRBM)
    means = [torch.zeros_like(spread), torch.full_like(machine.hidden_bias, 0.5)]
    return [
        transforms.Constrain(machine),
        centring.AboutOwnCentre(machine, ranks, means, _FAST_PACE),
        transforms.Standardise(machine.weight, machine.log_variance),
        *bias,
        transforms.VarianceFloor(machine.log_variance, least),
        Penalise([machine.weight], decay),
    ]


def judged_weights(machine: Model, spread: Tensor | None) -> Callable[[], list[Tensor]]:
    """Return the guard's measure: nats, and for Gaussian visibles ``spread``, or else their σ."""

    def weights() -> list[Tensor]:
        if isinstance(machine, SpikeSlabRBM):
            return [machine.free_weight]
        assert isinstance(machine, BoltzmannMachine)
        (first, *upper), _, log_variance = machine.tensors()
        if log_variance is not None:
            unit = torch.exp(0.5 * log_variance) if spread is None else spread
            first = torch.stack([first.amin(1), first.amax(1)]) / unit
        return [first, *upper]

    return weights
