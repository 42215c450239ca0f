"""The kernels that won their trials, kept on disk for later processes.

A file only names one of the variants that a call is offered, and that is still checked before its
first use. So a stale or damaged file can cost time, but cannot change what is computed.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import torch


def _gpu(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def place(device: torch.device, trial: object) -> Path | None:
    """Return the file for a trial, which its repr describes, or None if none is to be kept."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastrbm")
    if not ((folder := os.environ.get("FASTRBM_CACHE", usual)) and (gpu := _gpu(device))):
        return None
    # Installing again touches this file, and may bring other kernels under the same names.
    facts = gpu, torch.__version__, os.stat(__file__).st_mtime_ns, trial
    return Path(os.path.expanduser(folder), hashlib.sha256(repr(facts).encode()).hexdigest())


def read(path: Path | None) -> str | None:
    with suppress(OSError):
        return path.read_text(errors="replace") if path else None
    return None


def write(path: Path | None, winner: str) -> None:
    """A folder that cannot be written only means that the next process makes its own trial."""
    if path:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(winner)
