"""Starting a deep machine from restricted ones, layer by layer."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._arguments import generator_device
from fastrbm.models.dbm import DeepModel
from fastrbm.models.layered import INITIAL_STD
from fastrbm.models.rbm import RBM, GaussianRBM, RestrictedModel


def pretrain(
    model: DeepModel,
    data: Any,
    train: Callable[[RestrictedModel, Tensor], object],
    *,
    generator: torch.Generator | None = None,
) -> list[RestrictedModel]:
    """Train an RBM for each pair of layers, and give ``model`` half the sum of their energies.

    The halving keeps a layer from counting its input twice, once from below and once from above.
    To make up for it the visible layer is doubled: a Gaussian one by giving the model twice the
    RBM's variance, a binary one by showing the RBM each row twice, side by side.

    Args:
        train: Called as ``train(rbm, rows)`` from the bottom up, to train a fresh RBM in place.
            Above the first, the rows are the features from the RBM below.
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
        raise TypeError(f"model must be a DBM or a GaussianDBM, not {type(model).__name__}.")
    if not callable(train):
        raise TypeError(f"train must be a function of an RBM and its rows, not {train!r}.")
    weights, biases, log_variance = model.tensors()
    if not all(x.requires_grad for x in (*weights, *biases)):
        raise ValueError("Pretraining sets every weight and bias, but some of them are frozen.")
    rows, like = model.view().rows("data", data).detach(), weights[0]
    copies = min(len(weights), 2)  # A lone RBM is the model, and needs no doubling.
    machines: list[RestrictedModel] = []
    for lower, upper in pairwise(model.sizes):
        options: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        machine: RestrictedModel
        if machines:
            with torch.no_grad():
                features = [machines[-1](x.to(like)).to(x.device) for x in _data.chunks(rows)]
            machine, rows = RBM(lower, upper, **options), torch.cat(features)
        elif log_variance is None:
            machine, rows = RBM(copies * lower, upper, **options), rows.repeat(1, copies)
        else:
            learned = log_variance.requires_grad
            machine = GaussianRBM(lower, upper, learn_variance=learned, **options)
            if not learned or log_variance.any():
                machine.log_variance.detach().copy_(log_variance.detach() - math.log(copies))
        if generator is not None:
            source = generator_device(generator, like.device)
            noise = torch.randn(machine.weight.shape, generator=generator, device=source)
            machine.weight.detach().copy_(INITIAL_STD * noise)
        train(machine, rows)
        machines.append(machine)
    _combine(model, machines, copies)
    return machines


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
