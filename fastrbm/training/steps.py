"""Choosing how `fit` starts and steps each part of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastrbm._arguments import amount, one_of
from fastrbm.models.layered import LayeredModel
from fastrbm.models.model import Model
from fastrbm.models.rbm import GaussianRBM
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.training import centring, networks, rates
from fastrbm.training.batches import Batches
from fastrbm.training.coordinates import GaussianSteps, ScaleFreeSteps, SpikeSlabSteps
from fastrbm.training.layered import LayeredSteps
from fastrbm.training.phases import Phases
from fastrbm.training.statistics import Statistics, check_precision, initialise


@dataclass(frozen=True)
class Options:
    """Those of `fit` that shape a step."""

    learning_rate: float | None
    network_rate: float | None
    gradient: str
    adaptive_rate: bool
    weight_decay: float
    min_std: float

    def check(self, model: Model | Recurrent) -> None:
        for name in ("learning_rate", "network_rate"):
            if getattr(self, name) is not None:
                amount(name, getattr(self, name))
        amount("weight_decay", self.weight_decay, zero=True)
        amount("min_std", self.min_std)
        one_of("gradient", self.gradient, centring.GRADIENTS)
        if not isinstance(model, LayeredModel) and (
            self.adaptive_rate or self.gradient != "centred"
        ):
            raise ValueError(
                "gradient and adaptive_rate apply only to an RBM or a DBM, of any visibles, "
                f"not to a {type(model).__name__}."
            )
        if self.network_rate is not None and model.machine is model:
            raise ValueError("network_rate applies only to a PIAF or a Recurrent model.")
        if isinstance(model.machine, SpikeSlabRBM) and not model.machine.constrained:
            raise ValueError(
                "fit needs a SpikeSlabRBM with constrained=True, as training could otherwise make "
                "its Z infinite."
            )


def start(
    model: Model | Recurrent, batches: Batches, pretrain: Callable[[], None] | None
) -> Statistics:
    """Start a model from its data, or by ``pretrain``, and return what its machine sees."""
    check_precision(model, batches.statistics)
    statistics = networks.start(model, batches.statistics, batches.measure)
    if pretrain:
        pretrain()
    else:
        initialise(model.machine, statistics)
    return statistics


class Steps:
    """The optimisers of a model's machine and of its networks."""

    def __init__(
        self,
        model: Model | Recurrent,
        batches: Batches,
        statistics: Statistics,
        n_steps: int,
        options: Options,
    ) -> None:
        machine, self.n_steps, self.statistics = model.machine, n_steps, statistics
        self.ceiling = 1.0  # On the share of the peak rate
        if networks.flow_of(model):
            # A flow has no variance to put a floor under, so its data gets one.
            batches.noise = options.min_std * batches.statistics.spread
        rate = options.learning_rate if options.network_rate is None else options.network_rate
        self.networks = networks.NetworkSteps(model, rate, options.weight_decay)

        default = _default_peak(model, n_steps, options)
        self.peak = peak = options.learning_rate or default
        shared: dict[str, Any] = {
            "weight_decay": options.weight_decay,
            "min_std": options.min_std,
            "ranks": batches.ranks,
        }
        scale_free: dict[str, Any] = {
            "peak": peak,
            "variance_peak": peak * rates.variance_boost(default, n_steps),
        }
        self.machine: LayeredSteps | ScaleFreeSteps | None = None
        if not any(x.requires_grad for x in machine.parameters()):
            return
        if isinstance(machine, SpikeSlabRBM):
            self.machine = SpikeSlabSteps(machine, statistics, **scale_free, **shared)
        elif isinstance(machine, GaussianRBM) and machine is not model:
            self.machine = GaussianSteps(machine, statistics, **scale_free, **shared)
        else:
            assert isinstance(machine, LayeredModel)
            another = batches.another if options.adaptive_rate else None
            self.machine = LayeredSteps(
                machine,
                statistics,
                batches.sample,
                peak=peak,
                gradient=options.gradient,
                another=another,
                **shared,
            )

    def largest_weight(self) -> float:
        return self.machine.largest_weight() if self.machine else 0.0

    def share(self, step: int) -> float:
        return min(rates.fraction(step, self.n_steps), self.ceiling)

    def take(self, step: int, phases: Phases) -> float:
        """Use and clear the parameters' gradients, and return the machine's rate."""
        share = self.share(step)
        self.networks.step(share)
        return self.machine.step(phases, share) if self.machine else self.peak * share

    def state_dict(self) -> dict[str, Any]:
        return {
            "statistics": vars(self.statistics),
            "ceiling": self.ceiling,
            "networks": self.networks.state_dict(),
            "machine": self.machine and self.machine.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ceiling = state.get("ceiling", 1.0)
        self.networks.load_state_dict(state["networks"])
        if self.machine:
            self.machine.load_state_dict(state["machine"])


def _default_peak(model: Model | Recurrent, n_steps: int, options: Options) -> float:
    machine = model.machine
    if options.adaptive_rate and isinstance(machine, LayeredModel):
        return rates.default_bound(machine)
    return rates.default_peak(machine, n_steps, enhanced=options.gradient == "enhanced")
