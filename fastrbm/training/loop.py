"""A training loop that needs no tuning."""

import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastrbm._arguments import amount, count
from fastrbm._backends.choice import without_autocast
from fastrbm.models.dbm import DeepModel
from fastrbm.models.layered import LayeredModel
from fastrbm.models.rbm import RestrictedModel
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.sampler import Sampler
from fastrbm.training import centring, jumps, rates, trust
from fastrbm.training.adaptive import AdaptiveRate
from fastrbm.training.batches import Batches
from fastrbm.training.guard import Guard
from fastrbm.training.loss import ContrastiveLoss, can_jump, is_persistent_gibbs
from fastrbm.training.phases import check_layered
from fastrbm.training.pretraining import pretrain
from fastrbm.training.statistics import Statistics, check_precision, initialise, is_fresh


@dataclass
class History:
    """One entry for each epoch.

    Attributes:
        loss: The mean contrastive loss in nats per row. It is no likelihood: it hovers near zero
            while the chains keep up with the model.
        learning_rate: The rate of the epoch's last step, before any shortening.
        seconds: The time since training began, pretraining included.
        betas: With parallel tempering, the ladder of the epoch's last step.
        swap_rates: With parallel tempering, the epoch's mean swap rate for each pair of rungs.
        pretraining: Not by epoch, but the history of each RBM that a deep model started from.
    """

    loss: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    betas: list[list[float]] = field(default_factory=list)
    swap_rates: list[list[float]] = field(default_factory=list)
    pretraining: list["History"] = field(default_factory=list)


@torch.inference_mode(False)
def fit(
    model: LayeredModel,
    data: Any,
    *,
    epochs: int,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    sampler: Sampler | None = None,
    persistent: bool = True,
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
            value between 0 and 1 is a probability, and is drawn afresh in each epoch.
        batch_size: The most rows in a batch. Each epoch is shuffled and divided evenly. By default
            a 32nd of the rows, but from 16 to 128.
        learning_rate: The peak rate, reached a fifth of the way through; it then falls linearly
            towards zero. By default it is set from the model's size and the length of the run.
        sampler: ``Gibbs(steps=10)`` by default.
        persistent: PCD if true, CD if false.
        n_chains: By default the batch's rows for CD. PCD takes at least 128, and in a small model
            up to 256, or 1,024 without ``jump``.
        reweight: As for `ContrastiveLoss`. By default it is on wherever it applies.
        jump: As for `ContrastiveLoss`. By default it is on wherever it applies, except in a model
            of more than 2¹⁸ weights that is deep, tempered, or binary with no well-separated
            clusters in its data.
        gradient: Whether the units are measured from running means of the data, as for
            `EnhancedGradient`, or from zero.
        adaptive_rate: Use SGD under an `AdaptiveRate` in place of Adam and its schedule. Then
            ``learning_rate`` is both the first rate and the upper bound.
        pretrain_epochs: For a deep model, the epochs of each RBM that `pretrain` starts it from.
            By default ``epochs`` for a fresh model, and otherwise none.
        weight_decay: Adds this times half the sum of the squared weights to the loss.
        min_std: The floor of a learned standard deviation, as a fraction of its column's.
        progress: Whether to show a progress bar on standard error.

    Example:
        >>> model, data = fastrbm.RBM(6, 4), torch.eye(6).repeat(20, 1)
        >>> len(fit(model, data, epochs=3, progress=False).loss)
        3
    """
    learned = _learned(model)
    weights, _, log_variance = model.tensors()
    epochs = count("epochs", epochs, least=0)
    if pretrain_epochs is None:
        pretrain_epochs = epochs if len(weights) > 1 and is_fresh(model) else 0
    if count("pretrain_epochs", pretrain_epochs, least=0) and not isinstance(model, DeepModel):
        raise ValueError("pretrain_epochs applies only to a DBM or a GaussianDBM.")
    batches = Batches(model.view(), data, batch_size, generator)
    loss = _loss(model, batches, sampler, persistent, n_chains, reweight, jump)
    total, enhanced = epochs * len(batches), gradient == "enhanced"
    if learning_rate is not None:
        peak = amount("learning_rate", learning_rate)
    elif adaptive_rate:
        peak = rates.default_bound(model)
    else:
        peak = rates.default_peak(model, total, enhanced=enhanced)
    inner = (torch.optim.SGD if adaptive_rate else torch.optim.Adam)(learned, peak, fused=True)
    statistics = Statistics.of(batches.rows, weights[0])
    if log_variance is not None:
        check_precision(log_variance, statistics)
    optimiser = centring.for_data(
        gradient, model, inner, statistics, weight_decay=weight_decay, min_std=min_std
    )
    adaptive = AdaptiveRate(model, optimiser, upper_bound=peak) if adaptive_rate else None
    limited = len(weights) > 1 or enhanced or adaptive_rate
    limit = trust.default_limit(model) if limited else None
    history, began, step = History(), time.perf_counter(), 0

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

    with torch.enable_grad(), without_autocast(weights[0].device):
        if pretrain_epochs and isinstance(model, DeepModel):
            pretrain(model, batches.rows, train_layer, generator=generator)
        else:
            initialise(model, statistics)
        model.zero_grad()
        guard = Guard(model, None if log_variance is None else statistics.spread)
        with guard, _progress_bar(total, progress) as bar:
            for epoch in range(epochs):
                summed, infos = 0.0, []
                for batch in batches:
                    value = loss(batch)
                    guard.approve(step, value.item())
                    value.backward()
                    assert loss.phases is not None
                    with trust.region(model, loss.phases, limit) if limit else nullcontext():
                        if adaptive:
                            rate = adaptive.step(loss.phases, batches.another())
                        else:
                            inner.param_groups[0]["lr"] = rate = peak * rates.fraction(step, total)
                            optimiser.step(loss.phases)
                    step, summed = step + 1, summed + value.item()
                    infos.append(loss.info)
                    bar.update()
                _record(history, summed / len(batches), rate, time.perf_counter() - began, infos)
                bar.set_postfix(epoch=epoch + 1, loss=f"{history.loss[-1]:.3f}", refresh=False)
            if total:
                guard.approve(step, loss(batch).item())
    return history


def _learned(model: LayeredModel) -> list[torch.nn.Parameter]:
    dtype = check_layered(model).tensors().weights[0].dtype
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"fit needs a float32 or float64 model, not {dtype}.")
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not learned:
        raise ValueError("Every parameter of model is frozen. Call model.requires_grad_() first.")
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise ValueError("model was built under torch.inference_mode. Build it outside to fit it.")
    return learned


def _loss(
    model: LayeredModel,
    batches: Batches,
    sampler: Sampler | None,
    persistent: bool,
    n_chains: int | None,
    reweight: bool | None,
    jump: bool | None,
) -> ContrastiveLoss:
    """Return the loss, with a default for each option that is None."""
    sampler = Gibbs(steps=10) if sampler is None else sampler
    applies, view = is_persistent_gibbs(sampler, persistent), model.view()
    if jump is None:
        jump = can_jump(sampler, persistent) and jumps.are_worthwhile(
            view, batches.rows, tempered=not applies
        )
    if n_chains is None and applies:
        # More chains weigh the modes better, and in a small model they cost next to nothing.
        # Chains that jump share a pool of proposals, so they gain little by outnumbering it.
        most, n_weights = jumps.POOL if jump else 1024, sum(x.numel() for x in view.weights)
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


def _record(history: History, loss: float, rate: float, seconds: float, infos: list[Any]) -> None:
    history.loss.append(loss)
    history.learning_rate.append(rate)
    history.seconds.append(seconds)
    if hasattr(infos[-1], "swap_rates"):
        history.betas.append(infos[-1].betas.tolist())
        history.swap_rates.append(torch.stack([x.swap_rates for x in infos]).mean(0).tolist())


def _progress_bar(total: int, shown: bool) -> "tqdm[Any]":
    # A log file keeps every redraw, so it gets fewer.
    interval = 0.1 if sys.stderr is not None and sys.stderr.isatty() else 2.0
    return tqdm(total=total, unit="step", disable=not shown, mininterval=interval)
