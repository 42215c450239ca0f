"""The energy and the free energy, with their derivatives."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import choice, formulas, gradients, reference
from fastrbm._backends.choice import autocasting, choose, without_autocast
from fastrbm._backends.problem import Problem
from fastrbm._torch import is_transformed, outside_transforms
from fastrbm.ops._checks import Arguments
from fastrbm.ops._library import define, differentiate, wants_plain_gradients
from fastrbm.ops._signatures import Checked, checked
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.categorical import Categorical
from fastrbm.units.codes import are_fused, flatten, unflatten
from fastrbm.units.unit import Unit


def energy(state: Sequence[Tensor], weights: Sequence[Tensor], layers: Sequence[Unit]) -> Tensor:
    """Return ``E`` in nats for a state of ``(..., n_l)`` tensors, as ``(...)``.

    The result is float32, or float64 for float64 weights, and is differentiable in every tensor.

    Example:
        >>> state = torch.tensor([1.0, 0.0]), torch.tensor([1.0])
        >>> energy(state, [torch.tensor([[2.0], [3.0]])], [Bernoulli(0.5), Bernoulli(0.0)])
        tensor(-2.5000)
    """
    batch, given, weights, parameters, codes, _ = checked(_check_energy, state, weights, layers)
    tensors: list[Any] = [*given, *weights, *parameters]
    if is_transformed() or not are_fused(codes):
        return _in_plain_torch(tensors, codes, len(state))
    result: Tensor = _ENERGY(batch, tensors, codes)
    return result


def free_energy(visible: Tensor, weight: Tensor, layers: Sequence[Unit]) -> Tensor:
    """Return ``-log Σ_h exp(-E(visible, h))`` in nats for two layers: ``(..., n_0) -> (...)``.

    The result is float32, or float64 for a float64 weight, and is differentiable in every tensor.

    Example:
        >>> free_energy(torch.zeros(3), torch.ones(3, 1), [Bernoulli(0.0), Bernoulli(0.0)])
        tensor(-0.6931)
    """
    batch, given, weights, parameters, codes, _ = checked(
        _check_free_energy, [visible], [weight], layers
    )
    tensors: list[Any] = [*given, *weights, *parameters]
    if is_transformed() or not are_fused(codes):
        return _in_plain_torch(tensors, codes, 1)
    with_means = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])  # noqa: C419
    result: Tensor = _FREE_ENERGY(batch, tensors, codes, with_means)[0]
    return result


def _check_energy(
    state: Sequence[Tensor], weights: Sequence[Tensor], layers: Sequence[Unit], _: None
) -> Checked:
    arguments = Arguments(weights, layers)
    return _with_layers(arguments, arguments.state(state, means=True), layers)


def _check_free_energy(
    state: Sequence[Tensor], weights: Sequence[Tensor], layers: Sequence[Unit], _: None
) -> Checked:
    arguments = Arguments(weights, layers, lone_name="weight")
    return _with_layers(arguments, [arguments.units("visible", state[0], 0, means=True)], layers)


def _with_layers(arguments: Arguments, state: Sequence[Tensor], layers: Sequence[Unit]) -> Checked:
    """The energy of a categorical layer's probabilities is that of as many bits."""
    units = arguments.layers(layers)
    for i, x in enumerate(state):
        if isinstance(layer := units[i], Categorical) and x.is_floating_point():
            units[i] = Bernoulli(layer.tensors()["bias"])
    parameters, codes = flatten(units)
    return Checked(
        arguments.batch, state, arguments.weights, parameters, codes, [None] * len(state)
    )


def _in_plain_torch(tensors: Sequence[Tensor], codes: Sequence[int], n_given: int) -> Tensor:
    """Return the energy if every layer is given, and else the free energy."""
    dtype, device = torch.promote_types(tensors[n_given].dtype, torch.float32), tensors[0].device
    if not torch.compiler.is_compiling() and device.type != "meta":
        with outside_transforms():
            reference.check_energy(_problem((), tensors, codes, n_given))
    # A transform runs its backward pass in the caller's autocast block, which spares only float64.
    if autocasting(device) and device.type != "mps":
        tensors = [x.double() if x.is_floating_point() else x for x in tensors]
    problem = _problem((), tensors, codes, n_given).widened()
    with without_autocast(device):
        if n_given == len(codes):
            return formulas.energy(tensors[:n_given], problem.weights, problem.layers).to(dtype)
        input = formulas.hidden_input(tensors[0], problem.weights[0], problem.layers)
        return formulas.free_energy(tensors[0], input, problem.layers).to(dtype)


def _problem(
    batch: Sequence[int], tensors: Sequence[Tensor], codes: Sequence[int], n_given: int
) -> Problem:
    """Split an op's tensors: ``n_given`` states, then the weights, then the layers' parameters.

    Inside an op, the last of them has the dtype that is computed in.
    """
    n_layers = len(codes)
    end = n_given + n_layers - 1
    state = [*tensors[:n_given], *[None] * (n_layers - n_given)]
    layers = unflatten(tensors[end:], codes)
    return Problem(batch, state, tensors[n_given:end], layers, [None] * n_layers)


def _energy(batch: Sequence[int], tensors: Sequence[Tensor], codes: Sequence[int]) -> Tensor:
    with without_autocast(tensors[0].device):
        return choose(tensors[-1]).energy(_problem(batch, tensors, codes, len(codes)))


def _free_energy(
    batch: Sequence[int], tensors: Sequence[Tensor], codes: Sequence[int], with_means: bool
) -> tuple[Tensor, Tensor]:
    with without_autocast(tensors[0].device):
        return choose(tensors[-1]).free_energy(_problem(batch, tensors, codes, 1), with_means)


def _fake_energy(batch: Sequence[int], tensors: Sequence[Tensor], codes: Sequence[int]) -> Tensor:
    return tensors[-1].new_empty(batch)


def _fake_free_energy(
    batch: Sequence[int], tensors: Sequence[Tensor], codes: Sequence[int], with_means: bool
) -> tuple[Tensor, Tensor]:
    shape = (*batch, tensors[1].shape[1]) if with_means else (0,)
    return tensors[-1].new_empty(batch), tensors[-1].new_empty(shape)


def _gradients(
    grad: Tensor,
    means: Tensor | None,
    tensors: Sequence[Tensor],
    codes: Sequence[int],
    needed: Sequence[bool],
) -> list[Tensor]:
    problem = _problem(grad.shape, tensors, codes, len(codes) if means is None else 1)
    with without_autocast(grad.device):
        return choose(tensors[-1]).gradients(problem, grad, means, needed)


def _fake_gradients(*arguments: Any) -> list[Tensor]:
    grad, _, tensors, _, needed = arguments
    return [grad.new_empty(x.shape) for x in compress(tensors, needed)]


def _save_energy(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tensors, ctx.codes = inputs
    ctx.forced = choice.forced()
    ctx.save_for_backward(*tensors)


def _save_free_energy(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, tensors, ctx.codes, ctx.with_means = inputs
    ctx.forced = choice.forced()
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[1])


def _backward(
    ctx: Any, needed: list[bool], grad: Tensor, tensors: Sequence[Tensor], means: Tensor | None
) -> list[Tensor]:
    # The saved means are constants, which will not do for a second derivative.
    if means is not None and (torch.is_grad_enabled() or not ctx.with_means):
        problem = _problem(grad.shape, tensors, ctx.codes, 1).widened()
        with without_autocast(grad.device):
            input = formulas.hidden_input(tensors[0], problem.weights[0], problem.layers)
            means = problem.layers[1].mean(input)
    if wants_plain_gradients(grad):
        problem = _problem(grad.shape, tensors, ctx.codes, len(ctx.codes) if means is None else 1)
        with without_autocast(grad.device):
            return gradients.of_energy(problem, grad, means, needed)
    # Autograd runs this in a thread of its own, or after the caller's block has ended.
    with choice.force(ctx.forced):
        results: list[Tensor] = _GRADIENTS(grad, means, list(tensors), ctx.codes, needed)
    return results


def _energy_backward(ctx: Any, needed: list[bool], grad: Tensor) -> list[Tensor]:
    return _backward(ctx, needed, grad, ctx.saved_tensors, None)


def _free_energy_backward(ctx: Any, needed: list[bool], grad: Tensor, _: None) -> list[Tensor]:
    *tensors, means = ctx.saved_tensors
    return _backward(ctx, needed, grad, tensors, means)


_MODEL = "SymInt[] batch, Tensor[] tensors, int[] codes"
_ENERGY = define(f"energy({_MODEL}) -> Tensor", _energy, _fake_energy)
_FREE_ENERGY = define(
    f"free_energy({_MODEL}, bool with_means) -> (Tensor, Tensor)", _free_energy, _fake_free_energy
)
_GRADIENTS = define(
    "gradients(Tensor grad, Tensor? means, Tensor[] tensors, int[] codes, bool[] needed)"
    " -> Tensor[]",
    _gradients,
    _fake_gradients,
)
differentiate(_ENERGY, 1, _save_energy, _energy_backward)
differentiate(_FREE_ENERGY, 1, _save_free_energy, _free_energy_backward)
