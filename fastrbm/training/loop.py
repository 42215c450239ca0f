"""A training loop that needs no tuning."""

import sys
import time
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastrbm._arguments import count
from fastrbm._backends.choice import without_autocast
from fastrbm.models.dbm import DeepModel
from fastrbm.models.model import Model
from fastrbm.models.rbm import RestrictedModel
from fastrbm.models.recurrent import Recurrent
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.sampler import Sampler
from fastrbm.training import jumps
from fastrbm.training.batches import Batches
from fastrbm.training.guard import Guard
from fastrbm.training.loss import ContrastiveLoss, can_jump, is_persistent_gibbs, resolve_persistent
from fastrbm.training.pretraining import pretrain
from fastrbm.training.statistics import is_fresh
from fastrbm.training.steps import Options, Steps


@dataclass
class History:
    """One entry for each epoch.

    Attributes:
        loss: The mean contrastive loss in nats per row. It is no likelihood: it hovers near zero
            while the chains keep up with the model, unless a flow adds its own terms.
        learning_rate: The rate of the epoch's last step, before any shortening.
        seconds: The time since training began, pretraining included.
        betas: With parallel tempering, the ladder of the epoch's last step.
        swap_rates: With parallel tempering, the epoch's mean swap rate for each pair of rungs.
        auxiliary_loss: With a flow, the part of ``loss`` that trains its decoders.
        pretraining: Not by epoch, but the history of each RBM that a deep model started from.
    """

    loss: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    betas: list[list[float]] = field(default_factory=list)
    swap_rates: list[list[float]] = field(default_factory=list)
    auxiliary_loss: list[float] = field(default_factory=list)
    pretraining: list["History"] = field(default_factory=list)


@torch.inference_mode(False)
def fit(
    model: Model | Recurrent,
    data: Any,
    *,
    epochs: int,
    lengths: Any = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    network_rate: float | None = None,
    sampler: Sampler | None = None,
    persistent: bool | None = None,
    n_chains: int | None = None,
    reweight: bool | None = None,
    jump: bool | None = None,
    gradient: Literal["centred", "enhanced", "plain"] = "centred",
    adaptive_rate: bool = False,
    pretrain_epochs: int | None = None,
    weight_decay: float = 0.0,
    min_std: float = 0.01,
    generator: torch.Generator | None = None,
    progress: bool = True,
) -> History:
    """Train ``model`` in place for likelihood, by Adam on the centred gradient.

    A fresh model first takes from the data any biases and variances that are still zero; a trained
    one goes on from where it is. If training diverges or is interrupted, the model keeps its last
    good parameters. With a deep model, the enhanced gradient or the adaptive rate, a step that
    would change the model faster than the chains can follow is shortened.

    Args:
        data: A tensor, array or sparse matrix of ``(rows, n_visible)``. For Bernoulli visibles, a
            value between 0 and 1 is a probability, and is drawn afresh in each epoch. A `Recurrent`
            model takes sequences, as its methods do.
        lengths: Those of padded sequences.
        batch_size: The most rows or sequences in a batch. Each epoch is shuffled and divided
            evenly. By default a 32nd of the rows, but from 16 to 128, or to 1,024 frames.
        learning_rate: The peak rate, reached a fifth of the way through; it then falls linearly
            towards zero. By default it is set from the model's size and the length of the run.
        network_rate: The peak rate of a flow's networks and of a GRU. By default it is
            ``learning_rate`` if that is given, and else set from each network's width.
        sampler: ``Gibbs(steps=10)`` by default.
        persistent: PCD if true, CD if false. By default PCD, except in a `Recurrent` model.
        n_chains: By default the batch's rows for CD. PCD takes at least 128, and in a small model
            up to 256, or 1,024 without ``jump``.
        reweight: As for `ContrastiveLoss`. By default it is on wherever it applies.
        jump: As for `ContrastiveLoss`. By default it is on wherever it applies, except in a model
            of more than 2¹⁸ weights that is deep, tempered, or binary with no well-separated
            clusters in its data, and in a spike-and-slab RBM of more than about 30 hidden units.
        gradient: Whether the units are measured from running means of the data, as for
            `EnhancedGradient`, or from zero.
        adaptive_rate: Use SGD under an `AdaptiveRate` in place of Adam and its schedule. Then
            ``learning_rate`` is both the first rate and the upper bound.
        pretrain_epochs: For a deep model, the epochs of each RBM that `pretrain` starts it from.
            By default ``epochs`` for a fresh model, and otherwise none.
        weight_decay: Adds this times half the sum of the squared weights to the loss.
        min_std: The floor of a learned standard deviation, as a fraction of its column's. A flow
            is trained on its data plus noise of that size.
        progress: Whether to show a progress bar on standard error.

    Example:
        >>> model, data = fastrbm.RBM(6, 4), torch.eye(6).repeat(20, 1)
        >>> len(fit(model, data, epochs=3, progress=False).loss)
        3
    """
    _check_trainable(model)
    options = Options(learning_rate, network_rate, gradient, adaptive_rate, weight_decay, min_std)
    options.check(model)
    epochs = count("epochs", epochs, least=0)
    if pretrain_epochs is None:
        fresh = isinstance(model, DeepModel) and len(model.weights) > 1 and is_fresh(model)
        pretrain_epochs = epochs if fresh else 0
    if count("pretrain_epochs", pretrain_epochs, least=0) and not isinstance(model, DeepModel):
        raise ValueError("pretrain_epochs applies only to a DBM or a GaussianDBM.")
    batches = Batches(model, data, lengths, batch_size, generator)
    loss = _loss(model, batches, sampler, persistent, n_chains, reweight, jump)
    history, began, step, total = History(), time.perf_counter(), 0, epochs * len(batches)

    def train_layer(machine: RestrictedModel, rows: Tensor) -> None:
        layer_history = fit(
            machine,
            rows,
            epochs=pretrain_epochs,
            batch_size=batch_size,
            gradient=gradient,
            adaptive_rate=adaptive_rate,
            weight_decay=weight_decay,
            min_std=min_std,
            generator=generator,
            progress=progress,
        )
        history.pretraining.append(layer_history)

    def train_layers() -> None:
        pretrain(cast(DeepModel, model), batches.rows, train_layer, generator=generator)

    with torch.enable_grad(), without_autocast(batches.like.device):
        steps = Steps(model, batches, total, options, train_layers if pretrain_epochs else None)
        model.zero_grad()
        with Guard(model, steps.largest_weight) as guard, _progress_bar(total, progress) as bar:
            for epoch in range(epochs):
                reports = []
                for batch in batches:
                    value = loss(*batch)
                    guard.approve(step, value.item())
                    value.backward()
                    assert loss.phases is not None
                    rate, step = steps.take(step, loss.phases), step + 1
                    reports.append((value.item(), loss.auxiliary_loss, loss.info))
                    bar.update()
                _record(history, rate, time.perf_counter() - began, reports)
                bar.set_postfix(epoch=epoch + 1, loss=f"{history.loss[-1]:.3f}", refresh=False)
            if total:
                guard.approve(step, loss(*batch).item())
    return history


def _check_trainable(model: Model | Recurrent) -> None:
    if not isinstance(model, Model | Recurrent):
        raise TypeError(f"model must be a fastrbm model, not {type(model).__name__}.")
    dtype = next(model.parameters()).dtype
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"fit needs a float32 or float64 model, not {dtype}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("Every parameter of model is frozen. Call model.requires_grad_() first.")
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise ValueError("model was built under torch.inference_mode. Build it outside to fit it.")


def _loss(
    model: Model | Recurrent,
    batches: Batches,
    sampler: Sampler | None,
    persistent: bool | None,
    n_chains: int | None,
    reweight: bool | None,
    jump: bool | None,
) -> ContrastiveLoss:
    """Return the loss, with a default for each option that is None."""
    sampler = Gibbs(steps=10) if sampler is None else sampler
    persistent, machine = resolve_persistent(model, persistent), model.machine
    applies, view = is_persistent_gibbs(sampler, persistent), cast(jumps.Jumpable, machine.view())
    if jump is None:
        jump = can_jump(sampler, persistent) and jumps.are_worthwhile(
            view, batches.rows, tempered=not applies
        )
    if n_chains is None and applies:
        # More chains weigh the modes better, and in a small model they cost next to nothing.
        # Chains that jump share a pool of proposals, so they gain little by outnumbering it.
        most, n_weights = jumps.POOL if jump else 1024, view.n_weights
        n_chains = max(batches.size, 128, min(most, 2**22 // n_weights))
    return ContrastiveLoss(
        model,
        sampler,
        persistent,
        n_chains=n_chains,
        reweight=applies if reweight is None else reweight,
        jump=jump,
        generator=batches.generator,
    )


def _record(history: History, rate: float, seconds: float, reports: list[Any]) -> None:
    losses, auxiliaries, infos = zip(*reports, strict=True)
    history.loss.append(sum(losses) / len(losses))
    if auxiliaries[-1] is not None:
        history.auxiliary_loss.append(torch.stack(auxiliaries).mean().item())
    history.learning_rate.append(rate)
    history.seconds.append(seconds)
    if hasattr(infos[-1], "swap_rates"):
        history.betas.append(infos[-1].betas.tolist())
        history.swap_rates.append(torch.stack([x.swap_rates for x in infos]).mean(0).tolist())


def _progress_bar(total: int, shown: bool) -> "tqdm[Any]":
    # A log file keeps every redraw, so it gets fewer.
    interval = 0.1 if sys.stderr is not None and sys.stderr.isatty() else 2.0
    return tqdm(total=total, unit="step", disable=not shown, mininterval=interval)
