"""What a call on the GPU kernels launches and allocates, as docs/gpu.md counts it."""

import op_calls
import pytest
import torch
from op_calls import example
from torch.utils._python_dispatch import TorchDispatchMode

from fastrbm._backends import choice, cuda, dispatch, verification

pytestmark = pytest.mark.kernels


class TorchOps(TorchDispatchMode):
    """Counts every allocation, view and kernel of torch's own."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += 1
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    ("op", "each_step"),
    [
        (op_calls.gibbs, 2),
        (op_calls.anneal, 2),
        (op_calls.tempered_gibbs, 4),
        (op_calls.mean_field, 2),
    ],
)
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_further_step_allocates_nothing_and_launches_the_least(
    gpu_backend, monkeypatch, name, op, each_step
):
    backend, counts = gpu_backend(name), []
    from fastrbm._backends.triton import launch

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
            length = {"betas": [1.0] * (steps + 1)} if op is op_calls.anneal else {"steps": steps}
            op(*example("GB", 4), **length)
    _, (launched, torch_ops), longer = counts
    assert launched > 0 and torch_ops > 0
    assert longer == (launched + (each_step if name == "triton" else 0), torch_ops)
