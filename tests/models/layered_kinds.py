"""`every_model`, with spins and categories too."""

import every_model
import torch

import fastrbm

_SITES = {
    "spin": lambda: fastrbm.SpinRBM(3, 2),
    "deep-spin": lambda: fastrbm.SpinDBM([3, 3, 2]),
    "categorical": lambda: fastrbm.CategoricalRBM(3, 2, n_categories=3),
    "deep-categorical": lambda: fastrbm.CategoricalDBM([3, 3, 2], n_categories=3),
}
LAYERED = ["binary", "gaussian", *every_model.DEEP, *_SITES]


def build(kind):
    return _SITES[kind]() if kind in _SITES else every_model.build(kind)


def data_for(kind, n):
    if kind not in _SITES:
        return every_model.data_for(kind, n)
    return 2.0 * torch.randint(2, (n, 3)) - 1 if "spin" in kind else torch.randint(3, (n, 3))
