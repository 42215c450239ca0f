"""Masked layers, the gated step and the exact inverse, against the same in plain torch."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from fastrbm import ops
from fastrbm.benchmark.timing import BASELINE, interleave

# rows, columns, hidden layers
NETWORKS = {
    "digits": (125, 784, (512, 512, 512)),
    "images": (125, 1024, (1024, 1024, 1024)),
    "frames": (2000, 56, (250, 250, 250)),
    "tiny": (128, 22, (64, 64)),
}


class Made:
    """A network with sorted degrees, whose masks are made once."""

    def __init__(self, rows, columns, hidden):
        torch.manual_seed(0)
        self.x, own = torch.randn(rows, columns), torch.arange(columns)
        self.degrees = [torch.arange(size) * (columns - 1) // size for size in hidden]
        self.sides = list(pairwise([own, *self.degrees, own.repeat_interleave(2)]))
        self.masks = [
            (above[:, None] >= below + (i == len(hidden))).float()
            for i, (below, above) in enumerate(self.sides)
        ]
        layers = [torch.nn.Linear(len(below), len(above)) for below, above in self.sides]
        self.weights, self.biases = [x.weight for x in layers], [x.bias for x in layers]
        self.title = (
            f"{'-'.join(map(str, (columns, *hidden, 2 * columns)))}: {rows:,} row{'s' * (rows > 1)}"
        )

    def fused(self, x):
        for i, (below, above) in enumerate(self.sides):
            last = i == len(self.degrees)
            x = ops.masked_linear(
                x,
                self.weights[i],
                self.biases[i],
                in_degrees=below,
                out_degrees=above,
                strict=last,
                activation=None if last else "relu",
            )
        return x

    def masked_weights(self):
        return [weight * mask for weight, mask in zip(self.weights, self.masks, strict=True)]

    def plain(self, x, weights):
        for weight, bias in zip(weights[:-1], self.biases, strict=False):
            x = functional.linear(x, weight, bias).relu_()
        return functional.linear(x, weights[-1], self.biases[-1])


def with_gradients(forward, inputs, grad):
    """Return a call that finds the gradients in all of ``inputs``, and returns the first."""
    return lambda: torch.autograd.grad(forward(), inputs, grad)[0]


def assert_agree(runs):
    found, expected = runs["fastrbm"](), runs[BASELINE]()
    # A ReLU whose input rounds to the other side of zero moves a few gradients by much more.
    assert (found - expected).abs().median() <= 1e-5 * expected.abs().mean()


@pytest.mark.parametrize("name", NETWORKS)
def test_training_a_network(name, report):
    made = Made(*NETWORKS[name])
    parameters, grad = made.weights + made.biases, torch.randn_like(made.fused(made.x))
    forwards = {
        "fastrbm": lambda: made.fused(made.x),
        BASELINE: lambda: made.plain(made.x, made.masked_weights()),
    }
    runs = {rival: with_gradients(run, parameters, grad) for rival, run in forwards.items()}
    title = f"MADE {made.title}, forward and backward"
    report("flows", title, interleave(runs, rounds=15))
    assert_agree(runs)


@pytest.mark.parametrize("name", NETWORKS)
def test_gated_step(name, report):
    rows, columns, _ = NETWORKS[name]
    torch.manual_seed(0)
    x, made = (torch.randn(rows, size, requires_grad=True) for size in (columns, 2 * columns))

    def fused():
        return ops.gated_affine(x, *made.view(rows, columns, 2).unbind(-1), inverse=True)

    def plain():
        shift, logit = made.view(rows, columns, 2).unbind(-1)
        minus = -logit
        return torch.addcmul(x, x - shift, minus.exp()), functional.softplus(minus).sum(-1)

    grads = torch.randn(rows, columns), torch.randn(rows)
    runs = {
        rival: with_gradients(run, (made, x), grads)
        for rival, run in (("fastrbm", fused), (BASELINE, plain))
    }
    title = f"`gated_affine` {columns}: {rows:,} rows, forward and backward"
    report("flows", title, interleave(runs, rounds=15))
    assert_agree(runs)


@pytest.mark.parametrize(("name", "rows"), [("digits", 125), ("digits", 1), ("frames", 2000)])
@torch.no_grad()
def test_inverse(name, rows, report):
    """The rivals mask their weights beforehand. "One pass" is a unit of cost, and no inverse."""
    made = Made(rows, *NETWORKS[name][1:])
    y, weights = made.x, made.masked_weights()

    def one_pass(x):
        outputs = made.plain(x, weights)
        return torch.lerp(outputs[:, ::2], y, outputs[:, 1::2].sigmoid())

    def iterated():
        x = y
        for _ in range(y.shape[1]):
            x = one_pass(x)
        return x

    runs = {
        "fastrbm": lambda: ops.made_inverse(y, made.weights, made.biases, degrees=made.degrees),
        BASELINE: iterated,
        "one pass": lambda: one_pass(y),
    }
    report("flows", f"`made_inverse` {made.title}", interleave(runs, rounds=3))
    torch.testing.assert_close(runs["fastrbm"](), iterated())
