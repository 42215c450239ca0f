"""What a call on the GPU kernels launches and allocates, as docs/gpu.md counts it."""

import pytest
import quick_interpreter
import torch
from op_calls import example
from oracle import random_layers
from torch.utils._python_dispatch import TorchDispatchMode

from fastrbm import ops
from fastrbm._backends import choice, cuda, dispatch, verification

pytestmark = pytest.mark.kernels


class TorchOps(TorchDispatchMode):
    """Counts every allocation, view and kernel of torch's own."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += 1
        return function(*arguments, **options or {})


OPS = "gibbs", "anneal", "tempered_gibbs", "mean_field"
# Triton's launches for a step of each of those.
EACH_STEP = {"GB": (2, 2, 4, 2), "CB": (3, 3, 5, 3), "BC": (3, 3, 5, 3), "CC": (2, 2, 4, 4)}


def call(op, kinds, steps):
    state, model = example(kinds, 3, 4)
    base = random_layers(kinds, model.sizes)
    options = {
        "gibbs": {"steps": steps},
        "anneal": {"base": base, "betas": [1.0] * (steps + 1)},
        "tempered_gibbs": {"base": base, "betas": [0.5, 0.75, 1.0], "steps": steps},
        "mean_field": {"steps": steps, "clamp": [torch.arange(model.sizes[0]) < 2, None]},
    }
    getattr(ops, op)(state, *model, **options[op])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("kinds", EACH_STEP)
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_further_step_allocates_nothing_and_launches_the_least(
    gpu_backend, monkeypatch, name, op, kinds
):
    backend, counts = gpu_backend(name), []
    from fastrbm._backends.triton import launch

    if name == "triton" and launch.INTERPRETED:
        quick_interpreter.install(monkeypatch)
    launches, run = [], dispatch.Dispatcher._run
    owner, attribute = (launch.Launch, "__call__") if name == "triton" else (cuda, "_checked")
    real = getattr(owner, attribute)

    def counted_launch(*arguments):
        launches.append(1)
        # The interpreter uses torch itself.
        with torch.utils._python_dispatch._disable_current_modes():
            return real(*arguments)

    def counted_run(*arguments):
        launches.clear()
        with TorchOps() as mode:
            result = run(*arguments)
        counts.append((len(launches), mode.count))
        return result

    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_passed", set())
    monkeypatch.setattr(dispatch.Dispatcher, "_run", counted_run)
    monkeypatch.setattr(owner, attribute, counted_launch)
    with choice.force(backend):
        for steps in (2, 2, 3):
            call(op, kinds, steps)
    _, (launched, torch_ops), longer = counts
    assert launched > 0 and torch_ops > 0
    each_step = EACH_STEP[kinds][OPS.index(op)] if name == "triton" else 0
    assert longer == (launched + each_step, torch_ops)
