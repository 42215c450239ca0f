"""Checks of plain arguments, for every part of the package."""

import math
import numbers
from collections.abc import Collection, Sequence

import torch


def count(name: str, value: int, *, least: int = 1) -> int:
    """Return ``value`` as an int, if it is a whole number that is large enough."""
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return value if isinstance(value, int | torch.SymInt) else int(value)


def amount(name: str, value: float, *, zero: bool = False) -> float:
    """Return ``value`` as a float, if it is finite and positive (or zero, if allowed)."""
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if not (math.isfinite(value) and (value > 0 or (zero and value == 0))):
        rule = "not negative" if zero else "positive"
        raise ValueError(f"{name} must be finite and {rule}, not {value}.")
    return float(value)


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def generator_device(generator: torch.Generator | None, default: torch.device) -> torch.device:
    """Return the device on which to draw with ``generator``."""
    if generator is None:
        return default
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")
    return generator.device


def usable_device(name: str, device: torch.device | str) -> torch.device:
    """Return the device, if a tensor can live there."""
    try:
        torch.ones(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"{name} {device} cannot be used: {str(error).splitlines()[0]}") from None
    return torch.device(device)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def uniform(
    shape: Sequence[int], device: torch.device, generator: torch.Generator | None
) -> torch.Tensor:
    """Return float64 numbers in [0, 1) on ``device``, wherever ``generator`` is."""
    source = generator_device(generator, device)
    return torch.rand(shape, generator=generator, device=source, dtype=torch.float64).to(device)


def normal(like: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    """As ``torch.randn_like``, wherever ``generator`` is."""
    device = generator_device(generator, like.device)
    return torch.randn(like.shape, generator=generator, device=device).to(like)
