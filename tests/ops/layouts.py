"""Copies of a tensor in awkward layouts."""

import math

import torch


def among_junk(x):
    """Return every other element of a buffer whose other elements must not be read."""
    junk = math.nan if x.is_floating_point() else True
    buffer = torch.full([2 * size + 1 for size in x.shape], junk, dtype=x.dtype)
    return buffer[(slice(1, None, 2),) * x.ndim].copy_(x)


def transposed(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def negated(x):
    """Return a view that torch negates only as it is read."""
    return torch.complex(x, -x).conj().imag
