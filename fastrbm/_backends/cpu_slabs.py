"""The adapter from the spike-and-slab ops to the native CPU module."""

import contextlib

import torch
from torch import Tensor

from fastrbm._backends import slabs, values
from fastrbm._backends.cpu_native import Runtime, address, matrix, native, operand
from fastrbm._backends.slabs import Slabs


def sweeps(
    model: Slabs, key: Tensor, steps: int, betas: Tensor | None, runtime: Runtime
) -> list[Tensor]:
    """Return the state, and after it the log-weights if there are ``betas`` to anneal along."""
    weight = model.weight
    results = [weight.new_empty(shape) for shape in model.shapes()]
    outputs, annealing = [x.data_ptr() for x in results], (0, 0)
    if betas is not None:
        betas = betas.contiguous()
        results.append(weight.new_empty(model.batch, dtype=torch.float64))
        annealing = address(betas), results[-1].data_ptr()
    described = (
        *(*weight.shape, matrix(weight), matrix(model.modulation)),
        *(operand(model.visible), operand(model.clamp, torch.bool)),
        *map(operand, (model.precision, model.spike_bias, model.slab_mean, model.beta)),
    )
    if 0 in model.batch:
        values.check(slabs.conditions(model, betas))
    with contextlib.suppress(native.BadValue):
        native.spike_slab_sweeps(
            model.batch, described, *outputs, *key.tolist(), steps, *annealing, runtime
        )
        return results
    values.check(slabs.conditions(model, betas))
    slabs.explain_failed_draw(model)
