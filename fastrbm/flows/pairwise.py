"""One step of the pairwise inverse autoregressive flow of Liu, Xie and Wang (2019)."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn import functional

from fastrbm import ops
from fastrbm.flows.made import MADE, MaskedLinear

# A step is the identity only at an infinite logit, where it cannot learn.
INITIAL_LOGIT = 1.0

# What is kept of a MADE's random weights, in its hidden layers and in its last.
_HIDDEN_GAIN, _OUTPUT_GAIN = 0.2, 0.01


class Encoded(NamedTuple):
    """A step's result, and the encoder's outputs that gave it."""

    y: Tensor
    log_det: Tensor
    shift: Tensor
    gate_logit: Tensor


class PairwiseStep(nn.Module):
    """An encoder from the data's side, and a decoder that learns to undo it in one pass."""

    def __init__(
        self,
        n_features: int,
        hidden: Sequence[int],
        *,
        activation: str,
        reverse: bool,
        like: Tensor,
    ) -> None:
        super().__init__()
        order = range(n_features - 1, -1, -1) if reverse else None
        self.encoder, self.decoder = (
            _near_identity(
                MADE(
                    n_features,
                    hidden,
                    order=order,
                    activation=activation,
                    device=like.device,
                    dtype=like.dtype,
                )
            )
            for _ in range(2)
        )

    def is_fresh(self) -> bool:
        *_, bias = self.encoder.parameters()
        return bool((bias[1::2] == INITIAL_LOGIT).all())

    def forward(self, x: Tensor) -> Encoded:
        shift, gate_logit = self.encoder(x).to(x.dtype).unbind(-1)
        return Encoded(*ops.gated_affine(x, shift, gate_logit, inverse=True), shift, gate_logit)

    def decode(self, y: Tensor, *, exact: bool) -> Tensor:
        if exact:
            return self.encoder.invert_gated(y)
        return ops.gated_affine(y, *self.decoder(y).unbind(-1))[0]

    def auxiliary_loss(self, encoded: Encoded) -> Tensor:
        """Return each row's L1 distance between the two networks. Only the decoder learns by it."""
        shift, gate_logit = self.decoder(encoded.y.detach()).unbind(-1)
        log_gate, target = map(functional.logsigmoid, (gate_logit, encoded.gate_logit.detach()))
        gates, shifts = log_gate - target, shift - encoded.shift.detach()
        distance: Tensor = vector_norm(gates, 1, -1) + vector_norm(shifts, 1, -1)
        return distance


@torch.no_grad()
def _near_identity(network: MADE) -> MADE:
    """Start each hidden unit as nearly a copy of the latest unit that it sees.

    A column is often best predicted from its nearest neighbours. Random layers would bury those
    among all the earlier columns, and training is slow to dig them out.
    """
    *hidden, last = cast(list[MaskedLinear], list(network.layers))
    for layer in hidden:
        own = torch.arange(len(layer.out_degrees), device=layer.weight.device)
        latest = torch.searchsorted(layer.in_degrees, layer.out_degrees, right=True) - 1
        if layer is not hidden[0] and layer.weight.shape[0] == layer.weight.shape[1]:
            latest = own
        layer.weight.mul_(_HIDDEN_GAIN)[own, latest.clamp(min=0)] += (latest >= 0).to(layer.weight)
    if hidden and network.activation == "relu":
        hidden[0].bias.add_(1)  # Most standardised values then pass.
    last.weight.mul_(_OUTPUT_GAIN)
    last.bias[1::2] = INITIAL_LOGIT
    return network
