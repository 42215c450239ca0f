"""Refusing work that cannot fit in memory, before the system has to kill it."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

# Less than this is not worth the lookup.
_SMALL = 2**26

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def capacity(device: torch.device) -> float:
    """Return the bytes that the device has in all, or infinity if that is unknown."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    limits = [math.inf]
    if device.type == "cpu":
        with suppress(AttributeError, ValueError, OSError):
            limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        for path in _CONTAINER_LIMITS:
            with suppress(ValueError, OSError):
                limits.append(int(Path(path).read_text()))
    return min(limits)


def require(n_bytes: int, device: torch.device, what: str, advice: str) -> None:
    if not torch.compiler.is_compiling() and n_bytes > _SMALL and n_bytes > capacity(device):
        raise MemoryError(
            f"{what} would take about {n_bytes / 2**30:,.1f} GiB, but {device} has "
            f"{capacity(device) / 2**30:,.1f} GiB. {advice}"
        )


def require_chains(n_chains: int, n_units: int, like: torch.Tensor) -> None:
    """A sweep holds its input, its output and about as much again."""
    each = 3 * n_units * like.element_size()
    if not torch.compiler.is_compiling() and n_chains * each > _SMALL:
        most = capacity(like.device) / each
        advice = f"At most {most:,.0f} fit, counting each temperature: run fewer at a time."
        require(n_chains * each, like.device, f"{n_chains:,} chains", advice)
