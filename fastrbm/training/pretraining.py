"""Starting a deep machine from restricted ones, layer by layer."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._arguments import generator_device
from fastrbm.models.categorical import CategoricalRBM
from fastrbm.models.dbm import DeepModel
from fastrbm.models.layered import INITIAL_STD
from fastrbm.models.rbm import RBM, GaussianRBM, RestrictedModel
from fastrbm.models.spins import SpinRBM
from fastrbm.training import masks
from fastrbm.training.sources import Source, as_source, is_lazy


@torch.inference_mode(False)
def pretrain(
    model: DeepModel,
    data: Any,
    train: Callable[[RestrictedModel, Any], object],
    *,
    generator: torch.Generator | None = None,
) -> list[RestrictedModel]:
    """Train an RBM for each pair of layers, and give ``model`` half the sum of their energies.

    The halving keeps a layer from counting its input twice, once from below and once from above.
    To make up for it the visible layer is doubled: a Gaussian one by giving the model twice the
    RBM's variance, a discrete one by showing the RBM each row twice, side by side.

    Args:
        train: Called as ``train(rbm, rows)`` from the bottom up, to train a fresh RBM in place.
            Above the first, the rows are the features from the RBM below. If ``data`` is sparse, a
            memory map, a Dataset or a DataLoader, they are no tensor, but a source for `fit`.
        generator: The source of the RBMs' first weights.

    Returns:
        The RBMs. The model is changed only once all of them are trained.

    Example:
        >>> model, data = fastrbm.DBM([6, 5, 4]), torch.eye(6).repeat(20, 1)
        >>> train = lambda rbm, rows: fastrbm.fit(rbm, rows, epochs=2, progress=False)
        >>> pretrain(model, data, train)
        [RBM(n_visible=12, n_hidden=5), RBM(n_visible=5, n_hidden=4)]
    """
    if not isinstance(model, DeepModel):
        raise TypeError(f"model must be a DBM of any kind, not {type(model).__name__}.")
    if not callable(train):
        raise TypeError(f"train must be a function of an RBM and its rows, not {train!r}.")
    weights, biases, log_variance = model.tensors()
    if not all(map(masks.is_free, (*weights, *biases))):
        raise ValueError("Pretraining sets every weight and bias, but some are frozen or masked.")
    like = weights[0]
    rows = (
        as_source("data", data, model)
        if is_lazy(data)
        else model.view().rows("data", data).detach()
    )
    copies = min(len(weights), 2)  # A lone RBM is the model, and needs no doubling.
    machines: list[RestrictedModel] = []
    for lower, upper in pairwise(model.sizes):
        machine: RestrictedModel
        if machines:
            machine = _fresh(RBM, lower, upper, like, generator)
            rows = _mapped(rows, partial(_features, machines[-1]), lower)
        elif log_variance is None:
            machine = _fresh(_lowest_kind(model), copies * lower, upper, like, generator)
            rows = _mapped(rows, lambda x: x.repeat(1, copies), copies * lower)
        else:
            learned = log_variance.requires_grad
            machine = _fresh(
                partial(GaussianRBM, learn_variance=learned), lower, upper, like, generator
            )
            if not learned or log_variance.any():
                variance = machine.tensors().log_variance
                assert variance is not None
                variance.detach().copy_(log_variance.detach() - math.log(copies))
        train(machine, rows)
        machines.append(machine)
    _combine(model, machines, copies)
    return machines


def _lowest_kind(model: DeepModel) -> Callable[..., RestrictedModel]:
    if categories := model.domain.categories:
        return partial(CategoricalRBM, n_categories=categories)
    return RBM if model.binary else SpinRBM


def _features(machine: RestrictedModel, rows: Tensor) -> Tensor:
    features: Tensor = machine(rows.to(machine.weight))
    return features


@torch.no_grad()
def _mapped(
    rows: Tensor | Source, function: Callable[[Tensor], Tensor], n_columns: int
) -> Tensor | Source:
    if isinstance(rows, Source):
        return rows.mapped(function, n_columns)
    return torch.cat([function(x).to(x.device) for x in _data.chunks(rows)])


def _fresh(
    kind: Callable[..., RestrictedModel],
    n_visible: int,
    n_hidden: int,
    like: Tensor,
    generator: torch.Generator | None,
) -> RestrictedModel:
    """Build an RBM. Given a generator, leave the global one as it is."""
    with torch.random.fork_rng([like.device] if like.is_cuda else [], generator is not None):
        machine = kind(n_visible, n_hidden, device=like.device, dtype=like.dtype)
    if generator is not None:
        source = generator_device(generator, like.device)
        noise = torch.randn(machine.weight.shape, generator=generator, device=source)
        machine.weight.detach().copy_(INITIAL_STD * noise)
    return machine


@torch.no_grad()
def _combine(model: DeepModel, machines: list[RestrictedModel], copies: int) -> None:
    weights, biases, log_variance = model.tensors()
    for bias in biases:
        bias.zero_()
    for i, machine in enumerate(machines):
        weight, below = machine.weight / copies, machine.visible_bias / copies
        if i == 0 and log_variance is None:
            weight, below = (x.unflatten(0, (copies, -1)).sum(0) for x in (weight, below))
        elif i == 0 and log_variance is not None:
            weight, below = machine.weight, machine.visible_bias
            if log_variance.requires_grad:
                log_variance.copy_(machine.get_parameter("log_variance") + math.log(copies))
        weights[i].copy_(weight)
        biases[i] += below
        biases[i + 1] += machine.hidden_bias / copies
