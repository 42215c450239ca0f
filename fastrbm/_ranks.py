"""The processes that share a job through torch.distributed. One alone sends nothing."""

import atexit
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from fastrbm._arguments import generator_device
from fastrbm._torch import tree_map_only

_Value = TypeVar("_Value")


def _grouped() -> bool:
    return dist.is_available() and dist.is_initialized()


def launched() -> tuple[int, int, int]:
    """Return the rank, the number of ranks, and the rank on this machine."""
    local = int(os.environ.get("LOCAL_RANK", 0))
    if _grouped():
        return dist.get_rank(), dist.get_world_size(), local
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), local
    return 0, 1, 0


def draw_seed(generator: torch.Generator | None) -> int:
    device = generator_device(generator, torch.device("cpu"))
    return int(torch.randint(2**62, (), generator=generator, device=device))


def seeded(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)


def own_stream(device: torch.device) -> torch.Generator | None:
    """In a process group, return a generator that differs by rank even if their seeds agree."""
    if _grouped() and dist.get_world_size() > 1:
        return seeded(draw_seed(None) + dist.get_rank(), device)
    return None


def _leave() -> None:
    if _grouped():
        dist.destroy_process_group()


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls, and gets the same bits from each."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, distributed: bool | None, device: torch.device) -> "Ranks":
        """Start the process group if the launcher asks for one, unless ``distributed`` is false."""
        if distributed not in (None, True, False):
            raise TypeError(f"distributed must be True, False or None, not {distributed!r}.")
        rank, size, _ = (0, 1, 0) if distributed is False else launched()
        if size == 1:
            if distributed and not (_grouped() or "WORLD_SIZE" in os.environ):
                raise RuntimeError("distributed=True needs torchrun, or a process group.")
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)  # NCCL sends objects through the current device.
        if not _grouped():
            # Torch's optimisers import this, and it keeps any group that it finds for good. That
            # group's threads would then outlive Python, which aborts the process now and then.
            importlib.import_module("torch.distributed.nn")
            nccl = torch.cuda.is_available() and dist.is_nccl_available()
            backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
            dist.init_process_group(backend)
            atexit.register(_leave)
        return cls(rank, size)

    def mean(self, tensors: Sequence[Tensor], weight: float = 1.0) -> list[Tensor]:
        """Return each tensor's mean over the ranks, each of which counts by its ``weight``."""
        if self.size == 1:
            return list(tensors)
        flat = torch.cat([*(x.flatten() for x in tensors), tensors[0].new_ones(1)]).mul_(weight)
        dist.all_reduce(flat)
        parts = (flat[:-1] / flat[-1]).split([x.numel() for x in tensors])
        return [part.view(x.shape).to(x.dtype) for part, x in zip(parts, tensors, strict=True)]

    def stack(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor, along a new first dimension."""
        parts = [tensor]
        if self.size > 1:
            parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
            dist.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)

    def gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value. Among several, tensors in lists and dicts come on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, tree_map_only(Tensor, Tensor.cpu, value))
        return values

    def first(self, function: Callable[[], _Value]) -> _Value:
        """Call ``function`` on rank 0, and return or raise on every rank what it did there."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = tree_map_only(Tensor, Tensor.cpu, function())
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return cast(_Value, outcome[0])

    def agree(self, what: str, values: dict[str, Any]) -> None:
        """Raise unless all ranks have the same values."""
        first, *others = self.gather(values)
        for rank, other in enumerate(others, 1):
            for name in first:
                if other.get(name) != first[name]:
                    raise ValueError(
                        f"Every rank must call {what} alike, but {name} is {first[name]} on rank 0 "
                        f"and {other.get(name)} on rank {rank}. For a call of each rank's own, "
                        "pass distributed=False."
                    )

    def stream(self, generator: torch.Generator | None, device: torch.device) -> torch.Generator:
        """Return this rank's own generator, seeded from rank 0's ``generator``."""
        seed = self.gather(draw_seed(generator))[0]
        return seeded(seed + self.rank, device)


ALONE = Ranks()
