"""Compare the flow and spike-and-slab ops with float64 at real sizes, and time them.

Their rival is plain torch, and both also run in a CUDA graph.
"""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fastrbm
from fastrbm import ops
from fastrbm._backends import dispatch
from fastrbm.benchmark.timing import BASELINE, captured, interleave
from gpu_check.made import Made
from gpu_check.speed import working

# op, rows, sizes, dtype
CASES: dict[str, list[tuple[str, int, tuple[int, ...], torch.dtype]]] = {
    "cuda": [
        ("masked_linear", 256, (784, 512, 512, 512), torch.float32),
        ("made_inverse", 256, (784, 512, 512, 512), torch.float32),
        ("spike_slab_gibbs", 256, (784, 500), torch.float32),
        ("gated_affine", 8192, (784,), torch.float32),
        ("masked_linear", 8192, (1024, 1024, 1024, 1024), torch.float32),
        ("masked_linear", 8192, (1024, 1024, 1024, 1024), torch.bfloat16),
        ("made_inverse", 1024, (1024, 1024, 1024, 1024), torch.float32),
    ],
    "cpu": [
        (op, 3, (6, 5), torch.float32)
        for op in ("masked_linear", "made_inverse", "spike_slab_gibbs", "gated_affine")
    ],
}
SWEEPS = 20

# A result is wrong if its error passes this share of its length, in float32 and in bfloat16.
_ERRORS = {torch.float32: 1e-4, torch.bfloat16: 3e-2}

Run = Callable[[], Sequence[Tensor]]
Random = Callable[..., Tensor]


class Case(NamedTuple):
    """A sampler is compared on one seeded ``sweep``."""

    fused: Run
    plain: Run
    sweep: Run | None = None


def _made(random: Random, sizes: Sequence[int]) -> Made:
    shapes = list(pairwise([*sizes, 2 * sizes[0]]))
    weights = [random(above, below, scale=below**-0.5) for below, above in shapes]
    return Made(weights, [random(above) for _, above in shapes])


def _with_gradients(
    function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> Run:
    for x in inputs:
        x.requires_grad_()

    def run() -> list[Tensor]:
        results = function()
        return [*(x.detach() for x in results), *torch.autograd.grad(results, inputs, grads)]

    return run


def masked_linear(random: Random, rows: int, sizes: Sequence[int]) -> Case:
    """A whole MADE, forward and backward."""
    made, x = _made(random, sizes), random(rows, sizes[0])
    tensors = [x, *made.weights, *made.biases], [random(rows, 2 * sizes[0])]
    return Case(
        _with_gradients(lambda: [made.pairs(x)], *tensors),
        _with_gradients(lambda: [made.plain_pairs(x)], *tensors),
    )


def gated_affine(random: Random, rows: int, sizes: Sequence[int]) -> Case:
    """The encoder's step, forward and backward."""
    x, pairs = random(rows, sizes[0]), random(rows, sizes[0], 2)
    tensors = [x, pairs], [random(rows, sizes[0]), random(rows)]

    def plain() -> tuple[Tensor, Tensor]:
        shift, logit = pairs.unbind(-1)
        return x + (x - shift) * torch.exp(-logit), -functional.logsigmoid(logit).sum(-1)

    def fused() -> tuple[Tensor, Tensor]:
        return ops.gated_affine(x, *pairs.unbind(-1), inverse=True)

    return Case(_with_gradients(fused, *tensors), _with_gradients(plain, *tensors))


def made_inverse(random: Random, rows: int, sizes: Sequence[int]) -> Case:
    made, y = _made(random, sizes), random(rows, sizes[0])
    return Case(lambda: [made.invert(y)], lambda: [made.plain_invert(y)])


def spike_slab_gibbs(random: Random, rows: int, sizes: Sequence[int]) -> Case:
    start, weight = random(rows, sizes[0]), random(*sizes, scale=0.4 * max(sizes) ** -0.5)
    bias, mean, modulation = random(sizes[1]), random(sizes[1]), weight.square()
    units = ops.SpikeSlab(1.0, bias, slab_mean=mean, modulation=modulation)
    key = torch.tensor([1, 2], device=weight.device)

    def plain() -> list[Tensor]:
        visible = start
        for _ in range(SWEEPS):
            field = visible @ weight
            logit = torch.addmm(bias, visible.square(), modulation, alpha=-0.5)
            spike = torch.bernoulli(torch.sigmoid(logit + field * (0.5 * field + mean)))
            slab = spike * (field + mean + torch.randn_like(field))
            precision = 1 + spike @ modulation.T
            visible = slab @ weight.T / precision + torch.randn_like(visible) * precision.rsqrt()
        return [visible]

    def sweep() -> Sequence[Tensor]:
        return ops.spike_slab_gibbs(start, weight, units, key=key)

    return Case(lambda: ops.spike_slab_gibbs(start, weight, units, steps=SWEEPS), plain, sweep)


MAKERS = {x.__name__: x for x in (masked_linear, gated_affine, made_inverse, spike_slab_gibbs)}


def _case(
    op: str, rows: int, sizes: Sequence[int], dtype: torch.dtype, device: str, exact: bool
) -> Case:
    """The same values each time, rounded to ``dtype``, and if ``exact`` held in float64."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        x = (scale * torch.randn(shape, generator=generator)).to(device, dtype)
        return x.double() if exact else x

    return MAKERS[op](random, rows, sizes)


def _error(case: Case, exact: Case) -> float:
    """Return the greatest relative error among the results."""
    with fastrbm.backend("reference"):
        expected = (exact.sweep or exact.fused)()
    pairs = list(zip((case.sweep or case.fused)(), expected, strict=True))
    if case.sweep:
        # Rounding may flip a borderline spike, so the worst hundredth of the chains is left out.
        errors = [
            ((x - y).norm(dim=1) / y.norm(dim=1).clamp(min=1)).quantile(0.99) for x, y in pairs
        ]
    else:
        errors = [(x - y).norm() / y.norm() for x, y in pairs]
    return float(torch.stack(errors).max())


def _first_result(run: Run, graph: bool) -> Callable[[], Tensor]:
    return captured(lambda: run()[0]) if graph else lambda: run()[0]


def main(device: str) -> int:
    failed, gpu = False, device == "cuda"
    for op, rows, sizes, dtype in CASES[device]:
        case, exact = (_case(op, rows, sizes, dtype, device, x) for x in (False, True))
        errors: dict[str, str] = {}
        if not (error := _error(case, exact)) <= _ERRORS[dtype]:
            errors["agreement"] = "the timed op differs from the float64 reference"
        makers = {
            name + suffix: partial(_first_result, run, gpu and bool(suffix))
            for name, run in (("fastrbm", case.fused), (BASELINE, case.plain))
            for suffix in ("", ", graph")
        }
        timings = interleave(working(makers, errors), rounds=3)
        row = {
            "op": op,
            "rows": rows,
            "sizes": sizes,
            "dtype": str(dtype),
            "device": torch.cuda.get_device_name() if gpu else device,
            "relative_error": error,
            "switched_off": list(dispatch.switched_off.values()),
            "errors": errors,
            "timings": list(map(asdict, timings)),
        }
        print(json.dumps(row))
        failed |= bool(errors or dispatch.switched_off)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
