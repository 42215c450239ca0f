"""Sweeps over the layers: Gibbs, annealed, and mean-field."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.choice import choose_for
from fastrbm.ops._checks import Arguments
from fastrbm.ops._crossing import (
    MODEL,
    as_samples,
    check_call,
    count_steps,
    empty_state,
    problem_of,
    unswept,
)
from fastrbm.ops._random import define_random, resolve_key, sampling_mode
from fastrbm.ops._signatures import Checked, Optionals, checked
from fastrbm.units.categorical import Categorical
from fastrbm.units.codes import flatten, unflatten
from fastrbm.units.states import as_means
from fastrbm.units.unit import Unit


def gibbs(
    state: Optionals,
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    *,
    steps: int = 1,
    clamp: Optionals | None = None,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Run ``steps`` sweeps, each drawing the odd layers and then the even ones.

    Args:
        state: A ``(..., n_l)`` tensor for each layer. An unclamped odd layer may be None, and bits
            or spins may start from their means. A categorical layer's is ``(..., sites)`` integers.
        weights: A ``(n_l, n_{l+1})`` matrix between each two layers.
        layers: A `Unit` for each layer.
        steps: The number of sweeps. Zero returns a copy of the state.
        clamp: For each layer, None or a boolean mask that broadcasts; true means held.
        generator: The source of the key; torch's global one by default.
        key: An int64 tensor of shape ``(2,)`` that fixes the draws. Adding ``steps`` to
            ``key[1]`` continues its stream.

    Returns:
        The new state, in the weights' dtype and without gradient. Indices are int64.

    Example:
        >>> layers = Bernoulli(torch.zeros(3)), Bernoulli(torch.zeros(2))
        >>> visible, hidden = gibbs((torch.ones(5, 3), None), [torch.randn(3, 2)], layers, steps=10)
        >>> visible.shape, hidden.shape
        (torch.Size([5, 3]), torch.Size([5, 2]))
    """
    steps, call = count_steps(steps), checked(_check_sweep, state, weights, layers, clamp)
    key = resolve_key(weights[0], generator, key)
    result = call.run(_GIBBS, _gibbs, key, steps) if steps else unswept(call.batch, call.state)
    return as_samples(result, weights[0])


def mean_field(
    state: Optionals,
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    *,
    steps: int,
    clamp: Optionals | None = None,
) -> tuple[Tensor, ...]:
    """Run ``steps`` sweeps that set each unit to its mean, given the means of its neighbours.

    No half of a sweep lowers the variational bound. Hold what is observed with ``clamp``; a visible
    unit that is not held is inferred with the hidden ones. The arguments are those of `gibbs`.

    Returns:
        The means, in the weights' dtype and without gradient. A categorical layer's are
        ``(..., sites, categories)`` probabilities, from which it may also start.

    Example:
        >>> layers, observed = (Bernoulli(0.0), Bernoulli(-2.0)), torch.tensor([True, False])
        >>> weight, start = torch.tensor([[2.0], [0.0]]), (torch.ones(2), None)
        >>> mean_field(start, [weight], layers, steps=5, clamp=[observed, None])
        (tensor([1.0000, 0.5000]), tensor([0.5000]))
    """
    steps, call = count_steps(steps), checked(_check_means, state, weights, layers, clamp)
    units = unflatten(call.parameters, call.codes)
    if steps == 0:
        result = list(map(as_means, units, unswept(call.batch, call.state)))
    else:
        result = call.run(_MEAN_FIELD, _mean_field, steps)
    means = zip(units, as_samples(result, weights[0]), strict=True)
    return tuple([layer.by_site(x) if isinstance(layer, Categorical) else x for layer, x in means])


def anneal(
    state: Optionals,
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    *,
    base: Sequence[Unit],
    betas: Tensor | Sequence[float],
    log_weights: Tensor | None = None,
    clamp: Optionals | None = None,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Carry chains from ``betas[0]`` to ``betas[-1]``, a sweep for each step, and weigh them.

    At β = 1 the model is the given one. At β = 0 it is ``base``: independent layers of the same
    kinds, without scales. In between, the weights are multiplied by β and the parameters are
    interpolated. An even Gaussian layer interpolates its variance and keeps ``scale * variance``;
    an odd one interpolates its precision and keeps its scale.

    If the chains start as samples at ``betas[0]``, the mean of ``exp(log_weights)`` is an unbiased
    estimate of ``Z(betas[-1]) / Z(betas[0])``. From β = 0 any start will do. With ``clamp``, Z sums
    over the free units only.

    Args:
        base: The layers at β = 0.
        betas: Two or more values in [0, 1], in any order: descend to anneal in reverse.
        log_weights: Those of an earlier call, to resume from its last β and its state.

    The other arguments are those of `gibbs`.

    Returns:
        The state at ``betas[-1]``, and float64 log-weights of shape ``(...)``.
    """
    arguments = Arguments(weights, layers)
    start, clamp = arguments.start(state, clamp)
    path = arguments.path(layers, base)
    betas = arguments.betas(betas)
    if log_weights is not None:
        arguments.placed("log_weights", log_weights, torch.float64)
        arguments.join_batch("log_weights", log_weights.shape)
    call = Checked(arguments.batch, start, arguments.weights, *flatten(path), clamp)
    *result, change = call.run(_ANNEAL, _anneal, resolve_key(weights[0], generator, key), betas)
    total = change if log_weights is None else log_weights.detach() + change
    return as_samples(result, weights[0]), total


def _check_sweep(
    state: Optionals,
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    clamp: Optionals | None,
    means: bool = False,
) -> Checked:
    arguments = Arguments(weights, layers)
    start, held = arguments.start(state, clamp, means=means)
    parameters, codes = flatten(arguments.layers(layers))
    return Checked(arguments.batch, start, arguments.weights, parameters, codes, held)


def _check_means(
    state: Optionals, weights: Sequence[Tensor], layers: Sequence[Unit], clamp: Optionals | None
) -> Checked:
    return _check_sweep(state, weights, layers, clamp, means=True)


def _gibbs(*arguments: Any) -> list[Tensor]:
    *model, key, steps = arguments
    problem = problem_of(*model)
    check_call(problem, key, steps, annealed=False)
    with sampling_mode(key.device):
        return choose_for(problem).gibbs(problem, key, steps)


def _mean_field(*arguments: Any) -> list[Tensor]:
    *model, steps = arguments
    problem = problem_of(*model)
    check_call(problem, None, steps, annealed=False)
    with sampling_mode(problem.device):
        return choose_for(problem).mean_field(problem, steps)


def _anneal(*arguments: Any) -> list[Tensor]:
    *model, key, betas = arguments
    problem = problem_of(*model)
    check_call(problem, key, betas.numel() - 1, annealed=True)
    with sampling_mode(key.device):
        state, log_weights = choose_for(problem).anneal(problem, key, betas)
    return [*state, log_weights]


def _fake_gibbs(*arguments: Any) -> list[Tensor]:
    return empty_state(*arguments[:-2])


def _fake_mean_field(*arguments: Any) -> list[Tensor]:
    problem = problem_of(*arguments[:-1])
    return [problem.empty(shape) for shape in problem.shapes()]


def _fake_anneal(*arguments: Any) -> list[Tensor]:
    state = _fake_gibbs(*arguments)
    return [*state, state[0].new_empty(state[0].shape[:-1], dtype=torch.float64)]


_GIBBS = define_random(f"gibbs({MODEL}, Tensor key, SymInt steps) -> Tensor[]", _gibbs, _fake_gibbs)
_ANNEAL = define_random(
    f"anneal({MODEL}, Tensor key, Tensor betas) -> Tensor[]", _anneal, _fake_anneal
)
_MEAN_FIELD = define_random(
    f"mean_field({MODEL}, SymInt steps) -> Tensor[]", _mean_field, _fake_mean_field
)
