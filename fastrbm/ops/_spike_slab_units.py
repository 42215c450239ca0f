"""How a caller describes a spike-and-slab RBM."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor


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


# This lets torch.func map and differentiate over the tensors inside.
torch.export.register_dataclass(SpikeSlab, serialized_type_name="fastrbm.ops.SpikeSlab")
