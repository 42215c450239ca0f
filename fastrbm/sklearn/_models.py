"""The model that a transformer's parameters describe."""

import threading
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from sklearn.preprocessing import StandardScaler

from fastrbm import DBM, PIAF, RBM, GaussianDBM, GaussianRBM, Scaled, SpikeSlabRBM, _memory
from fastrbm._arguments import count, one_of, usable_device
from fastrbm.models.hidden import HIDDEN_UNITS
from fastrbm.models.model import Model
from fastrbm.sklearn import _rows

_VISIBLES = "auto", "bernoulli", "gaussian", "spike-slab"

# Models draw their first weights from torch's global generator, which joblib's threads share.
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class Design:
    hidden: tuple[int, ...]
    visible: str
    flow: tuple[int, ...] | None
    device: torch.device
    hidden_units: str = "bernoulli"

    @classmethod
    def of(
        cls, n_components: Any, visible: str, hidden_units: str, flow: Any, device: Any, rows: Any
    ) -> "Design":
        hidden = _sizes("n_components", n_components)
        flow = None if flow is None else _sizes("flow", flow)
        if one_of("visible", visible, _VISIBLES) == "auto":
            binary = flow is None and _rows.are_probabilities(*_rows.span(rows))
            visible = "bernoulli" if binary else "gaussian"
        if len(hidden) > 1 and (flow or visible == "spike-slab"):
            raise ValueError(
                f"A flow or a spike-and-slab RBM takes one n_components, not {hidden}."
            )
        if flow and visible == "bernoulli":
            raise ValueError('A flow needs real visibles: visible="gaussian" or "spike-slab".')
        is_plain = len(hidden) == 1 and not flow and visible != "spike-slab"
        if (
            one_of("hidden_units", hidden_units, tuple(HIDDEN_UNITS)) != "bernoulli"
            and not is_plain
        ):
            raise ValueError(
                f'hidden_units="{hidden_units}" needs an RBM: one n_components, no flow, and no '
                "spikes and slabs."
            )
        return cls(hidden, visible, flow, usable_device("device", device), hidden_units)

    def build(self, rows: Any, seed: int) -> Scaled:
        """Return an untrained model, which standardises real rows."""
        weights = sum(a * b for a, b in pairwise([rows.shape[1], *self.hidden]))
        _memory.require(8 * weights, self.device, f"{weights:,} weights", "Lower n_components.")
        with _BUILDING, torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            base = self._base(rows.shape[1]).to(self.device)
        if base.binary:
            return Scaled(base)
        scaler = StandardScaler()
        for piece in _rows.pieces(rows):
            scaler.partial_fit(piece)
        return Scaled(base, location=scaler.mean_, scale=scaler.scale_)

    def _base(self, n_visible: int) -> Model:
        binary, dtype = self.visible == "bernoulli", torch.float32
        if len(self.hidden) > 1:
            return (DBM if binary else GaussianDBM)([n_visible, *self.hidden], dtype=dtype)
        sizes = n_visible, self.hidden[0]
        if binary:
            return RBM(*sizes, hidden_units=self.hidden_units, dtype=dtype)
        machine = (
            GaussianRBM(*sizes, hidden_units=self.hidden_units, dtype=dtype)
            if self.visible == "gaussian"
            else SpikeSlabRBM(*sizes, dtype=dtype)
        )
        return PIAF(machine, hidden=self.flow) if self.flow else machine


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    if isinstance(sizes, str) or not hasattr(sizes, "__len__"):
        return (count(name, sizes),)
    if not len(sizes):
        raise ValueError(f"{name} must list at least one layer's size.")
    return tuple(count(f"{name}[{i}]", size) for i, size in enumerate(sizes))
