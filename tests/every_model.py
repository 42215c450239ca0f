"""A tiny model of every kind that can be saved and trained, and data for it."""

import torch
from wrappers import BASES, CONTINUOUS, fresh, rows_for

import fastrbm

DEEP = ["deep-binary", "deep-gaussian"]
ROW_KINDS = [*BASES, *DEEP, "scaled-binary", "scaled-flow-gaussian", "scaled-deep-gaussian"]
KINDS = [*ROW_KINDS, *(f"rnn-{kind}" for kind in ("binary", *CONTINUOUS))]


def build(kind, n_visible=3):
    if kind.startswith("scaled-"):
        base = build(kind.removeprefix("scaled-"), n_visible)
        names = [f"é{i}" for i in range(n_visible)]
        return fastrbm.Scaled(base, location=100, scale=2 + torch.arange(n_visible), columns=names)
    if kind in DEEP:
        return (fastrbm.DBM if "binary" in kind else fastrbm.GaussianDBM)([n_visible, 3, 2])
    return fresh(kind, n_visible, steps=1)


def data_for(kind, n, n_visible=3):
    if "rnn" in kind:
        return [rows_for(kind, 1 + i % 4, n_visible) for i in range(n)]
    rows = rows_for(kind, n, n_visible)
    return 100 + rows * (2 + torch.arange(n_visible)) if "scaled" in kind else rows
