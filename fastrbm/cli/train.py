"""Train a model on a data file."""

import argparse
import os
import re
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastrbm
from fastrbm._domains import Domain
from fastrbm.cli import building, outputs
from fastrbm.cli import options as shared
from fastrbm.cli.options import finite, note, positive, whole
from fastrbm.cli.saved import Saved, describe
from fastrbm.io import alphabets, fasta
from fastrbm.io.rows import Block, Rows
from fastrbm.io.source import Source, listed
from fastrbm.io.writing import SUFFIXES
from fastrbm.storage import atomic, files, kinds
from fastrbm.training import holdout, sources
from fastrbm.training.checkpoints import Labelled

# This key of a checkpoint's metadata says that copies of a row are held out together.
_BY_COPIES = "split_by_copies"

_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|index)|Unnamed: \d+)|.*[a-z](ID|Id)")


def _validation(text: str) -> float | str:
    try:
        share = float(text)
    except ValueError:
        return text
    if not 0 < share < 1:
        raise argparse.ArgumentTypeError(f"must be a file, or lie between 0 and 1, not {text!r}")
    return share


def _share(text: str) -> float:
    if not 0 < (share := finite(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must lie above 0 and at most 1, not {text!r}")
    return share


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=shared.DATA)
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the file to write")
    building.add_options(parser)
    meaning = "go on from this model or checkpoint, with its columns and scaling"
    parser.add_argument("--init", metavar="MODEL", help=meaning)
    add = parser.add_argument_group("training", "Other defaults are those of fit.").add_argument
    add("--epochs", type=positive, metavar="N", help="default: chosen on held-out rows")
    add("--batch-size", type=positive, metavar="N", help="the most rows in a batch")
    add("--learning-rate", type=finite, metavar="RATE", help="the peak rate")
    add("--weight-decay", type=finite, metavar="X", help="default: 0 with --epochs, else chosen")
    add("--l1", type=finite, default=0.0, metavar="X", help="penalise the weights' absolute values")
    meaning = "penalise the square of their sum in each hidden unit, as in 0.1"
    add("--l1-squared", type=finite, default=0.0, metavar="X", help=meaning)
    add("--steps", type=positive, default=10, metavar="N", help="sweeps an update (default: 10)")
    add("--chains", type=positive, metavar="N", help="the sampler's chains")
    add("--temperatures", type=positive, metavar="N", help="use parallel tempering")
    meaning = "train in equilibrium by trajectory tempering, and save the ladder in this file"
    add("--save-trajectory", metavar="FILE", help=meaning)
    add("--trajectory", metavar="FILE", help="the ladder of --init's model, to go on from")
    add("--no-jump", action="store_true", help="do not let chains jump between modes")
    add("--cd", action="store_true", help="restart the chains at each batch, as CD does")
    gradients = "centred", "whitened", "enhanced", "plain"
    add("--gradient", choices=gradients, help="default: centred, or whitened along a trajectory")
    add("--adaptive-rate", action="store_true", help="use SGD with an adaptive rate, not Adam")
    add("--pretrain-epochs", type=whole, metavar="N", help="of a deep model's RBMs")
    add("--sample-weight", metavar="COLUMN", help="draw rows in proportion to this column")
    meaning = "let rows that agree at this share of their sites count as one, as in 0.8"
    add("--similarity", type=_share, metavar="SHARE", help=meaning)
    meaning = "a file to judge the model by, or the share of DATA to hold out, as in 0.1"
    add("--validation", type=_validation, metavar="FILE|SHARE", help=meaning)
    meaning = "stop after this many epochs without a gain, and keep the best model"
    add("--patience", type=positive, metavar="N", help=meaning)
    meaning = "save the run here now and then; the same command resumes from it"
    add("--checkpoint", metavar="FILE", help=meaning)
    add("--plot", metavar="FILE", help="draw the training curves in a .png, .pdf or .svg file")
    shared.add_shared(parser)


def _columns(options: argparse.Namespace, source: Source, weighing: list[int]) -> list[int]:
    reasons = dict(source.left_out)
    reasons |= dict.fromkeys(source.find("--exclude", options.exclude), "excluded")
    reasons |= dict.fromkeys(weighing, "the weights")
    for reason in dict.fromkeys(reasons.values()):
        names = (source.name(i) for i in sorted(reasons) if reasons[i] == reason)
        note(options, f"left out ({reason}): {listed(names, 40)}")
    if not (columns := [i for i in range(source.width) if i not in reasons]):
        raise ValueError(f"No column of {source.label} is left to train on.")
    if suspects := [name for name in map(source.name, columns) if _IDENTIFIER.fullmatch(name)]:
        note(options, f"used, though named like an identifier (see --exclude): {listed(suspects)}")
    return columns


def _weights(source: Source, weighing: list[int]) -> Block | None:
    if not weighing:
        return None
    if len(weighing) > 1:
        raise ValueError(f"--sample-weight takes one column, not {len(weighing)}.")
    column = Rows(source, weighing)
    column.check()
    if cell := column.first(lambda block: block < 0):
        raise ValueError(f"{column.describe(*cell)}, but a weight cannot be negative.")
    return np.concatenate([*column.blocks()])[:, 0]


def _for_fit(name: str, rows: Rows) -> sources.Source:
    """Have the rows read a batch at a time. Unlike a Dataset's, a checkpoint knows them again."""

    def fetch(indices: Tensor) -> Tensor:
        return torch.from_numpy(rows[indices.cpu().numpy()])

    return sources.Source(name, len(rows.columns), False, len(rows), fetch)


def _held(options: argparse.Namespace, rows: Rows, domain: Domain | None) -> NDArray[np.bool_]:
    """Pick a random share of the rows. Given their domain, copies stay on one side."""
    ranks = np.random.default_rng(options.seed).permutation(len(rows)).argsort()
    if domain is not None:
        ranks = ranks[holdout.leaders(_for_fit("data", rows), domain)]
    last = np.sort(ranks)[max(1, round(options.validation * len(rows))) - 1]
    if last == ranks.max():
        raise ValueError(f"--validation {options.validation} leaves no row to train on.")
    return cast(NDArray[np.bool_], ranks <= last)


def _splits_by_copies(checkpoint: str | None) -> bool:
    """A run that release 0.1 began goes on with the rows that it had."""
    paths = [checkpoint, f"{checkpoint}.layer0"] if checkpoint else []
    return all(files.load_metadata(x).get(_BY_COPIES) for x in paths if os.path.exists(x))


def _picture_format(path: str) -> str:
    """Find out before training that the curves can be drawn."""
    if (suffix := os.path.splitext(path)[1].lower()) not in (".png", ".pdf", ".svg"):
        raise ValueError(f"Cannot write {path}: end its name in .png, .pdf or .svg.")
    if find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib. Run pip install '.[all]' in a clone.")
    return suffix[1:]


def _sampler(options: argparse.Namespace) -> Any:
    if options.trajectory and not (options.init and options.save_trajectory):
        raise ValueError(
            "--trajectory reads the ladder of the model in --init. To write one, pass "
            "--save-trajectory FILE."
        )
    if options.save_trajectory:
        for name in ("temperatures", "cd", "adaptive_rate"):
            if getattr(options, name):
                raise ValueError(f"--save-trajectory does not go with --{name.replace('_', '-')}.")
        return fastrbm.TrajectoryTempering(steps=options.steps)
    if options.temperatures:
        return fastrbm.ParallelTempering(options.temperatures, steps=options.steps)
    return fastrbm.Gibbs(steps=options.steps)


def _start(
    options: argparse.Namespace, source: Source, weighing: list[int], device: torch.device
) -> tuple[Saved, Rows]:
    """Return the model to train, and its rows."""
    alphabet = options.alphabet
    if options.init:
        earlier = Saved.of(options.init, device)
        model, rows = earlier.model, earlier.rows(options, source)
        alphabet = source.alphabet if isinstance(source, fasta.Fasta) else earlier.alphabet
    else:
        if isinstance(source, fasta.Fasta):
            source.encode(alphabet := alphabet or alphabets.guess(source.letters))
        rows = Rows(source, _columns(options, source, weighing))
        rows.check()
        if alphabet:
            rows.check_categories(len(alphabet))
        model = building.build(options, rows, alphabet, device)
    return Saved(model, source.array.shape[1:], rows.columns, source.dialect, alphabet), rows


def _by_similarity(options: argparse.Namespace, rows: Rows) -> Block:
    values = np.concatenate([block.astype(np.float32) for block in rows.blocks()])
    weights: Block = fastrbm.similarity_weights(values, identity=options.similarity).numpy()
    note(options, f"weighted by similarity, {len(rows):,} rows count as {weights.sum():,.1f}")
    return weights


def run(options: argparse.Namespace) -> None:
    building.check_options(options)
    if options.patience and options.epochs and options.validation is None:
        raise ValueError("--patience needs --validation, as in --validation 0.1.")
    if options.similarity and options.sample_weight:
        raise ValueError("--similarity sets the weights, so leave out --sample-weight.")
    sampler = _sampler(options)
    stored: dict[str, tuple[str | None, kinds.Kind]] = {
        "-o": (options.output, "model"),
        "--checkpoint": (options.checkpoint, "checkpoint"),
        "--save-trajectory": (options.save_trajectory, "trajectory"),
    }
    if shared.is_first():
        outputs.check(options, {**stored, "--plot": (options.plot, "other")})
    picture = options.plot and _picture_format(options.plot)
    for flag, (path, _) in stored.items():
        if os.path.splitext(path or "")[1].lower() in (*SUFFIXES, *fasta.SUFFIXES, ".gz"):
            raise ValueError(f"{flag} {path} is named like data. Try model.safetensors.")
    device = shared.prepare(options)

    source = shared.read(options, options.data)
    weighing = source.find("--sample-weight", [*filter(None, [options.sample_weight])])
    saved, rows = _start(options, source, weighing, device)
    if options.trajectory:
        sampler = replace(sampler, trajectory=saved.trajectory(options.trajectory))
    model, weights, held_out = saved.model, _weights(source, weighing), None
    by_copies = _splits_by_copies(options.checkpoint)
    if isinstance(options.validation, str):
        held_out = saved.rows(options, shared.read(options, options.validation))
    elif options.validation:
        is_held = _held(options, rows, model.base.domain if by_copies else None)
        held, used = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        rows, held_out = rows.only(used), rows.only(held)
        weights = None if weights is None else weights[used]
    if options.similarity:
        weights = _by_similarity(options, rows)
    note(options, f"training {describe(model.base)} on {len(rows):,} rows")
    metadata, checkpoint = saved.metadata(options, options.output), None
    if path := options.checkpoint:
        known = saved.metadata(options, path) | {_BY_COPIES: by_copies}
        checkpoint = Labelled(path, {"--seed": options.seed}, known)
        # A search writes its file before any layer's, so a layer's alone is of a run of 30 epochs,
        # as release 0.1 made by default.
        if not (options.epochs or os.path.exists(path)) and os.path.exists(f"{path}.layer0"):
            options.epochs = 30

    history = fastrbm.fit(
        model,
        _for_fit("data", rows),
        epochs=options.epochs,
        batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        sampler=sampler,
        persistent=not options.cd,
        n_chains=options.chains,
        jump=False if options.no_jump else None,
        gradient=options.gradient,
        adaptive_rate=options.adaptive_rate,
        pretrain_epochs=options.pretrain_epochs,
        weight_decay=options.weight_decay,
        l1=options.l1,
        l1_squared=options.l1_squared,
        sample_weight=weights,
        validation=None if held_out is None else _for_fit("validation", held_out),
        patience=options.patience,
        checkpoint=checkpoint,
        progress=shared.is_first() and not options.quiet,
    )
    if not shared.is_first():
        return
    files.write(model, options.output, metadata=metadata | {"history": asdict(history)})
    if history.trajectory:
        files.write(ladder := history.trajectory.thinned(), options.save_trajectory)
        note(options, f"wrote a ladder of {len(ladder)} rungs to {options.save_trajectory}")
    if history.validation and not history.trials:
        epoch = history.best_epoch if options.patience else None
        at = history.validation_epochs.index(epoch) if epoch else -1
        bound = "a bound of " * model.base.is_deep
        note(
            options,
            f"validation: {bound}{history.validation[at]:.3f} nats per row, after epoch "
            f"{history.validation_epochs[at]}",
        )
    note(options, f"wrote {options.output}")
    if picture and not history.loss:
        note(options, f"did not write {options.plot}, as no run was kept")
    elif picture:
        from fastrbm import plots

        with atomic.replacing(options.plot) as file:
            plots.history(history).savefig(file, format=picture)
