"""The Triton kernels. Triton itself is imported when they are first wanted."""

import functools
import importlib
import os
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fastrbm._backends.dispatch import OPS, Variant
from fastrbm._backends.problem import Problem
from fastrbm._backends.subjects import Subject, has_sites, outline
from fastrbm._backends.triton import tiles


@functools.cache
def _load() -> tuple[Any, str | None]:
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < (3, 6):
            return None, f"it needs Triton 3.6 or later, not {version}"
        return importlib.import_module("fastrbm._backends.triton.calls"), None
    except Exception as error:
        return None, f"Triton did not load ({error})"


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    """Return the shared memory that a block can have, or 0 without bfloat16 tensor cores."""
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return int(properties.shared_memory_per_block)
    return int(properties.shared_memory_per_block_optin) if properties.major >= 8 else 0


class Family:
    name = "triton"
    ops: Collection[str] = OPS

    def why_off(self) -> str | None:
        if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
            return "torch sees no GPU, and TRITON_INTERPRET=1 is not set"
        calls, reason = _load()
        if calls and not (calls.INTERPRETED or torch.cuda.is_available()):
            return "torch sees no GPU, and Triton was loaded without TRITON_INTERPRET=1"
        return reason

    def refusal(self, device: torch.device) -> str | None:
        if reason := self.why_off():
            return reason
        if device.type != ("cpu" if _load()[0].INTERPRETED else "cuda"):
            return f"the tensors are on {device}"
        if device.type == "cuda" and not _shared_bytes(device):
            return f"{device} is older than compute capability 8.0"
        return None

    def variants(self, op: str, problem: Subject, forced: bool) -> Sequence[Variant]:
        calls = _load()[0]
        if has_sites(problem) and op not in tiles.WITH_SITES:
            return [calls.SITE_ENERGIES]
        if isinstance(problem, Problem) and not calls.takes(problem):
            return []
        if calls.INTERPRETED:
            return [calls.Kernels()]
        shape = outline(problem)
        worth = tiles.worth_trying(op, shape, _shared_bytes(shape.device))
        if has_sites(problem):
            worth = [tile for tile in worth if tile in tiles.WITH_SITES[op]]
        return [calls.Kernels(tile) for tile in worth]

    def is_unrivalled(self, op: str, problem: Subject) -> bool:
        return False
