"""Options that several commands share."""

import argparse
import math
import sys

import torch

from fastrbm import _ranks
from fastrbm._arguments import usable_device
from fastrbm.cli import outputs
from fastrbm.io import alphabets, fasta, reading, writing
from fastrbm.io.layout import Hints
from fastrbm.io.source import Source

DATA = "a CSV, TSV, aligned FASTA, .npy or IDX file, or FILE.npz:NAME"
MODEL = "a model file or a checkpoint"
OUTPUT = "the .csv, .tsv, .npy or .npz file to write"
ROWS = "the .csv, .tsv, .npy, .npz or .fasta file to write"

_DECIMALS = {"point": ".", "comma": ","}


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be a positive integer below 2^31, not {text!r}")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 2^63 - 1, not {text!r}")
    return int(text)


def sizes(text: str) -> list[int]:
    return [positive(size.strip()) for size in text.split(",")]


def finite(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number, not {text!r}")


def _delimiter(text: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(mark) != 1 or mark in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one character, tab or space, not {text!r}")
    return mark


def _alphabet(text: str) -> str:
    try:
        return alphabets.resolve(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_shared(parser: argparse.ArgumentParser, *, random: bool = True) -> None:
    if random:
        parser.add_argument("--seed", type=whole, default=0, metavar="N", help="default: 0")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no notes or progress")
    meaning = "let an output replace the model's training file, or a file of another kind"
    parser.add_argument("--force", action="store_true", help=meaning)
    add = parser.add_argument_group(
        "reading data", "Tables seldom need the last four."
    ).add_argument
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="COLUMNS",
        help="leave these out of the model: names, or numbers from 1, with commas between",
    )
    meaning = "of FASTA: protein, dna, rna, or letters (default: the model's, or by the file)"
    add("--alphabet", type=_alphabet, metavar="LETTERS", help=meaning)
    meaning = "take a row of empty cells for no row, so that results leave it out"
    add("--skip-empty-rows", action="store_true", help=meaning)
    add("--header", type=whole, metavar="LINE", help="the line of the column names; 0 for none")
    add("--delimiter", type=_delimiter, metavar="MARK", help="a character, tab or space")
    add("--decimal", choices=_DECIMALS, help="the decimal mark")
    add("--encoding", metavar="NAME", help="such as cp1252")


def add_keep(parser: argparse.ArgumentParser) -> None:
    meaning = "copy these columns of DATA to the output: names, or numbers from 1"
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMNS", help=meaning)


def is_first() -> bool:
    """Whether this process is the one that prints and writes."""
    return _ranks.launched()[0] == 0


def note(options: argparse.Namespace, text: str) -> None:
    if is_first() and not options.quiet:
        print(text, file=sys.stderr)


def prepare(options: argparse.Namespace) -> torch.device:
    """Seed torch, and return this process's device."""
    torch.manual_seed(getattr(options, "seed", 0))
    _, world_size, local_rank = _ranks.launched()
    name = f"cuda:{local_rank}" if options.device == "cuda" and world_size > 1 else options.device
    device = usable_device("--device", name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def check_result_file(options: argparse.Namespace, *, may_be_fasta: bool = False) -> None:
    if is_first():
        outputs.check(options, {"-o": (options.output, "other")})
    if may_be_fasta and fasta.is_named(options.output):
        return
    others = fasta.SUFFIXES[:1] if may_be_fasta else ()
    table = options.output is not None and writing.is_table(options.output, others)
    if getattr(options, "keep", None) and not table:
        raise ValueError("--keep needs a table to write to, as in -o results.csv.")


def read(options: argparse.Namespace, path: str, *, aligned: bool = False) -> Source:
    """``aligned`` says that the command writes a result for each row, so none may go missing."""
    decimal, keep = _DECIMALS.get(options.decimal), aligned and not options.skip_empty_rows
    hints = Hints(options.header, options.delimiter, decimal, options.encoding, keep)
    source = reading.read(path, hints)
    for text in source.notes:
        note(options, text)
    return source
