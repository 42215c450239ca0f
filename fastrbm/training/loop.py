"""A training loop that needs no tuning."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import nn

from fastrbm._arguments import count, default_generator, generator_device
from fastrbm._backends.choice import without_autocast
from fastrbm._ranks import Ranks
from fastrbm.models.dbm import DeepModel
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.rbm import RestrictedModel
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.scaled import Scaled
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.sampler import Sampler, check_sampler
from fastrbm.sampling.trajectory import TrajectoryTempering
from fastrbm.storage.atomic import PathLike
from fastrbm.training import equilibrium, masks, rates
from fastrbm.training.batches import Batches
from fastrbm.training.checkpoints import Checkpoints
from fastrbm.training.defaults import default_loss
from fastrbm.training.history import History
from fastrbm.training.pretraining import pretrain
from fastrbm.training.recipes import Options
from fastrbm.training.run import Callback, Run
from fastrbm.training.search import Search
from fastrbm.training.sources import Source, as_source
from fastrbm.training.statistics import is_fresh
from fastrbm.training.validation import Likelihood, Validation
from fastrbm.training.validation import check as check_validation


@torch.inference_mode(False)
@masks.hooking_pruned
def fit(
    model: Model | Recurrent | Scaled,
    data: Any,
    *,
    epochs: int | None = None,
    lengths: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    network_rate: float | None = None,
    sampler: Sampler | None = None,
    persistent: bool | None = None,
    n_chains: int | None = None,
    reweight: bool | None = None,
    jump: bool | None = None,
    gradient: Literal["centred", "whitened", "enhanced", "plain"] | None = None,
    adaptive_rate: bool = False,
    pretrain_epochs: int | None = None,
    weight_decay: float | None = None,
    l1: float = 0.0,
    l1_squared: float = 0.0,
    min_std: float = 0.01,
    validation: Any = None,
    validate_every: int | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 300.0,
    autocast: torch.dtype | None = None,
    graph: bool = True,
    distributed: bool | None = None,
    generator: torch.Generator | None = None,
    progress: bool = True,
) -> History:
    """Train ``model`` in place for likelihood, by Adam on the centred gradient.

    Without ``epochs``, it tries runs of several lengths and weight decays, and ends with the one
    that does best on held-out rows, or else with independent units. It holds out part of ``data``
    unless there is ``validation``.

    A fresh model first takes from the data any biases and variances that are still zero, and any
    clusters; a trained one goes on from where it is. If training diverges or is interrupted, the
    model keeps its last good parameters. With a deep model, the enhanced gradient or the adaptive
    rate, a step that would change the model faster than the chains can follow is shortened.

    Args:
        data: A tensor, array, memory map or sparse matrix of ``(rows, n_visible)``, a Dataset or a
            DataLoader. Labels are ignored. For Bernoulli visibles, a value between 0 and 1 is a
            probability, and is drawn afresh in each epoch. A `Recurrent` model takes sequences, as
            its methods do.
        epochs: The passes over ``data`` of a single run.
        lengths: Those of padded sequences.
        sample_weight: One for each row or sequence, which an epoch then holds in that proportion.
        batch_size: The most rows or sequences in a batch. Each epoch is shuffled and divided
            evenly. By default a 32nd of the rows, but from 16 to 128, or to 1,024 frames.
            Without ``epochs`` it is a quarter of the rows, from 16 to 128, or to 256 frames.
        learning_rate: The peak rate, reached a fifth of the way through; it then falls linearly
            towards zero. By default it is set from the model's size and the length of the run.
        network_rate: The peak rate of a flow's networks and of a GRU. By default it is
            ``learning_rate`` if that is given, and else set from each network's width.
        sampler: ``Gibbs(steps=10)`` by default. `TrajectoryTempering` also follows log Z, and holds
            the rate down to what its chains can follow.
        persistent: PCD if true, CD if false. By default PCD, except in a `Recurrent` model.
        n_chains: By default the batch's rows for CD. PCD takes at least 128, and in a small model
            up to 256, or 1,024 without ``jump``.
        reweight: As for `ContrastiveLoss`. By default it is on wherever it applies.
        jump: As for `ContrastiveLoss`. By default it is on wherever it applies, but in most models
            of over 2¹⁸ weights, and in a spike-and-slab RBM of more than about 30 hidden units,
            only if the data is clustered.
        gradient: "centred" measures the units from running means of the data, "enhanced" as
            `EnhancedGradient` does, and "plain" from zero. "whitened" is centred, with shorter
            steps along the data's leading principal components. It is the default under
            `TrajectoryTempering`, and otherwise "centred" is.
        adaptive_rate: Use SGD under an `AdaptiveRate` in place of Adam and its schedule. Then
            ``learning_rate`` is both the first rate and the upper bound.
        pretrain_epochs: For a deep model, the epochs of each RBM that `pretrain` starts it from.
            By default ``epochs`` for a fresh model, and otherwise none.
        weight_decay: Adds this times half the sum of the squared weights to the loss. By default
            it is 0 with ``epochs``, and chosen without.
        l1: Adds this times the sum of the weights' absolute values.
        l1_squared: Adds this times ``Σ_m (Σ_i |w_im|)² / 2n``, for weights of n rows. It makes each
            hidden unit sparse without switching it off. For both, a site's weights count in the
            zero-sum gauge, and those of Gaussian visibles in standard deviations of their column.
        min_std: The floor of a learned standard deviation, as a fraction of its column's. A flow
            is trained on its data plus noise of that size.
        validation: Held-out data, scored by its log-likelihood, or a function of the model whose
            higher values are better. It runs after the last epoch, and every ``validate_every``
            epochs: by default each one, if there is ``epochs`` or ``patience``.
        patience: Stop after this many validations without a gain, and end with the best parameters.
        callbacks: Each is called as ``callback(model, history)`` after every epoch of every run,
            and can stop training by returning True.
        checkpoint: A file that takes the whole state every ``checkpoint_seconds``, on SIGINT or
            SIGTERM, and at the end. If it exists, the same call goes on from it.
        autocast: ``torch.bfloat16`` runs a flow's networks and a GRU in that dtype.
        graph: On a CUDA device, whether to capture the step as a CUDA graph and replay it.
        distributed: Whether all ranks make this call, and divide each batch among them. By default
            they do, under torchrun or in a process group.
        progress: Whether to show a progress bar on standard error.

    Example:
        >>> model, data = fastrbm.RBM(6, 4), torch.eye(6).repeat(20, 1)
        >>> len(fit(model, data, epochs=3, progress=False).loss)
        3
    """
    inner = model.base if isinstance(model, Scaled) else model
    _check_trainable(inner)
    if gradient is None:
        whitened = isinstance(sampler, TrajectoryTempering) and isinstance(inner, BoltzmannMachine)
        gradient = "whitened" if whitened else "centred"
    decay = 0.0 if weight_decay is None else weight_decay
    options = Options(
        learning_rate, network_rate, gradient, adaptive_rate, decay, min_std, l1, l1_squared
    )
    options.check(inner)
    epochs = None if epochs is None else count("epochs", epochs, least=0)
    check_validation(validation, validate_every, patience, epochs)
    callbacks = _checked_callbacks(callbacks)
    if autocast not in (None, torch.bfloat16):
        raise ValueError(f"autocast must be torch.bfloat16 or None, not {autocast!r}.")
    deep = isinstance(inner, DeepModel)
    if (
        pretrain_epochs is not None
        and count("pretrain_epochs", pretrain_epochs, least=0)
        and not deep
    ):
        raise ValueError(
            "pretrain_epochs applies only to a deep model of the built-in DBM classes."
        )
    sampler = Gibbs(steps=10) if sampler is None else check_sampler(sampler)
    chains: dict[str, Any] = {
        "persistent": persistent,
        "n_chains": n_chains,
        "reweight": reweight,
        "jump": jump,
    }
    settings = _settings(
        model,
        sampler,
        epochs=epochs,
        pretrain_epochs=pretrain_epochs,
        validation=validation is not None,
        validate_every=validate_every or 1,
        autocast=str(autocast),
        **chains,
        **vars(options),
    )

    device = next(model.parameters()).device
    generator_device(generator, device)
    ranks = Ranks.join(distributed, device)
    if isinstance(sampler, TrajectoryTempering):
        equilibrium.check(inner, sampler, ranks, persistent, reweight, adaptive_rate)
    alike = {"batch_size": batch_size, "patience": patience, "checkpoint": checkpoint is not None}
    alike["graph"] = graph = bool(graph)
    ranks.agree("fit", settings | alike | {"weight_decay": weight_decay})
    generator = generator if ranks.size == 1 else ranks.stream(generator, device)
    checkpoints = (
        None if checkpoint is None else Checkpoints(model, checkpoint, checkpoint_seconds, ranks)
    )
    saved = checkpoints.read() if checkpoints else None

    if saved and epochs is None and not saved.get("search"):
        epochs = saved["settings"]["epochs"]
    settings |= {"epochs": epochs, "whether there is patience": patience is not None}

    source = _source("data", data, model, lengths=lengths, sample_weight=sample_weight)
    whole = Batches(inner, source, batch_size, generator or default_generator(device), ranks)
    log_jacobian = model.log_jacobians().sum().item() if isinstance(model, Scaled) else 0.0
    likelihood = partial(Likelihood, inner, log_jacobian=log_jacobian, ranks=ranks)
    if validation is not None and not callable(validation):
        validation = likelihood(_source("validation", validation, model))
    is_search, saving = epochs is None, bool(checkpoints)

    def new_run(batches: Batches, epochs: int, weight_decay: float, score: Any) -> Run:
        follower = None
        if isinstance(sampler, TrajectoryTempering):
            gibbs = Gibbs(sampler.steps)
            loss = default_loss(inner, batches, gibbs, True, n_chains, False, False, saving)
            follower = equilibrium.Equilibrium(loss, batches, sampler, jump)
        else:
            loss = default_loss(inner, batches, sampler, **chains, saving=saving)
        if is_search and not (patience or validate_every):
            score = None
        rate = learning_rate
        if is_search and rate is None and follower is None and not adaptive_rate:
            rate = rates.trial_peak(inner, epochs * len(batches))
        run = Run(
            model,
            loss,
            follower,
            batches,
            dataclasses.replace(options, weight_decay=weight_decay, learning_rate=rate),
            epochs,
            autocast,
            graph,
            Validation(model, score, validate_every or 1, patience, ranks),
            callbacks,
            checkpoints,
            dict(settings),
        )
        layer_epochs = pretrain_epochs if epochs or not is_search else 0
        if layer_epochs is None:
            fresh = isinstance(inner, DeepModel) and len(inner.weights) > 1 and is_fresh(inner)
            layer_epochs = ranks.first(lambda: epochs if fresh else 0)
        own, histories = batches.generator if is_search else generator, run.history.pretraining

        def train_layer(machine: RestrictedModel, rows: Any) -> None:
            layer_history = fit(
                machine,
                rows,
                epochs=layer_epochs,
                batch_size=batches.size if is_search else batch_size,
                gradient=gradient,
                adaptive_rate=adaptive_rate,
                weight_decay=weight_decay,
                l1=l1,
                l1_squared=l1_squared,
                min_std=min_std,
                checkpoint=checkpoints.of_layer(len(histories)) if checkpoints else None,
                checkpoint_seconds=checkpoint_seconds,
                graph=graph,
                distributed=ranks.size > 1,
                generator=own,
                progress=progress,
            )
            histories.append(layer_history)

        if layer_epochs:
            deep = cast(DeepModel, inner)
            run.pretrain = partial(pretrain, deep, batches.source, train_layer, generator=own)
        return run

    with torch.enable_grad(), without_autocast(device):
        if epochs is not None:
            return new_run(whole, epochs, decay, validation).train(saved, progress)
        return Search(
            model,
            inner,
            whole,
            batch_size,
            weight_decay,
            min_std,
            validation,
            likelihood,
            new_run,
            checkpoints,
            settings | {"batch_size": batch_size, "weight_decay": weight_decay},
            progress,
        ).train(saved)


def _source(name: str, data: Any, model: Model | Recurrent | Scaled, **options: Any) -> Source:
    if isinstance(model, Scaled):
        model.check_names(data[0] if isinstance(data, tuple) and data else data)
        return as_source(name, data, model.base, **options).mapped(model.encode, model.n_visible)
    return as_source(name, data, model, **options)


def _checked_callbacks(callbacks: Sequence[Callback]) -> tuple[Callback, ...]:
    if not (isinstance(callbacks, list | tuple) and all(map(callable, callbacks))):
        raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}.")
    return tuple(callbacks)


def _settings(model: nn.Module, sampler: Sampler, **options: Any) -> dict[str, Any]:
    """Return, as plain values, what ranks and resumed runs must have in common."""
    fields: dict[str, Any] = vars(sampler) if dataclasses.is_dataclass(sampler) else {}
    settings = {
        "the model's dtype": str(next(model.parameters()).dtype),
        "the shapes of the trained parameters": {
            name: tuple(x.shape) for name, x in model.named_parameters() if x.requires_grad
        },
        "sampler": type(sampler).__name__,
        **{
            f"sampler.{name}": x
            for name, x in fields.items()
            if isinstance(x, int | float | str | tuple)
        },
        **options,
    }
    return {name: x.item() if hasattr(x, "item") else x for name, x in settings.items()}


def _check_trainable(model: Model | Recurrent) -> None:
    if not isinstance(model, Model | Recurrent):
        raise TypeError(f"model must be a fastrbm model, not {type(model).__name__}.")
    masks.refuse_pruned(model)
    dtype = next(model.parameters()).dtype
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"fit needs a float32 or float64 model, not {dtype}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("Every parameter of model is frozen. Call model.requires_grad_() first.")
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise ValueError("model was built under torch.inference_mode. Build it outside to fit it.")
