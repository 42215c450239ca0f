"""What the ops of a flow hand to a backend, and their mathematics in plain torch.

Every tensor of rows is a matrix with any strides. The formulas are differentiable.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Each activation, and its slope as a function of its result. Kernels know them by their position.
ACTIVATIONS: dict[str | None, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    None: (lambda x: x, torch.ones_like),
    "relu": (torch.relu, lambda y: (y > 0).to(y.dtype)),
    "tanh": (torch.tanh, lambda y: 1 - y.square()),
    "sigmoid": (torch.sigmoid, lambda y: y * (1 - y)),
    "elu": (functional.elu, lambda y: y.clamp(max=0) + 1),
}
ACTIVATION_NAMES = tuple(ACTIVATIONS)


class Masked(NamedTuple):
    """A layer's call. ``x``, ``weight`` and ``bias`` share a dtype, which may be a half."""

    x: Tensor  # (rows, in)
    weight: Tensor  # (out, in)
    bias: Tensor | None
    in_degrees: Tensor  # Contiguous int64, in any order
    out_degrees: Tensor
    strict: bool
    activation: int  # A position in ACTIVATIONS

    def mask(self) -> Tensor:
        outer = self.out_degrees[:, None]
        return outer > self.in_degrees if self.strict else outer >= self.in_degrees


class Gated(NamedTuple):
    """Three ``(rows, n)`` tensors, all float32 or all float64."""

    x: Tensor
    shift: Tensor
    gate_logit: Tensor
    inverse: bool


class Autoregression(NamedTuple):
    """A MADE, and the rows ``y`` to invert. All are float32 or all float64.

    Input ``d`` has degree ``d``. A hidden unit sees the units below it of its own degree or less.
    Outputs ``2d`` and ``2d + 1``, the shift and the gate's logit, see those of degree below ``d``.
    """

    y: Tensor  # (rows, n)
    weights: Sequence[Tensor]  # (out, in) each, one more than the hidden layers
    biases: Sequence[Tensor]
    degrees: Sequence[Tensor]  # Contiguous int64 for each hidden layer, any values in any order
    activation: int
    held: Tensor | None = None  # Like y. Where it is not 0, x is y.

    def layers(self, x: Tensor) -> list[Masked]:
        """Return each layer's call, all with ``x`` in place of their input."""
        own = torch.arange(self.y.shape[1], device=self.y.device)
        below, above = [own, *self.degrees], [*self.degrees, own.repeat_interleave(2)]
        last = len(self.degrees)
        return [
            Masked(x, *layer, i == last, 0 if i == last else self.activation)
            for i, layer in enumerate(zip(self.weights, self.biases, below, above, strict=True))
        ]


def masked_linear(layer: Masked) -> Tensor:
    function, _ = ACTIVATIONS[ACTIVATION_NAMES[layer.activation]]
    return function(functional.linear(layer.x, layer.weight.where(layer.mask(), 0), layer.bias))


def masked_linear_gradients(
    layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool]
) -> list[Tensor]:
    """Return those that are needed of the gradients in ``x``, ``weight`` and ``bias``."""
    if layer.activation:
        grad = grad * ACTIVATIONS[ACTIVATION_NAMES[layer.activation]][1](output)
    mask = layer.mask()
    formulas: list[Callable[[], Tensor]] = [
        lambda: grad @ layer.weight.where(mask, 0),
        lambda: (grad.T @ layer.x).where(mask, 0),
        lambda: grad.sum(0),
    ]
    return [formula() for formula, wanted in zip(formulas, needed, strict=True) if wanted]


def gated_affine(step: Gated) -> tuple[Tensor, Tensor]:
    x, shift, logit, inverse = step
    log_det = functional.logsigmoid(logit).sum(-1)
    if inverse:
        return x + (x - shift) * torch.exp(-logit), -log_det
    return x * logit.sigmoid() + shift * torch.sigmoid(-logit), log_det


def gated_affine_gradients(step: Gated, grad_y: Tensor, grad_log_det: Tensor) -> list[Tensor]:
    """Return the gradients in ``x``, ``shift`` and ``gate_logit``, each ``(rows, n)``."""
    x, shift, logit, inverse = step
    shut = torch.sigmoid(-logit)
    of_log_det = grad_log_det[:, None] * shut
    if inverse:
        pull = grad_y * torch.exp(-logit)
        return [grad_y + pull, -pull, pull * (shift - x) - of_log_det]
    passed = grad_y * logit.sigmoid()
    return [passed, grad_y * shut, passed * shut * (x - shift) + of_log_det]


def made_inverse(network: Autoregression) -> Tensor:
    """Solve ``x = gated_affine(y, *MADE(x))``: each pass settles one more column."""
    y = network.y
    x = y.new_zeros(y.shape)
    layers = network.layers(x)
    weights = [layer.weight.where(layer.mask(), 0) for layer in layers]
    function, _ = ACTIVATIONS[ACTIVATION_NAMES[network.activation]]
    for d in range(y.shape[1]):
        hidden, pair = x, slice(2 * d, 2 * d + 2)
        for weight, bias in zip(weights[:-1], network.biases, strict=False):
            hidden = function(functional.linear(hidden, weight, bias))
        shift, logit = functional.linear(hidden, weights[-1][pair], network.biases[-1][pair]).T
        x[:, d] = gated_affine(Gated(y[:, d], shift, logit, False))[0]
        if network.held is not None:
            x[:, d] = x[:, d].where(network.held[:, d] == 0, y[:, d])
    return x
