"""Opening a transformer that release 0.1 pickled."""

import sys
from types import SimpleNamespace
from typing import Any

from fastrbm._ranks import ALONE
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.sklearn._recent import Recent
from fastrbm.training import memory, stream
from fastrbm.training.migration import moments

# Its pickles name these two classes, in these two modules. Only their attributes are needed.
Stream = MachineSteps = SimpleNamespace
sys.modules["fastrbm.sklearn._stream"] = sys.modules["fastrbm.sklearn._steps"] = sys.modules[
    __name__
]


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    state = {"hidden_units": "bernoulli", **state}
    if "_kept" in state:  # Training rows, which the next pickle will not hold
        scaled = state["model_"]
        state["_recent"] = Recent.of(rows := state.pop("_kept"))
        memory.remember(scaled.base, scaled.encode(rows), ALONE)
    if not isinstance(old := state.get("_stream"), Stream):
        return state
    model = old.scaled.base
    order = [*model.machine.parameters()]
    if isinstance(model.machine, BoltzmannMachine):
        weights, biases, log_variance = model.machine.tensors()
        order = [*weights, *biases, *([] if log_variance is None else [log_variance])]
    optimiser: dict[str, Any] = {"moments": moments(model, order, old.machine.adam.state_dict())}
    if old.networks:
        optimiser["moments"] |= moments(
            model, [*model.flow.parameters()], old.networks.state_dict()
        )
    if old.machine.means:
        optimiser["offsets"] = old.machine.means
    new = stream.Stream.__new__(stream.Stream)
    settings = {name: getattr(old, name) for name in ("scaled", "generator", "age", "steps")}
    settings["jump"] = old.loss.jump
    new.__setstate__({"settings": settings, "chains": old.loss.state(), "optimiser": optimiser})
    return {**state, "_stream": new}
