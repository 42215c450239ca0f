"""The masked autoencoder of Germain, Gregor, Murray and Larochelle (2015)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm import ops
from fastrbm._arguments import count, one_of

_ACTIVATIONS = ("relu", "tanh", "sigmoid", "elu")


class MaskedLinear(nn.Module):
    """One layer of a `MADE`."""

    in_degrees: Tensor
    out_degrees: Tensor

    def __init__(
        self,
        in_degrees: Tensor,
        out_degrees: Tensor,
        activation: str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.activation, self.strict = activation, activation is None
        self.register_buffer("in_degrees", in_degrees)
        self.register_buffer("out_degrees", out_degrees)
        outer = out_degrees[:, None]
        mask = outer > in_degrees if self.strict else outer >= in_degrees
        # Each unit is scaled to the inputs that it sees, which run from one to all.
        gain = 2.0 if activation in ("relu", "elu") else 1.0
        std = (gain / mask.sum(1, keepdim=True).clamp(min=1)).sqrt()
        weight = torch.randn(mask.shape, device=mask.device, dtype=dtype)
        self.weight = nn.Parameter(weight * (mask * std).to(weight))
        self.bias = nn.Parameter(weight.new_zeros(len(weight)))

    def forward(self, x: Tensor) -> Tensor:
        return ops.masked_linear(
            x,
            self.weight,
            self.bias,
            in_degrees=self.in_degrees,
            out_degrees=self.out_degrees,
            strict=self.strict,
            activation=self.activation,
        )

    def extra_repr(self) -> str:
        return f"{len(self.in_degrees)}, {len(self.out_degrees)}, activation={self.activation!r}"


class MADE(nn.Module):
    """A network whose outputs for each feature depend only on the features before it.

    It maps ``(..., n_features)`` to ``(..., n_features, n_outputs)``. Each hidden layer's degrees
    ascend evenly over the features, so every feature but the last reaches some output. An output
    sees all that come before it if every hidden layer has ``n_features - 1`` units or more.

    Args:
        hidden: The size of each hidden layer. There may be none.
        n_outputs: The outputs for each feature, such as a shift and a gate.
        order: The features from first to last; by default ``0, 1, 2, …``.
        activation: "relu", "tanh", "sigmoid" or "elu".

    Example:
        >>> shift, gate_logit = MADE(5, (16, 16))(torch.ones(3, 5)).unbind(-1)
        >>> shift.shape
        torch.Size([3, 5])
    """

    order: Tensor | None
    ranks: Tensor | None

    def __init__(
        self,
        n_features: int,
        hidden: Sequence[int],
        *,
        n_outputs: int = 2,
        order: Tensor | Sequence[int] | None = None,
        activation: str = "relu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_features = n = count("n_features", n_features)
        self.n_outputs = count("n_outputs", n_outputs)
        if isinstance(hidden, str) or not hasattr(hidden, "__len__"):
            raise TypeError(f"hidden must list each hidden layer's units, not be {hidden!r}.")
        self.hidden = tuple(count(f"hidden[{i}]", size) for i, size in enumerate(hidden))
        self.activation = one_of("activation", activation, _ACTIVATIONS)
        own = torch.arange(n, device=device)
        # The layers see the features in order, so that their degrees ascend.
        order = None if order is None else _permutation(order, n).to(own)
        self.register_buffer("order", order)
        self.register_buffer("ranks", None if order is None else order.argsort())
        # The last unit of each layer has degree n - 2.
        inner = [(torch.arange(1, k + 1, device=device) * (n - 1) - 1) // k for k in self.hidden]
        degrees = [own, *inner, own.repeat_interleave(self.n_outputs)]
        self.layers = nn.Sequential(
            *(
                MaskedLinear(below.clone(), above, activation if i < len(inner) else None, dtype)
                for i, (below, above) in enumerate(pairwise(degrees))
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.layers(self._ordered("x", x))
        outputs = outputs.unflatten(-1, (self.n_features, self.n_outputs))
        return outputs if self.ranks is None else outputs.index_select(-2, self.ranks)

    def invert_gated(self, y: Tensor, *, held: Tensor | None = None) -> Tensor:
        """Undo ``y = gated_affine(x, *self(x).unbind(-1), inverse=True)``.

        It costs about one pass, and carries no gradient. Where the mask ``held`` is true, ``y``
        already holds ``x``.
        """
        if self.n_outputs != 2:
            raise ValueError(
                f"invert_gated needs 2 outputs for each feature, a shift and a gate's logit, but "
                f"this MADE has {self.n_outputs}."
            )
        layers: list[Any] = list(self.layers)
        x = ops.made_inverse(
            self._ordered("y", y),
            [layer.weight for layer in layers],
            [layer.bias for layer in layers],
            degrees=[layer.out_degrees for layer in layers[:-1]],
            activation=self.activation,
            held=None if held is None else self._ordered("held", held),
        )
        return x if self.ranks is None else x.index_select(-1, self.ranks)

    def _ordered(self, name: str, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
        if x.shape[-1:] != (self.n_features,):
            raise ValueError(
                f"{name} must have shape (..., {self.n_features}), not {tuple(x.shape)}."
            )
        return x if self.order is None else x.index_select(-1, self.order)


def _permutation(order: Tensor | Sequence[int], n: int) -> Tensor:
    order = torch.as_tensor(order, device="cpu")
    if order.ndim != 1 or order.is_floating_point() or sorted(order.tolist()) != list(range(n)):
        raise ValueError(f"order must hold each of the integers from 0 to {n - 1} once.")
    return order.clone()
