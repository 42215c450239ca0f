"""The ``fastrbm`` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from fastrbm import __version__, _ranks
from fastrbm.cli import bench, impute, info, sample, score, train, transform
from fastrbm.storage import atomic

_COMMANDS = {
    "train": train,
    "sample": sample,
    "score": score,
    "transform": transform,
    "impute": impute,
    "info": info,
    "bench": bench,
}
# Under torchrun every rank runs these, and rank 0 alone the others.
_COLLECTIVE = "train", "score"


def _discard_output() -> None:
    """Python would flush it again at exit, and fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastrbm", description="Fast Boltzmann machines.")
    parser.add_argument("--version", action="version", version=f"fastrbm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_options(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    rank = _ranks.launched()[0]
    if rank and options.command not in _COLLECTIVE:
        return 0

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if not rank:
            tqdm.write(f"fastrbm {options.command}: warning: {message}", sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return 141
    except (ValueError, RuntimeError, MemoryError, OSError, ImportError) as error:
        reason = str(error) or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            reason = f"{error.filename}: {error.strerror}."
        elif isinstance(error, OSError) and error.errno in atomic.NO_ROOM:
            reason = f"standard output: {error.strerror}."
            _discard_output()
        where = f" on rank {rank}" if rank else ""
        print(f"fastrbm {options.command}: error{where}: {reason}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
