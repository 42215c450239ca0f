"""The contrastive loss of bits or Gaussians under binary layers, as one node of autograd.

The ops' checks and their general derivatives cost a small model far more than its products do.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastrbm._backends.choice import forced, without_autocast
from fastrbm._backends.cpu_native import native
from fastrbm.ops._contrast import LARGEST_FLOAT, add_product, equal_shares, swept, take_gradients
from fastrbm.ops._layers import Gaussian
from fastrbm.ops._shortcut import recorder, wants_one_node

# Beyond this many multiply-adds, the kernels gain more on binary rows than the checks cost.
_FEW_PRODUCTS = 2**27

_FEW_ROWS = 128

# Below this many multiply-adds, a product is cheaper than slicing its rows and joining them again.
_WORTH_SPARING = 2**17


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
    """What each row gives the energy and its derivatives. All of it is differentiable.

    With ``known``, even if it is empty, there are no energies. It holds the odd layers' means in
    the first rows. The given rows are then written over, and `gradients` serves once: fresh memory
    for many rows costs more than the pass that fills it.
    """

    def __init__(self, given: _Given, known: Sequence[Tensor] | None = None) -> None:
        self.given, (visible, *upper), weights = given, given.even, given.weights
        # `sent` is each layer as it is coupled to the next.
        self.sent, self.fields, self.owns = [visible], [], known is not None
        if given.log_variance:
            self.precision = given.log_variance[0].neg().exp()
            # The offsets are in standard deviations, so that their squares cannot overflow.
            self.root, self.sent[0] = self.precision.sqrt(), visible * self.precision
            offset = visible.sub_(given.biases[0]) if self.owns else visible - given.biases[0]
            self.offset = offset.mul_(self.root)
            if not self.owns:
                self.square = self.offset * self.offset
        for i in range(1, len(given.biases), 2):
            above = upper[i // 2 : i // 2 + 1]
            inputs = [self.sent[-1], *above]
            if known:
                inputs = [x[known[0].shape[0] :] for x in inputs]
            field = torch.addmm(given.biases[i], inputs[0], weights[i - 1])
            self.fields.append(field.addmm_(inputs[1], weights[i].T) if above else field)
            means = field.sigmoid() if known is None else field.sigmoid_()
            self.sent += [torch.cat([known[i // 2], means]) if known else means, *above]

    def energies(self) -> Tensor:
        given = self.given
        total = functional.softplus(torch.cat(self.fields, 1)).sum(1)
        for i in range(2 if given.log_variance else 0, len(given.biases), 2):
            total.addmv_(self.sent[i], given.biases[i])
        if given.log_variance:
            return total.neg_().add_(self.square.sum(1), alpha=0.5)
        return total.neg_()

    def gradients(
        self,
        factors: Tensor,
        in_visibles: bool,
        product: Callable[[Tensor, Tensor], Any] = torch.mm,
    ) -> list[Any]:
        """Return those of minus the energies times ``factors``, in the order of `_Given`.

        Each weight's is a matrix, or else the ``product`` of two.
        """
        given, column, first = self.given, factors.unsqueeze(1), self.given.weights[0]
        top = self.sent[-1]
        weighed = [x.mul_(column) if self.owns and x is top else x * column for x in self.sent[1:]]
        pairs = [(lower.T, upper) for lower, upper in zip(self.sent, weighed, strict=False)]
        # With many rows, the variance's gradient comes sooner from the weight's than by a product.
        reuses = bool(given.log_variance) and not in_visibles and factors.shape[0] > _FEW_ROWS
        of_weights = [(product if i or not reuses else torch.mm)(*x) for i, x in enumerate(pairs)]
        if in_visibles or (given.log_variance and not reuses):
            received = weighed[0] @ first.T
        of_visibles, of_variance = None, []
        if given.log_variance:
            of_bias = (factors @ self.offset) * self.root
            square = self.offset.square_() if self.owns else self.square
            coupled = (of_weights[0] * first).sum(1) if reuses else (received * self.sent[0]).sum(0)
            of_variance = [coupled.addmv(square.T, factors, beta=-1, alpha=0.5)]
            if in_visibles:
                scaled = received * self.root
                of_visibles = scaled.addcmul(self.offset, column, value=-1) * self.root
        else:
            of_bias = factors @ self.sent[0]
            if in_visibles:
                of_visibles = torch.addcmul(received, given.biases[0], column)
        unused = [None] * (len(given.even) - 1)
        return [
            of_visibles,
            *unused,
            *of_weights,
            of_bias,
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


class _TinyContrast(torch.autograd.Function):
    """That of a Gaussian RBM, for which the kernel has found the gradients too."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.to_save, ctx.gradients = tensors, results[1:6]
        return results[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shares, samples, data, *parameters = ctx.saved_tensors
        if gradients := take_gradients(ctx, grad):
            return None, None, None, gradients[-1], *gradients[:-1]
        with without_autocast(shares.device):
            rows = _Rows(_Given.of([torch.cat([data, samples]), *parameters], 2))
            of_rows, *others = rows.gradients(-grad * shares, True)
        return None, None, None, of_rows[: data.shape[0]], *others


_record, _record_tiny = recorder(_Contrast), recorder(_TinyContrast)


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
) -> tuple[Tensor, ...] | None:
    """Return the sum of the free energies times ``shares``, the energies, and layer 1's means.

    ``data`` and ``samples`` hold the even layers, of which only the visibles may need a gradient.
    The means are the data's, and read-only. The shortcut must be open. None declines.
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
    if log_variance is not None and len(weights) == 1 and not samples[0].requires_grad:
        given = *data, *samples, (*weights, *biases), shares, log_variance
        if found := native.contrast_gaussian(*given, forced()):
            # The caller is free to overwrite a batch before the backward pass.
            loss = _record_tiny(found, shares, *samples, data[0].clone(), *weights, *vectors)
            return loss, found[0], found[6]
    tensors = [*map(torch.cat, zip(data, samples, strict=True)), *weights, *vectors]
    with torch.no_grad(), without_autocast(shares.device):
        rows = _Rows(_Given.of(tensors, len(biases)))
        loss = (energies := rows.energies()).dot(shares)
    if not math.isfinite(loss):
        return None
    return _record((rows, loss), shares, *tensors), energies, rows.sent[1][: len(data[0])]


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
    """Move the weights, biases and any log-variance down the contrast. Grad mode must be off.

    ``data`` holds the visibles alone, or every layer after a sweep of mean field, which ends with
    the odd layers at their means given the even ones. ``samples`` holds the even layers.
    """
    if (
        len(parameters) % 2  # no log-variance
        and rate <= LARGEST_FLOAT
        and all(x.requires_grad for x in parameters)
        and native.descend_deep(data[::2], samples, shares, parameters, rate, forced())
    ):
        torch._C._increment_version(parameters)
        return
    even = [*map(torch.cat, zip(data[::2], samples, strict=True))]
    is_large = data[0].shape[0] * parameters[0].numel() >= _WORTH_SPARING
    given = _Given.of([*even, *parameters], (len(parameters) + 1) // 2)
    rows = _Rows(given, data[1::2] if is_large else ())
    slopes = rows.gradients(shares, False, lambda *factors: factors)[len(even) :]
    for parameter, slope in zip(parameters, slopes, strict=True):
        if not parameter.requires_grad:
            continue
        if isinstance(slope, tuple):
            add_product(parameter, slope[0], slope[1], rate)
        else:
            parameter.add_(slope, alpha=rate)


def descend_gaussian(
    data: Tensor,
    chains: Tensor,
    parameters: Sequence[Tensor],
    steps: int,
    rate: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, ...] | None:
    """As `_contrast.descend`, for a Gaussian RBM. Its log-variance comes last, and may be fixed."""
    *learned, log_variance = parameters
    variance = log_variance.detach().exp()
    lowest = Gaussian(learned[1], variance, scale=variance.reciprocal())
    if rate > LARGEST_FLOAT or not (
        state := swept(data, chains, learned, steps, generator, 0, lowest)
    ):
        return None
    moved = log_variance if log_variance.requires_grad else None
    if native.descend_gaussian(data, state[0], learned, lowest.scale, moved, rate, forced()):
        torch._C._increment_version(learned if moved is None else parameters)
        return state
    with torch.no_grad(), without_autocast(data.device):
        if not (is_unbatched(learned[:1], parameters[1:]) and math.isfinite(data.sum())):
            return None
        shares = equal_shares(data.shape[0], chains.shape[0])
        descend_stack([data], state[:1], shares, parameters, rate)
    return state
