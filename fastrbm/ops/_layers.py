"""How a caller describes a layer."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Bernoulli:
    """Units in {0, 1} with potential ``U = -bias · x``.

    Each parameter is a number, or a tensor that broadcasts against ``(..., units)``. ``scale``
    multiplies the units in their couplings only, and defaults to 1.
    """

    bias: Tensor | float
    _: KW_ONLY
    scale: Tensor | float | None = None


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Real units with potential ``U = Σ (x - mean)² / (2 variance)``.

    Parameters are as for `Bernoulli`. A Gaussian RBM has ``scale = 1 / variance``.
    """

    mean: Tensor | float
    variance: Tensor | float
    _: KW_ONLY
    scale: Tensor | float | None = None


@dataclass(frozen=True, eq=False)
class Spin:
    """Units in {-1, 1} with potential ``U = -bias · x``. Parameters are as for `Bernoulli`."""

    bias: Tensor | float
    _: KW_ONLY
    scale: Tensor | float | None = None


@dataclass(frozen=True, eq=False)
class Categorical:
    """Sites that each take one of q categories, with potential ``U = -Σ_i bias[i, x_i]``.

    ``bias`` broadcasts against ``(..., sites, q)``, and its last axis sets q. The state is
    ``(..., sites)`` integers. The weights have ``sites * q`` rows or columns for the layer, and
    number ``i * q + x_i`` of them is that of site ``i``.
    """

    bias: Tensor
    scale: ClassVar[None] = None


@dataclass(frozen=True, eq=False)
class SpikeSlab:
    """A spike-and-slab RBM's real visibles ``v``, binary spikes ``h`` and real slabs ``s``.

        E = ½ Σ (precision + h @ modulation.T) v² - (v @ weight) · (s h)
            + ½ Σ (s - slab_mean h)² - spike_bias · h

    ``precision`` has a value for each visible and ``slab_mean`` one for each hidden unit, or each
    is a number. ``spike_bias`` broadcasts against ``(..., n_hidden)``. ``modulation`` has the shape
    of the weight, and is not negative.

    The model has a distribution if the largest singular value of ``weight / √precision[:, None]``
    is below 1. Slabs of precision α are those of ``weight / √α`` and ``slab_mean √α``, over ``√α``.
    """

    precision: Tensor | float
    spike_bias: Tensor | float
    _: KW_ONLY
    slab_mean: Tensor | float = 0.0
    modulation: Tensor | None = None


Layer = Bernoulli | Gaussian | Spin | Categorical

# This lets torch.func map and differentiate over the tensors inside a layer.
torch.export.register_dataclass(Bernoulli, serialized_type_name="fastrbm.ops.Bernoulli")
torch.export.register_dataclass(Gaussian, serialized_type_name="fastrbm.ops.Gaussian")
torch.export.register_dataclass(Spin, serialized_type_name="fastrbm.ops.Spin")
torch.export.register_dataclass(Categorical, serialized_type_name="fastrbm.ops.Categorical")
torch.export.register_dataclass(SpikeSlab, serialized_type_name="fastrbm.ops.SpikeSlab")
