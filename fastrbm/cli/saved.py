"""A model, with what is known of the file that it was trained on."""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastrbm
from fastrbm import _data
from fastrbm.cli import outputs
from fastrbm.cli.options import note, prepare
from fastrbm.io import alphabets
from fastrbm.io.fasta import Fasta
from fastrbm.io.layout import Dialect
from fastrbm.io.rows import Block, Rows
from fastrbm.io.source import Source, listed
from fastrbm.io.tables import Table
from fastrbm.models.model import Model

_KEY = "command_line"

# Chains start from at most this many rows of a file.
MOST_STARTS = 10_000


@dataclass(frozen=True)
class Saved:
    model: fastrbm.Scaled
    shape: Sequence[int] = ()  # Of a row of the training file, with every column
    columns: Sequence[int] = ()  # Those that the visible units stand for
    dialect: Dialect = field(default_factory=Dialect)
    alphabet: str | None = None

    @classmethod
    def load(cls, options: argparse.Namespace) -> "Saved":
        saved = cls.of(options.model, prepare(options))
        _data.require_numbers(saved.model.requires_grad_(False))
        return saved

    @classmethod
    def of(cls, path: str, device: torch.device) -> "Saved":
        model = fastrbm.load(path, device=device)
        if isinstance(model, Model):
            model = fastrbm.Scaled(model)
        if isinstance(model, fastrbm.Trajectory):
            raise ValueError(f"{path} holds a Trajectory and no model. Pass it as --trajectory.")
        if not isinstance(model, fastrbm.Scaled):
            raise ValueError(
                f"{path} holds a {type(model).__name__}, but the command line takes only "
                "models of rows. Use it from Python, through fastrbm.load."
            )
        if (known := fastrbm.load_metadata(path).get(_KEY)) is None:
            return cls(model)
        try:
            dialect, letters = Dialect(**known["dialect"]), known.get("alphabet")
            alphabet = letters and alphabets.resolve(letters)
            saved = cls(model, known["shape"], known["columns"], dialect, alphabet)
            # Python code may have saved another model with this one's metadata.
            return saved if len(saved.columns) == model.n_visible else cls(model)
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"The {_KEY!r} metadata of {path} is damaged.") from None

    def metadata(self, options: argparse.Namespace, path: str) -> dict[str, Any]:
        """Return what `train` records in the model file or the checkpoint at ``path``."""
        known = {name: getattr(self, name) for name in ("shape", "columns", "alphabet")}
        known["dialect"] = asdict(self.dialect)
        return {_KEY: known, outputs.KEY: outputs.training_files(options, path)}

    @property
    def row_shape(self) -> tuple[int, ...]:
        """That of an image, if the model has all of its pixels."""
        whole = self.shape and np.prod(self.shape) == self.model.n_visible
        return tuple(self.shape) if whole else (self.model.n_visible,)

    def letters(self, options: argparse.Namespace, source: Fasta | None = None) -> str:
        """Return the alphabet in which the model's rows are read and written."""
        if not (n := self.model.base.domain.categories):
            raise ValueError(f"FASTA needs a categorical model, not {describe(self.model.base)}.")
        alphabet: str | None = options.alphabet or self.alphabet
        if self.alphabet and alphabet != self.alphabet:
            raise ValueError(f"The model's alphabet is {self.alphabet}, so leave out --alphabet.")
        guess = alphabets.guess(source.letters) if source else alphabets.NAMED["protein"]
        if not alphabet and len(guess) == n:
            advice = "If its categories are in another order, pass --alphabet."
            warnings.warn(
                f"The model names no alphabet, so {guess} is used. {advice}", stacklevel=1
            )
        if len(alphabet := alphabet or guess) != n:
            raise ValueError(f"Pass --alphabet with a letter for each of the {n} categories.")
        return alphabet

    def trajectory(self, path: str) -> fastrbm.Trajectory:
        """Return the ladder in a file, which must end at this model."""
        ladder = fastrbm.load(path, device=self.model.scale.device)
        if not isinstance(ladder, fastrbm.Trajectory):
            raise ValueError(f"{path} holds a model, not the ladder from train --save-trajectory.")
        last, own = ([*x.state_dict().values()] for x in (ladder.models[-1], self.model.base))
        if len(last) != len(own) or not all(map(torch.equal, last, own)):
            raise ValueError(f"The trajectory in {path} ends at another model than this one.")
        return ladder

    def rows(self, options: argparse.Namespace, source: Source, *, gaps: bool = False) -> Rows:
        """Return the model's columns of ``source``, in its order, and check their values."""
        names = self.model.columns
        if isinstance(source, Fasta):
            source.encode(self.letters(options, source), keep_unknown=gaps)
        if names and source.names:
            if needed := {*names} & {x for word in options.exclude for x in word.split(",")}:
                raise ValueError(
                    f"--exclude names {listed(sorted(needed))}, which the model needs."
                )
            found = source.named(names)
            if missing := [name for name, i in zip(names, found, strict=True) if i is None]:
                raise ValueError(
                    f"{source.label} lacks the model's column{'s' * (len(missing) > 1)} "
                    f"{listed(missing)}. It has {listed(source.names, 40)}."
                )
            columns = [i for i in found if i is not None]
        else:
            if names and isinstance(source, Table):
                source.refuse_names_as_data(names)
            columns = self._by_position(options, source)
        rows = Rows(source, columns)
        if source.empty_rows and not gaps:
            rows = rows.only(np.delete(np.arange(len(source)), source.empty_rows))
            warnings.warn(
                f"{source.label} has empty rows, whose results are empty too: row "
                f"{listed(i + 1 for i in source.empty_rows)}. Fill them with fastrbm impute, or "
                "pass --skip-empty-rows.",
                stacklevel=1,
            )
        rows.check(gaps=gaps)
        self.check_range(rows)
        return rows

    def _by_position(self, options: argparse.Namespace, source: Source) -> list[int]:
        excluded = source.find("--exclude", options.exclude)
        others = [i for i in range(source.width) if i not in excluded]
        numeric = [i for i in others if i not in source.left_out]
        choices = [
            numeric,
            [i for i in others if source.left_out.get(i, "empty") == "empty"],
            others,
        ]
        alike = self.shape and np.prod(self.shape) == source.width
        if alike and len(numeric) != self.model.n_visible and {*excluded}.isdisjoint(self.columns):
            choices.insert(0, [*self.columns])
        for columns in choices:
            if len(columns) == self.model.n_visible:
                if self.model.columns or source.names or len(columns) < source.width:
                    taken = listed(map(source.name, columns))
                    note(options, f"{source.label}: matched by position, taking columns {taken}")
                return columns
        advice = " Leave out the others with --exclude." * (len(numeric) > self.model.n_visible)
        kind = "sites" if isinstance(source, Fasta) else "that hold numbers"
        raise ValueError(
            f"The model has {self.model.n_visible} columns, but {source.label} has {len(numeric)} "
            f"{kind}.{advice}"
        )

    def check_range(self, rows: Rows) -> None:
        location, scale = self.model.location.cpu().numpy(), self.model.scale.cpu().numpy()
        domain, dtype = self.model.base.domain, next(self.model.parameters()).dtype
        if domain.categories:
            return rows.check_categories(domain.categories)
        binary, spin = domain.kind == "binary", domain.kind == "spin"
        low, high = (0, 1) if binary else (torch.finfo(dtype).min, torch.finfo(dtype).max)

        def outside(block: Block) -> Any:
            encoded = (block - location) / scale
            return abs(abs(encoded) - 1) > 0 if spin else (encoded < low) | (encoded > high)

        if cell := rows.first(outside):
            i = rows.columns.index(cell[1])
            reason, up = f"which is too large for a model in {dtype}", location[i] + scale[i]
            if spin:
                reason = f"but the model's spins are {location[i] - scale[i]:g} and {up:g}"
            elif binary:
                reason = (
                    f"but the model's binary units take {location[i]:g} to {up:g}. Rescale the "
                    "data, or train with --range or --visible gaussian"
                )
            raise ValueError(f"{rows.describe(*cell)}, {reason}.")

    def tensors(self, rows: Rows) -> Iterator[Tensor]:
        return (torch.from_numpy(block).to(self.model.scale) for block in rows.blocks())


def describe(model: Any) -> str:
    """Return, for instance, "PIAF over SpikeSlabRBM 22-64"."""
    if isinstance(model, fastrbm.PIAF):
        return f"PIAF over {describe(model.base)}"
    sizes = getattr(model, "sizes", None) or (model.n_visible, model.n_hidden)
    kind = getattr(model, "hidden_units", "bernoulli")
    suffix = f" with {kind} hidden units" * (kind != "bernoulli")
    return f"{type(model).__name__} {'-'.join(map(str, sizes))}{suffix}"
