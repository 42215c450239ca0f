"""The spike-and-slab RBM: sweeps, annealing and the free energy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import slabs
from fastrbm._backends.choice import autocasting, choose
from fastrbm._backends.slabs import Slabs
from fastrbm.ops._checks import Arguments
from fastrbm.ops._crossing import MISFIT, as_samples, count_steps, is_key
from fastrbm.ops._product import precise_product
from fastrbm.ops._random import define_random, resolve_key, sampling_mode
from fastrbm.ops._spike_slab_units import SpikeSlab


def spike_slab_gibbs(
    visible: Tensor,
    weight: Tensor,
    units: SpikeSlab,
    *,
    steps: int = 1,
    beta: Tensor | float | None = None,
    clamp: Tensor | None = None,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run ``steps`` sweeps, each of which draws the spikes, the slabs and then the visibles.

    The op does not check that the model has a distribution: see `SpikeSlab`.

    Args:
        visible: ``(..., n_visible)``, where the chains start.
        weight: ``(n_visible, n_hidden)``.
        beta: An inverse temperature in [0, 1] that broadcasts against ``(...)``. It multiplies the
            weight and the modulation.
        clamp: A boolean mask that broadcasts against the visibles; true means held.

    Returns:
        The visibles, the spikes and the slabs, in the weight's dtype and without gradient.

    Example:
        >>> state = spike_slab_gibbs(torch.zeros(5, 3), torch.eye(3, 2) / 2, SpikeSlab(1.0, 0.0))
        >>> [tuple(x.shape) for x in state]
        [(5, 3), (5, 2), (5, 2)]
    """
    steps = count_steps(steps, least=1)
    _, model = checked(visible, weight, units, clamp, beta)
    state = _GIBBS(*model, resolve_key(weight, generator, key, "weight"), steps)
    visible, spike, slab = as_samples(state, weight)
    return visible, spike, slab


def spike_slab_anneal(
    visible: Tensor,
    weight: Tensor,
    units: SpikeSlab,
    *,
    betas: Tensor | Sequence[float],
    log_weights: Tensor | None = None,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Carry chains from ``betas[0]`` to ``betas[-1]``, and weigh them.

    Each step weighs the visibles at its new β against the old, and then sweeps at the new. If the
    chains start as samples at ``betas[0]``, the mean of ``exp(log_weights)`` is an unbiased
    estimate of ``Z(betas[-1]) / Z(betas[0])``. After two zeros in ``betas``, any start will do.

    The arguments are those of `spike_slab_gibbs` and of `anneal`.

    Returns:
        The state at ``betas[-1]``, and float64 log-weights of shape ``(...)``.
    """
    arguments, model = checked(visible, weight, units)
    betas = arguments.betas(betas)
    if log_weights is not None:
        arguments.placed("log_weights", log_weights, torch.float64)
        arguments.join_batch("log_weights", log_weights.shape)
    key = resolve_key(weight, generator, key, "weight")
    *state, change = _ANNEAL(arguments.batch, *model[1:], key, betas)
    visible, spike, slab = as_samples(state, weight)
    return (visible, spike, slab), change if log_weights is None else log_weights.detach() + change


def spike_slab_free_energy(
    visible: Tensor, weight: Tensor, units: SpikeSlab, *, beta: Tensor | float | None = None
) -> Tensor:
    """Return ``-log Σ_h ∫ exp(-E) ds`` in nats: ``(..., n_visible) -> (...)``.

    The result is float32, or float64 for a float64 weight, and is differentiable in every tensor.
    This is plain torch, and reads no values, so it checks none.

    Example:
        >>> spike_slab_free_energy(torch.ones(2), torch.zeros(2, 1), SpikeSlab(1.0, 0.0))
        tensor(-0.6121)
    """
    _, model = checked(visible, weight, units, None, beta)
    return slabs.free_energy(model, precise_product if autocasting(weight.device) else torch.matmul)


def checked(
    visible: Tensor,
    weight: Tensor,
    units: SpikeSlab,
    clamp: Tensor | None = None,
    beta: Tensor | float | None = None,
) -> tuple[Arguments, Slabs]:
    """Check a call without reading its values, and return it in the form that backends take."""
    arguments = Arguments([weight], lone_name="weight")
    if not isinstance(units, SpikeSlab):
        raise TypeError(f"units must be an ops.SpikeSlab, not {type(units).__name__}.")

    def spread(tensor: Tensor, layer: int) -> Tensor:
        shape, size = tensor.shape, arguments.sizes[layer]
        return tensor if shape and shape[-1] == size else tensor.expand(*shape[:-1], size)

    def vector(name: str, value: Tensor | float, layer: int) -> Tensor:
        tensor = arguments.parameter(name, value, layer)
        if tensor.ndim > 1:
            raise ValueError(
                f"{name} must be the same in every row, but its shape is {tuple(tensor.shape)}."
            )
        return spread(tensor, layer)

    visible, modulation = arguments.units("visible", visible, 0), units.modulation
    precision = vector("units.precision", units.precision, 0)
    slab_mean = vector("units.slab_mean", units.slab_mean, 1)
    spike_bias = spread(arguments.parameter("units.spike_bias", units.spike_bias, 1), 1)
    if modulation is not None:
        modulation = arguments.floats("units.modulation", modulation)
        if modulation.shape != weight.shape:
            raise ValueError(
                f"units.modulation must have the shape of weight, {tuple(weight.shape)}, not "
                f"{tuple(modulation.shape)}."
            )
    if clamp is not None:
        clamp = arguments.mask("clamp", clamp, 0)
    column = None if beta is None else _column(arguments, beta)
    weight = arguments.floats("weight", weight)
    model = visible, weight, precision, spike_bias, slab_mean, modulation, clamp, column
    return arguments, Slabs(arguments.batch, *model)


def _column(arguments: Arguments, beta: Tensor | float) -> Tensor:
    """Check the inverse temperatures, and return them as ``(..., 1)``."""
    if not isinstance(beta, Tensor):
        return arguments.parameter("beta", beta, 0)[None]
    if arguments.placed("beta", beta).is_complex():
        raise TypeError(f"beta must be real, not {beta.dtype}.")
    arguments.join_batch("beta", beta.shape)
    return beta.to(arguments.compute_dtype).unsqueeze(-1)


def _broadcasts(shape: Sequence[int], batch: Sequence[int]) -> bool:
    lead = len(batch) - len(shape)
    return lead >= 0 and all(n in (1, batch[axis]) for axis, n in enumerate(shape, lead))


def _fits(model: Slabs, key: Tensor) -> bool:
    """Whether a direct call of ``torch.ops.fastrbm`` is safe for the kernels."""
    batch, visible, weight, precision, spike_bias, slab_mean, modulation, clamp, beta = model
    shape, dtype, device = weight.shape, weight.dtype, key.device
    if len(shape) != 2 or 0 in shape or dtype not in (torch.float32, torch.float64):
        return False
    for x in (visible, weight, precision, spike_bias, slab_mean, modulation, beta):
        if x is not None and (x.dtype != dtype or x.device != device):
            return False
    for x, units in ((visible, shape[0]), (spike_bias, shape[1]), (beta, 1)):
        if x is not None and (x.shape[-1:] != (units,) or not _broadcasts(x.shape[:-1], batch)):
            return False
    return (
        is_key(key)
        and min(batch, default=0) >= 0
        and (precision.shape, slab_mean.shape) == ((shape[0],), (shape[1],))
        and (modulation is None or modulation.shape == shape)
        and (clamp is None or (clamp.dtype, clamp.device) == (torch.bool, device))
        and (clamp is None or _broadcasts(clamp.shape, (*batch, shape[0])))
    )


def _gibbs(*arguments: Any) -> list[Tensor]:
    *fields, key, steps = arguments
    model = Slabs(*fields)
    if steps < 1 or not _fits(model, key):
        raise ValueError(MISFIT)
    with sampling_mode(key.device):
        return choose(model.weight).spike_slab_gibbs(model, key, steps)


def _anneal(*arguments: Any) -> list[Tensor]:
    *fields, key, betas = arguments
    model = Slabs(*fields)
    if not (
        _fits(model, key)
        and model.clamp is None
        and model.beta is None
        and (betas.ndim, betas.dtype, betas.device) == (1, model.weight.dtype, key.device)
        and len(betas) > 1
    ):
        raise ValueError(MISFIT)
    with sampling_mode(key.device):
        return choose(model.weight).spike_slab_anneal(model, key, betas)


def _fake_gibbs(*arguments: Any) -> list[Tensor]:
    model = Slabs(*arguments[:-2])
    return [model.weight.new_empty(shape) for shape in model.shapes()]


def _fake_anneal(*arguments: Any) -> list[Tensor]:
    state = _fake_gibbs(*arguments)
    return [*state, state[0].new_empty(arguments[0], dtype=torch.float64)]


_MODEL = (
    "SymInt[] batch, Tensor visible, Tensor weight, Tensor precision, Tensor spike_bias, "
    "Tensor slab_mean, Tensor? modulation, Tensor? clamp, Tensor? beta, Tensor key"
)
_GIBBS = define_random(f"spike_slab_gibbs({_MODEL}, SymInt steps) -> Tensor[]", _gibbs, _fake_gibbs)
_ANNEAL = define_random(
    f"spike_slab_anneal({_MODEL}, Tensor betas) -> Tensor[]", _anneal, _fake_anneal
)
