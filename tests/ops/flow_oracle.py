"""Masked layers and gated steps by their definitions, and random ones."""

from typing import NamedTuple

import torch

from fastrbm import ops

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.where(x > 0, 0),
    "tanh": torch.tanh,
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "elu": lambda x: x.where(x > 0, x.clamp(max=0).expm1()),
}

# Each maps random degrees in [0, n) to another kind.
DEGREES = {
    "sorted": lambda x: x.sort().values,
    "unsorted": lambda x: x,
    "descending": lambda x: x.sort(descending=True).values,
    "nearly sorted": lambda x: x.sort().values.roll(-1),
    "repeated": lambda x: x.remainder(3).sort().values,
    "negative": lambda x: x.sort().values - 40,
    # Neighbours are equal as floats, and their order is lost in 32 bits.
    "huge": lambda x: (2**62 + (x // 2 << 32) - x).sort().values,
    "extreme": lambda x: torch.tensor([-(2**63), -1, 0, 2**63 - 1])[x % 4].sort().values,
}


def mask(in_degrees, out_degrees, strict=False, **_):
    below = in_degrees.tolist()
    rows = [[o > i if strict else o >= i for i in below] for o in out_degrees.tolist()]
    return torch.tensor(rows, dtype=torch.bool).view(len(out_degrees), len(below))


def masked_linear(x, weight, bias=None, *, activation=None, **degrees):
    sums = x @ weight.masked_fill(~mask(**degrees), 0).T
    return ACTIVATIONS[activation](sums if bias is None else sums + bias)


def random_layer(batch, n_in, n_out, kind="sorted", **options):
    """Return ``[x, weight, bias]``, which give sums of order 1, and the keyword arguments."""
    weight = torch.randn(n_out, n_in) / max(n_in, 1) ** 0.5
    degrees = {
        name: DEGREES[kind](torch.randint(max(n_in, 2), (size,)))
        for name, size in (("in_degrees", n_in), ("out_degrees", n_out))
    }
    return [torch.randn(*batch, n_in), weight, torch.randn(n_out)], degrees | options


def gated_affine(x, shift, gate_logit, inverse=False):
    """Accurate in float64 for logits within ±700."""
    x, shift, gate_logit = torch.broadcast_tensors(x, shift, gate_logit)
    gate, shut = 1 / (1 + torch.exp(-gate_logit)), 1 / (1 + torch.exp(gate_logit))
    log_det = torch.log1p(torch.exp(-gate_logit)).sum(-1)
    return ((x - shut * shift) / gate, log_det) if inverse else (gate * x + shut * shift, -log_det)


class Made(NamedTuple):
    """A network in the form that ``ops.made_inverse`` takes."""

    weights: list
    biases: list
    degrees: list
    activation: str | None

    def map(self, function):
        weights, biases = list(map(function, self.weights)), list(map(function, self.biases))
        return self._replace(weights=weights, biases=biases)

    def options(self):
        """Return each layer's keyword arguments."""
        columns = torch.arange(self.weights[0].shape[1])
        below, outputs = [columns, *self.degrees], torch.arange(2 * len(columns)) // 2
        hidden = [
            {"in_degrees": lower, "out_degrees": upper, "activation": self.activation}
            for lower, upper in zip(below, self.degrees, strict=False)
        ]
        return [*hidden, {"in_degrees": below[-1], "out_degrees": outputs, "strict": True}]

    def encode(self, x, linear=masked_linear, gated=gated_affine):
        """Return ``y`` and the log-determinant, by the definitions or by the given ops."""
        hidden = x
        for weight, bias, options in zip(self.weights, self.biases, self.options(), strict=True):
            hidden = linear(hidden, weight, bias, **options)
        return gated(x, hidden[..., 0::2], hidden[..., 1::2], inverse=True)

    def invert(self, y, held=None):
        network = {"degrees": self.degrees, "activation": self.activation, "held": held}
        return ops.made_inverse(y, self.weights, self.biases, **network)


def random_made(n, hidden=(), kind="sorted", activation="relu"):
    sizes = zip((*hidden, 2 * n), (n, *hidden), strict=True)
    weights = [torch.randn(n_out, n_in) / max(n_in, 1) ** 0.5 for n_out, n_in in sizes]
    biases = [0.5 * torch.randn(len(weight)) for weight in weights]
    degrees = [DEGREES[kind](torch.randint(max(n, 1), (size,))) for size in hidden]
    return Made(weights, biases, degrees, activation)


def gradients(function, tensors, grads, **options):
    """Return a function's results, then the gradients that ``grads`` give each tensor."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    results = function(*tensors, **options)
    results = [results] if torch.is_tensor(results) else list(results)
    return [*(x.detach() for x in results), *torch.autograd.grad(results, tensors, grads)]
