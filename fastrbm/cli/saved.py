"""A model, with what is known of the file that it was trained on."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastrbm
from fastrbm.cli.options import note, prepare
from fastrbm.io.layout import Dialect
from fastrbm.io.rows import Block, Rows
from fastrbm.io.source import Source, listed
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

    @classmethod
    def load(cls, options: argparse.Namespace) -> "Saved":
        saved = cls.of(options.model, prepare(options))
        saved.model.requires_grad_(False)
        return saved

    @classmethod
    def of(cls, path: str, device: torch.device) -> "Saved":
        model = fastrbm.load(path, device=device)
        if isinstance(model, Model):
            model = fastrbm.Scaled(model)
        if not isinstance(model, fastrbm.Scaled):
            raise ValueError(
                f"{path} holds a {type(model).__name__}, but the command line takes only "
                "models of rows. Use it from Python, through fastrbm.load."
            )
        if (known := fastrbm.load_metadata(path).get(_KEY)) is None:
            return cls(model)
        try:
            saved = cls(model, known["shape"], known["columns"], Dialect(**known["dialect"]))
            # Python code may have saved another model with this one's metadata.
            return saved if len(saved.columns) == model.n_visible else cls(model)
        except (KeyError, TypeError):
            raise ValueError(f"The {_KEY!r} metadata of {path} is damaged.") from None

    def save(self, path: str, history: fastrbm.History) -> None:
        known = {"shape": self.shape, "columns": self.columns, "dialect": asdict(self.dialect)}
        fastrbm.save(self.model, path, metadata={_KEY: known, "history": asdict(history)})

    @property
    def row_shape(self) -> tuple[int, ...]:
        """That of an image, if the model has all of its pixels."""
        whole = self.shape and np.prod(self.shape) == self.model.n_visible
        return tuple(self.shape) if whole else (self.model.n_visible,)

    def rows(self, options: argparse.Namespace, source: Source, *, gaps: bool = False) -> Rows:
        """Return the model's columns of ``source``, in its order, and check their values."""
        names = self.model.columns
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
            columns = self._by_position(options, source)
        rows = Rows(source, columns)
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
        raise ValueError(
            f"The model has {self.model.n_visible} columns, but {source.label} has {len(numeric)} "
            f"that hold numbers.{advice}"
        )

    def check_range(self, rows: Rows) -> None:
        location, scale = self.model.location.cpu().numpy(), self.model.scale.cpu().numpy()
        binary, dtype = self.model.base.binary, next(self.model.parameters()).dtype
        low, high = (0, 1) if binary else (torch.finfo(dtype).min, torch.finfo(dtype).max)

        def outside(block: Block) -> Any:
            encoded = (block - location) / scale
            return (encoded < low) | (encoded > high)

        if cell := rows.first(outside):
            i = rows.columns.index(cell[1])
            reason = f"which is too large for a model in {dtype}"
            if binary:
                reason = (
                    f"but the model's binary units take {location[i]:g} to "
                    f"{location[i] + scale[i]:g}. Rescale the data, or train with --range or "
                    "--visible gaussian"
                )
            raise ValueError(f"{rows.describe(*cell)}, {reason}.")

    def tensors(self, rows: Rows) -> Iterator[Tensor]:
        return (torch.from_numpy(block).to(self.model.scale) for block in rows.blocks())


def describe(model: Any) -> str:
    """Return, for instance, "PIAF over SpikeSlabRBM 22-64"."""
    if isinstance(model, fastrbm.PIAF):
        return f"PIAF over {describe(model.base)}"
    sizes = getattr(model, "sizes", None) or (model.n_visible, model.n_hidden)
    return f"{type(model).__name__} {'-'.join(map(str, sizes))}"
