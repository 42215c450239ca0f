"""How a check tells the runner what it has found."""

import json
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fastrbm._backends import choice, faults
from gpu_check.runner import MARK, READY

# fastrbm goes on after each of these warnings, but by a slower way than the one being checked.
FALLBACKS = "switched off", "slow reference"
EAGER = "CUDA graph"


class Skipped(Exception):
    """What was run could not have failed here, or measured nothing."""


def needs_gpu(device: str) -> None:
    if device == "cpu":
        raise Skipped("only a GPU can tell")


def await_turn(device: str) -> None:
    """Wait until the GPU is this check's alone, and drop the choices made while it was shared."""
    faults.wait(torch.device(device))
    print("\n" + READY)
    sys.stdin.read()
    for dispatcher in choice.dispatchers():
        dispatcher.forget()


def emit(name: str, status: str, reason: str | None = None, **figures: Any) -> None:
    print("\n" + MARK + json.dumps({"name": name, "status": status, "reason": reason, **figures}))


@contextmanager
def finding(
    name: str, fails_on: Sequence[str] = (*FALLBACKS, EAGER), *, unless_passed: bool = False
) -> Iterator[dict[str, Any]]:
    """Report the block, with the figures that it puts in the dict, and go on whatever it raises.

    The figure "says" goes into the summary. A `RuntimeWarning` that holds any of ``fails_on`` is a
    failure, but does not stop the block.
    """
    figures: dict[str, Any] = {}
    status, reason = "passed", None
    with warnings.catch_warnings(record=True, action="default") as caught:
        try:
            yield figures
        except Skipped as why:
            status, reason, figures = "skipped", str(why), {}
        except Exception as error:
            traceback.print_exc()
            status, reason = "failed", f"{type(error).__name__}: {error}"[:1000]
    for warning in caught:
        figures.setdefault("warnings", []).append(text := str(warning.message)[:1000])
        serious = issubclass(warning.category, RuntimeWarning) and any(x in text for x in fails_on)
        if serious and status != "failed":
            status, reason = "failed", text
    if not (unless_passed and status == "passed"):
        emit(name, status, reason, **figures)
