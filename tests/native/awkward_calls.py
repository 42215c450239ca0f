"""Awkward calls through fastrbm.ops on every instruction set. test_sanitized_module.py runs this.

Prints, as JSON, the native module's path and the instruction sets that it went through.
"""

import json
from itertools import pairwise, product

import pytest
import torch
from torch.testing import assert_close

from fastrbm import _cpu, ops
from fastrbm._backends.choice import backend
from fastrbm.ops._jumps import jump
from fastrbm.ops._training import bernoulli, resample

KEY = torch.tensor([-5, 2**32 - 1])
STACKS = [("BB", (1, 1)), ("BB", (130, 65)), ("GB", (63, 64)), ("BG", (17, 129))]
STACKS += [("GBBB", (65, 3, 70, 1)), ("DD", (17, 65))]
BATCHES = [(), (1,), (0,), (2, 0), (3, 1, 5), (70,)]
LAYOUTS = {
    "dense": lambda x: x,
    "reversed axes": lambda x: (
        x.permute(*reversed(range(x.ndim))).contiguous().permute(*reversed(range(x.ndim)))
    ),
    "gapped": lambda x: torch.stack([x, x], -1)[..., 1],
    "expanded": lambda x: x[..., :1].clone().expand_as(x),
}


def make(kinds, sizes, batch, arrange):
    """Return state, weights, layers, base and clamp, with parameters of several shapes."""
    state, layers, base, clamp = [], [], [], []
    for index, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        full = (*batch, size)
        location = arrange(torch.randn(full if index % 2 else (size,)))
        scale = [arrange(torch.rand(*batch, 1) + 0.5), None, arrange(torch.rand(full)), 0.7][index]
        if kind == "G":
            state.append(arrange(torch.randn(full)))
            layers.append(ops.Gaussian(location, arrange(torch.rand(full) + 0.5), scale=scale))
            base.append(ops.Gaussian(0.0, 1.5))
        elif kind == "D":
            state.append(arrange(torch.randn(full)))
            precisions = (arrange(torch.rand(shape) + 2) for shape in (full, size))
            layers.append(ops.DReLU(location, 0.3, *precisions, scale=scale))
            base.append(ops.DReLU(0.0, arrange(torch.randn(size)), 2.0, 3.0))
        else:
            state.append(arrange(torch.rand(full).round()))
            layers.append(ops.Bernoulli(location, scale=scale))
            base.append(ops.Bernoulli(arrange(torch.randn(size))))
        clamp.append(arrange(torch.rand((size,) if index % 2 else full) < 0.3))
    weights = [arrange(0.1 * torch.randn(shape)) for shape in pairwise(sizes)]
    return state, weights, layers, base, clamp


def energies(state, weights, layers):
    weight = weights[0].detach().requires_grad_()  # so that the hidden means are written too
    return ops.energy(state, weights, layers), ops.free_energy(state[0], weight, layers[:2])


def check_sampling(state, weights, layers, base, clamp):
    free_start = [None if index % 2 else x for index, x in enumerate(state)]
    for start, held in ((free_start, None), (state, clamp)):
        sampled = ops.gibbs(start, weights, layers, steps=3, clamp=held, key=KEY)
        annealed, log_weights = ops.anneal(
            start, weights, layers, base=base, betas=[0, 0.5, 1], clamp=held, key=KEY
        )
        assert log_weights.shape == state[0].shape[:-1] and log_weights.isfinite().all()
        for result in (sampled, annealed):
            for x, given, layer, mask in zip(result, state, layers, clamp, strict=True):
                binary = isinstance(layer, ops.Bernoulli)
                assert x.shape == given.shape
                assert ((x == 0) | (x == 1) if binary else x.isfinite()).all()
                assert held is None or ((x == given) | ~mask).all()


def check_rungs_and_means(state, weights, layers, base, clamp):
    """Compare with the reference's mean field, and move states through both kinds of swap."""
    with backend("reference"):
        expected = ops.mean_field(state, weights, layers, steps=2, clamp=clamp)
    assert_close(ops.mean_field(state, weights, layers, steps=2, clamp=clamp), expected)

    rungs = [torch.stack([x] * 3) for x in state]
    result = ops.tempered_gibbs(
        rungs, weights, layers, base=base, betas=[0, 0.5, 1], steps=2, clamp=clamp, key=KEY
    )
    for x, given, mask in zip(result.state, rungs, clamp, strict=True):
        assert x.isfinite().all() and ((x == given) | ~mask).all()

    tensors = [result.state[0], result.state[-1].to(torch.int8)]
    moved, swapped = ops.replica_exchange(tensors, 1.0 + result.accepted, parity=1, key=KEY)
    assert swapped[1].all() and not swapped[0].any()
    assert all(torch.equal(x, y[[0, 2, 1]]) for x, y in zip(moved, tensors, strict=True))


def flow_results(arrange):
    """Take each of the bindings for flows and slabs through one ragged call."""
    torch.manual_seed(0)
    x, weight = (arrange(torch.randn(n, 65) / 8).requires_grad_() for n in (3, 130))
    bias, inner = arrange(torch.randn(130, 2))[:, 0], torch.arange(65)
    made = ops.masked_linear(
        x, weight, bias, in_degrees=inner, out_degrees=inner.repeat_interleave(2), strict=True
    )
    y, log_det = ops.gated_affine(x, made[:, ::2], made[:, 1::2], inverse=True)
    gradients = torch.autograd.grad(y.mean() + log_det.mean(), (x, weight))
    units = ops.SpikeSlab(2.0, arrange(torch.randn(3, 65)), modulation=arrange(weight.abs()))
    return (
        gradients,
        ops.made_inverse(y, [weight], [bias], degrees=[]),
        ops.spike_slab_gibbs(made, weight / 4, units, beta=0.5, clamp=bias > 0, key=KEY),
        ops.spike_slab_anneal(bias, weight / 4, units, betas=[0, 0.5, 1], key=KEY),
    )


def check_errors():
    visible, weight, nan = torch.ones(3, 65), torch.randn(65, 7), float("nan")
    layers = [ops.Bernoulli(0.0), ops.Bernoulli(0.0)]
    for message, arguments in [
        (r"state\[0\]", (visible[:, 1:], weight, layers)),
        (r"state\[0\]", (visible * 255, weight, layers)),
        (r"state\[0\]", (visible * nan, weight, layers)),
        (r"weights\[0\]", (visible, weight * nan, layers)),
        ("bias", (visible, weight, [layers[0], ops.Bernoulli(nan)])),
        ("bias", (visible, weight, [layers[0], ops.Bernoulli(torch.zeros(2, 7))])),
        ("variance", (visible, weight, [ops.Gaussian(0.0, 0.0), layers[1]])),
        ("overflowed", (visible, weight * 1e10, [ops.Gaussian(0.0, 1.0)] * 2)),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.gibbs((arguments[0], None), [arguments[1]], arguments[2], steps=5)


def site_results(arrange):
    """Sites that end inside a tile, in an odd layer too, beside spins."""
    results = []
    for rows, sites, q in ((1, 67, 5), (19, 3, 70), (17, 65, 2)):
        torch.manual_seed(rows)
        sizes, clamp = (sites * q, 3 * q, 65), [arrange(torch.rand(sites) < 0.3), None, None]
        layers = [ops.Categorical(arrange(torch.randn(n, q))) for n in (sites, 3)] + [ops.Spin(0.5)]
        model = [arrange(0.1 * torch.randn(shape)) for shape in pairwise(sizes)], layers
        state = [arrange(torch.randint(q, (2, rows, n))) for n in (sites, 3)] + [torch.ones(65)]
        options = {"base": layers, "betas": [0.5, 1], "clamp": clamp, "key": KEY}
        results += [
            ops.gibbs(state, *model, steps=2, key=KEY),
            ops.anneal(state, *model, **options),
            ops.tempered_gibbs(state, *model, **options).state,
            ops.mean_field(state, *model, steps=2, clamp=clamp),
            energies(state, *model),
        ]
    return results


def shared_results(arrange):
    """Energies and their gradients, under parameters that all rows share."""
    results = []
    for rows, sizes in ((1, (531, 7)), (13, (23, 131)), (70, (65, 64))):
        torch.manual_seed(rows)
        state = [torch.rand(rows, n, requires_grad=True) for n in sizes]
        given = torch.randn(sizes) / 16, *(1 + torch.rand(n) for n in sizes)
        weight, *vectors = learned = [arrange(x).requires_grad_() for x in given]
        layers = ops.Gaussian(0.5, vectors[0], scale=vectors[0]), ops.Bernoulli(vectors[1])
        both = ops.energy(state, [weight], layers) + ops.free_energy(state[0], weight, layers)
        results += [both, *torch.autograd.grad(both.mean(), [*state, *learned])]
    return results


def rectified_results(arrange):
    """The gradients of dReLU units, given and summed out, and over sites."""
    results = []
    for rows, sites, n in ((1, 5, 131), (37, 3, 17)):
        torch.manual_seed(rows)
        given = torch.randn(3 * sites, n) / 4, *torch.randn(2, n), *(1 + torch.rand(3, n))
        weight, *parameters, scale = learned = [arrange(x).requires_grad_() for x in given]
        layers = ops.Categorical(torch.randn(sites, 3)), ops.DReLU(*parameters, scale=scale)
        indices, real = torch.randint(3, (rows, sites)), torch.randn(rows, n, requires_grad=True)
        free = ops.free_energy(indices, weight, layers)
        turned = ops.free_energy(real, weight.T, [layers[1], ops.Bernoulli(0.0)])
        results += [free, turned, *torch.autograd.grad((free + turned).mean(), [real, *learned])]
    return results


def check_jumps(arrange):
    weight, rows = arrange(torch.randn(67, 17)), arrange(torch.rand(7, 67).round())
    variance, hidden = arrange(torch.rand(67) + 0.5), ops.Bernoulli(arrange(torch.randn(17)))
    for lowest in (ops.Bernoulli(variance), ops.Gaussian(variance, variance, scale=variance)):
        scouts = None
        for _ in range(2):
            state, scouts = jump([weight], [lowest, hidden], [rows[:1]], [rows], scouts, 256)
            assert state.shape == (7, 17) and torch.equal(state, state.square())
    # A deep model takes only its random numbers from the module.
    jump([weight, weight.T], [lowest, hidden, lowest], [rows] * 2, [rows] * 2, None, 3)


def check_training_ops():
    for n in 1, 63, 129, 4097:
        x = torch.linspace(0, 1, n)
        assert bernoulli(x.round(), KEY).equal(x.round())
        for now in x, x * torch.nan:
            assert resample(30 * x, x, now, 3, KEY)[1].max() < 3 + n


def main():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    usable = [name for name, runs in _cpu.instruction_sets().items() if runs]
    for (kinds, sizes), batch, arrange in product(STACKS, BATCHES, LAYOUTS.values()):
        model = make(kinds, sizes, batch, arrange)
        with backend("reference"):
            expected = energies(*model[:3])
        for name in usable:
            with backend("cpu", instruction_set=name):
                # Both sides are float32 sums whose terms add up to some hundreds in magnitude.
                assert_close(energies(*model[:3]), expected, rtol=1e-5, atol=1e-4)
                check_sampling(*model)
                if arrange is LAYOUTS["gapped"] and name == usable[0]:
                    check_rungs_and_means(*model)
    for arrange in LAYOUTS.values():
        with backend("reference"):
            expected = flow_results(arrange)
        with backend("cpu"):
            assert_close(flow_results(arrange), expected, rtol=1e-5, atol=1e-4)
    with backend("reference"):
        expected = site_results(LAYOUTS["reversed axes"])
        shared = [shared_results(x) for x in LAYOUTS.values()]
        rectified = [rectified_results(x) for x in LAYOUTS.values()]
    for name in usable:
        with backend("cpu", instruction_set=name):
            assert_close([*map(shared_results, LAYOUTS.values())], shared, rtol=1e-5, atol=1e-4)
            found = [*map(rectified_results, LAYOUTS.values())]
            assert_close(found, rectified, rtol=1e-5, atol=1e-4)
            assert_close(site_results(LAYOUTS["reversed axes"]), expected, rtol=1e-5, atol=1e-4)
            check_errors()
            check_training_ops()
            check_jumps(LAYOUTS["gapped"])
    print(json.dumps({"module": _cpu.__file__, "instruction_sets": usable}))


if __name__ == "__main__":
    main()
