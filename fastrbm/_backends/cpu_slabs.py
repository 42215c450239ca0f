"""The adapter from the spike-and-slab ops to the native CPU module."""

from torch import Tensor

from fastrbm._backends import slabs, values
from fastrbm._backends.cpu_native import Runtime, native
from fastrbm._backends.slabs import Slabs


def sweeps(
    model: Slabs, key: Tensor, steps: int, betas: Tensor | None, runtime: Runtime
) -> list[Tensor]:
    """Return the state, and after it the log-weights if there are ``betas`` to anneal along."""
    given = model.batch, model.visible, model.weight, model, model.clamp, model.beta
    call, words = native.SlabCall(*given, runtime), key.tolist()
    results: list[Tensor] | None = (
        call.gibbs(*words, steps) if betas is None else call.anneal(*words, betas.contiguous())
    )
    if results is None or 0 in model.batch:
        values.check(slabs.conditions(model, betas))
    if results is None:
        slabs.explain_failed_draw(model)
    return results
