"""The contrastive loss of bits or Gaussians under binary layers, as one node of autograd.

The ops' checks and their general derivatives cost a small model far more than its products do.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastrbm._backends.choice import without_autocast
from fastrbm._backends.cpu_native import native
from fastrbm.ops._contrast import add_product
from fastrbm.ops._shortcut import recorder, wants_one_node

# Beyond this many multiply-adds, the kernels gain more on binary rows than the checks cost.
_FEW_PRODUCTS = 2**27


class _Given(NamedTuple):
    """The rows of the even layers, and the model. Only Gaussian visibles have a variance."""

    even: Sequence[Tensor]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    log_variance: Sequence[Tensor]  # one tensor, or none

    @classmethod
    def of(cls, tensors: Sequence[Tensor], depth: int) -> "_Given":
        weights = (depth + 1) // 2
        biases, end = weights + depth - 1, weights + 2 * depth - 1
        return cls(tensors[:weights], tensors[weights:biases], tensors[biases:end], tensors[end:])


class _Rows:
    """What each row gives the energy and its derivatives. All of it is differentiable."""

    def __init__(self, given: _Given) -> None:
        self.given, (visible, *upper), weights = given, given.even, given.weights
        # `slope` is minus the energy's derivative in the visible bias, and `sent` is coupled.
        self.slope, self.sent, self.fields = visible, [visible], []
        if given.log_variance:
            self.precision = given.log_variance[0].neg().exp()
            offset = visible - given.biases[0]
            self.slope, self.sent[0] = offset * self.precision, visible * self.precision
            self.square = offset * self.slope
        for i in range(1, len(given.biases), 2):
            above = upper[i // 2 : i // 2 + 1]
            field = torch.addmm(given.biases[i], self.sent[-1], weights[i - 1])
            self.fields.append(torch.addmm(field, above[0], weights[i].T) if above else field)
            self.sent += [self.fields[-1].sigmoid(), *above]

    def energies(self) -> Tensor:
        given = self.given
        total = functional.softplus(torch.cat(self.fields, 1)).sum(1)
        for i in range(2 if given.log_variance else 0, len(given.biases), 2):
            total.addmv_(self.sent[i], given.biases[i])
        return (
            total.sub_(self.square.sum(1), alpha=0.5).neg_() if given.log_variance else total.neg_()
        )

    def gradients(
        self,
        factors: Tensor,
        in_visibles: bool,
        product: Callable[[Tensor, Tensor], Any] = torch.mm,
    ) -> list[Any]:
        """Return those of minus the energies times ``factors``, in the order of `_Given`.

        Each weight's is the ``product`` of two matrices.
        """
        given, column = self.given, factors.unsqueeze(1)
        weighed = [x * column for x in self.sent[1:]]
        of_visibles, of_variance = None, []
        if given.log_variance or in_visibles:
            received = weighed[0] @ given.weights[0].T
        if given.log_variance:
            of_variance = [
                (received * self.sent[0]).sum(0).addmv(self.square.T, factors, beta=-1, alpha=0.5)
            ]
        if in_visibles and given.log_variance:
            of_visibles = torch.addcmul(received * self.precision, self.slope, column, value=-1)
        elif in_visibles:
            of_visibles = torch.addcmul(received, given.biases[0], column)
        return [
            of_visibles,
            *[None] * (len(given.even) - 1),
            *(product(lower.T, upper) for lower, upper in zip(self.sent, weighed, strict=False)),
            factors @ self.slope,
            *(x.sum(0) for x in weighed),
            *of_variance,
        ]


class _Contrast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, shares: Tensor, *tensors: Tensor) -> Any:
        ctx.to_save, (ctx.rows, loss) = (shares, *tensors), call
        ctx.depth = len(ctx.rows.given.biases)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (shares, *tensors), rows, ctx.rows = ctx.saved_tensors, ctx.rows, None
        with without_autocast(shares.device):
            # The forward pass's rows are constants, which will not do for a second derivative.
            if rows is None or torch.is_grad_enabled():
                rows = _Rows(_Given.of(tensors, ctx.depth))
            return None, None, *rows.gradients(-grad * shares, ctx.needs_input_grad[2])


_record = recorder(_Contrast)


def is_unbatched(weights: Sequence[Tensor], vectors: Sequence[Tensor]) -> bool:
    """Whether the biases, and then any log-variance, have one value for each unit."""
    sizes = [weights[0].shape[0], *(x.shape[1] for x in weights), weights[0].shape[0]]
    return all(x.shape == (n,) for x, n in zip(vectors, sizes, strict=False))


def stack_contrast(
    data: Sequence[Any],
    samples: Sequence[Any],
    shares: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    log_variance: Tensor | None,
) -> tuple[Tensor, Tensor] | None:
    """Return the sum of the rows' free energies times ``shares``, and the energies, or else None.

    ``data`` and ``samples`` hold the even layers, of which only the visibles may need a gradient.
    The shortcut must be open.
    """
    vectors = [*biases] if log_variance is None else [*biases, log_variance]
    if not (
        wants_one_node()
        and all(map(native.is_cpu_float, (*data, *samples, shares, *weights, *vectors)))
        and is_unbatched(weights, vectors)
        and shares.shape[0] * sum(x.numel() for x in weights) <= _FEW_PRODUCTS
        and not torch._C._any_requires_grad(shares, *data[1:], *samples[1:])
    ):
        return None
    tensors = [*map(torch.cat, zip(data, samples, strict=True)), *weights, *vectors]
    with torch.no_grad(), without_autocast(shares.device):
        rows = _Rows(_Given.of(tensors, len(biases)))
        loss = (energies := rows.energies()).dot(shares)
    return (_record((rows, loss), shares, *tensors), energies) if math.isfinite(loss) else None


def can_descend(parameters: Sequence[Tensor]) -> bool:
    """Whether `descend_stack` gives these the step that autograd and SGD would."""
    return (
        all(native.is_cpu_float(x) and x.is_leaf and not x._backward_hooks for x in parameters)
        and torch._C._any_requires_grad(*parameters)
        and not torch.is_inference_mode_enabled()
    )


def descend_stack(
    data: Sequence[Tensor],
    samples: Sequence[Tensor],
    shares: Tensor,
    parameters: Sequence[Tensor],
    rate: float,
) -> None:
    """Move the weights, biases and any log-variance down the contrast. Grad mode must be off."""
    even, depth = [*map(torch.cat, zip(data, samples, strict=True))], (len(parameters) + 1) // 2
    rows = _Rows(_Given.of([*even, *parameters], depth))
    slopes = rows.gradients(shares, False, lambda *factors: factors)[len(even) :]
    for parameter, slope in zip(parameters, slopes, strict=True):
        if not parameter.requires_grad:
            continue
        if parameter.ndim == 2:
            add_product(parameter, slope[0], slope[1], rate)
        else:
            parameter.add_(slope, alpha=rate)
