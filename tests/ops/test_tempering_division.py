"""How the CPU backend divides tempering, mean field and single sweeps never changes a bit."""

import itertools

import pytest
import torch
from instruction_sets import each_set
from oracle import assert_identical, key, random_layers, random_model, random_state

from fastrbm import ops
from fastrbm._backends import cpu
from fastrbm._backends.choice import backend, force

# threads, method, split. Any two values of different settings meet once.
RUNTIMES = [
    (threads, method, ("automatic", "rows", "tiles")[(i + j) % 3])
    for i, threads in enumerate([2, 3, 7])
    for j, method in enumerate(["automatic", "lists", "tables"])
]

# kinds, sizes, rungs, chains. All are large enough for the engine to wake its threads.
WORKLOADS = {
    "one chain": ("BB", (260, 130), 40, 1),
    "more rungs than a block has rows": ("BB", (9, 5), 600, 3),
    "several blocks": ("GB", (70, 9), 5, 230),
    "deep and clamped": ("BBGB", (150, 130, 70, 65), 7, 11),
}


def assert_runtime_changes_no_bit(run, instruction_set, set_threads):
    set_threads(1)
    with force(cpu.CpuBackend(instruction_set)):
        expected = run()
    for threads, method, split in RUNTIMES:
        set_threads(threads)
        with force(cpu.CpuBackend(instruction_set, method, split)):
            assert_identical(run(), expected)
    return expected


def tempering(kinds, sizes, rungs, chains, spread=0.1):
    deep = len(kinds) > 2
    model = random_model(kinds, sizes, scaled=deep, rows=(chains,) * deep, spread=spread)
    state, base = random_state(model, rungs, chains), random_layers(kinds, sizes)
    clamp = [torch.rand(chains, size) < 0.2 for size in sizes] if deep else None
    # The rungs are close, so that even the wide models swap.
    betas = torch.linspace(0.8, 1, rungs)

    def run(steps):
        result = ops.tempered_gibbs(
            state, *model, base=base, betas=betas, steps=steps, clamp=clamp, key=key()
        )
        return [*result.state, result.headings, result.round_trips, result.accepted]

    return run


@pytest.mark.parametrize("name", WORKLOADS)
@each_set
def test_tempering(instruction_set, name, set_threads):
    run = tempering(*WORKLOADS[name])
    *_, accepted = assert_runtime_changes_no_bit(lambda: run(4), instruction_set, set_threads)
    assert accepted.any()


@pytest.mark.parametrize("spread", [0.1, 1000], ids=["integer sums", "too strong for integers"])
def test_panels_packed_when_needed_equal_those_packed_ahead(spread, set_threads):
    # A single round in a single block packs as it goes; the split by rows makes several blocks.
    run = tempering("BBB", (200, 130, 70), 6, 8, spread)
    assert_runtime_changes_no_bit(lambda: run(1), cpu.BEST, set_threads)


@each_set
def test_mean_field(instruction_set, set_threads):
    model = random_model("GBB", (200, 130, 70), scaled=True, rows=(45,), spread=0.1)
    state = random_state(model, 45, fractional=True)
    clamp = [torch.arange(200) % 2 == 0, None, torch.rand(45, 70) < 0.2]
    assert_runtime_changes_no_bit(
        lambda: ops.mean_field(state, *model, steps=3, clamp=clamp), instruction_set, set_threads
    )


def test_mean_field_puts_reordered_units_back():
    sizes = 200, 130, 70
    model = random_model("GBB", sizes, scaled=True, rows=(3,), spread=0.1)
    state = random_state(model, 3, fractional=True)
    for shapes in itertools.product([(), (3,)], repeat=3):
        clamp = [torch.rand(*rows, size) < 0.9 for rows, size in zip(shapes, sizes, strict=True)]
        results = []
        for name in ("cpu", "reference"):
            with backend(name):
                results.append(ops.mean_field(state, *model, steps=3, clamp=clamp))
        torch.testing.assert_close(*results)


def test_an_error_in_mean_field_names_the_callers_unit():
    model = random_model("BB", (200, 3))
    visible = torch.zeros(200).index_fill(0, torch.tensor(1), 2)
    with backend("cpu"), pytest.raises(ValueError, match=r"state\[0\] .* 2 at \[1\]"):
        ops.mean_field([visible, None], *model, steps=1, clamp=[torch.arange(200) % 2 == 0, None])


def test_replica_exchange(set_threads):
    state, log_ratio = torch.randn(9, 50, 300), torch.randn(8, 50)
    assert_runtime_changes_no_bit(
        lambda: ops.replica_exchange(state, log_ratio, parity=1, key=key()), cpu.BEST, set_threads
    )
