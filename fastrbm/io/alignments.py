"""FASTA files for Python programs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastrbm.io import alphabets, fasta, reading
from fastrbm.quality import sets
from fastrbm.storage.atomic import PathLike


@dataclass(frozen=True, eq=False)
class Alignment:
    """What `read_fasta` found.

    Attributes:
        sequences: ``(sequences, sites)`` indices into ``alphabet``, in uint8.
        names: Each sequence's header line, without its ``>``.
    """

    sequences: Tensor
    names: tuple[str, ...] = field(repr=False)
    alphabet: str


def read_fasta(path: PathLike, *, alphabet: str | None = None) -> Alignment:
    """Read aligned sequences, in either case, wrapped or not, and gzipped or not.

    Args:
        alphabet: ``"protein"``, ``"dna"``, ``"rna"``, or the letters in the order of their
            categories. By default it is whichever of those three the letters suggest.
    """
    label = os.fspath(path)
    if not isinstance(raw := reading.contents(label), bytes):
        raise ValueError(f"Cannot read {label}: it holds an array, and is no FASTA file.")
    file = fasta.Fasta(label, raw, None)
    alphabet = alphabets.guess(file.letters) if alphabet is None else alphabets.resolve(alphabet)
    file.encode(alphabet)
    return Alignment(torch.from_numpy(file.array).to(torch.uint8), file.headers, alphabet)


def write_fasta(
    sequences: Any, path: PathLike, *, alphabet: str, names: Sequence[str] | None = None
) -> None:
    """Write ``(sequences, sites)`` indices as letters, by default named sample_1 and so on."""
    alphabet = alphabets.resolve(alphabet)
    rows = sets.matrix("sequences", sequences, len(alphabet)).numpy()
    headers = fasta.numbered(len(rows)) if names is None else [*names]
    if isinstance(names, str) or len(headers) != len(rows):
        raise ValueError(f"names must list one name for each of the {len(rows)} sequences.")
    for i, name in enumerate(headers):
        if not isinstance(name, str) or "\n" in name or "\r" in name:
            raise ValueError(f"names[{i}] must be one line of text, not {name!r}.")
    fasta.write(path, headers, [fasta.spelled(rows, alphabet)])
