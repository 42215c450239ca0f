"""How the CPU backend divides and sums its work never changes a bit."""

import itertools

import op_calls
import pytest
import torch
from instruction_sets import each_set
from oracle import assert_identical, key, random_model, random_state
from sweep_check import assert_sweep

from fastrbm import ops
from fastrbm._backends import cpu
from fastrbm._backends.choice import force

# kinds, sizes, chains. All are large enough for the engine to wake its threads.
WORKLOADS = {
    "one chain": ("BB", (1100, 1030), 1),
    "few chains": ("BB", (784, 500), 5),
    "few chains under wide layers": ("BGBB", (330, 700, 257, 300), 3),
    "a few more, which pack the weights": ("BB", (784, 500), 17),
    "several blocks": ("BB", (130, 70), 1100),
    "gaussian": ("GB", (200, 130), 77),
    "deep and clamped": ("BBGB", (150, 130, 70, 65), 530),
}


def test_the_native_module_is_loaded_and_has_found_torchs_threads():
    assert cpu.UNAVAILABLE is None
    assert cpu.parallel_for_address()


def workload(name):
    kinds, sizes, chains = WORKLOADS[name]
    deep = len(kinds) > 2
    model = random_model(kinds, sizes, scaled=deep, rows=(chains,) * deep, spread=0.1)
    state = random_state(model, chains)
    clamp = [torch.rand(chains, size) < 0.2 for size in sizes] if deep else None

    def run():
        sampled = [op(state, model, clamp=clamp) for op in op_calls.SWEEPS]
        return sampled + [op(state, model) for op in op_calls.ENERGIES]

    return run


def assert_same_bits(actual, expected):
    assert all(map(torch.equal, itertools.chain(*actual), itertools.chain(*expected)))


@pytest.mark.parametrize("name", WORKLOADS)
@each_set
def test_threads_and_their_split_change_no_bit(instruction_set, name, set_threads):
    run = workload(name)
    set_threads(1)
    with force(cpu.CpuBackend(instruction_set)):
        expected = run()
    for threads, split in itertools.product([2, 3, 7], ["automatic", "rows", "tiles"]):
        set_threads(threads)
        with force(cpu.CpuBackend(instruction_set, split=split)):
            assert_same_bits(run(), expected)


@pytest.mark.parametrize("name", WORKLOADS)
@each_set
def test_the_method_of_summing_changes_no_bit(instruction_set, name):
    run = workload(name)
    with force(cpu.CpuBackend(instruction_set)):
        expected = run()
    for method, split in itertools.product(["lists", "tables"], ["rows", "tiles"]):
        with force(cpu.CpuBackend(instruction_set, method, split)):
            assert_same_bits(run(), expected)


@each_set
def test_sums_updated_by_flips_equal_fresh_ones_in_slowly_moving_chains(instruction_set):
    model = random_model("BBB", (130, 70, 33), spread=1.5)
    state, results = random_state(model, 9), []
    for method in ("lists", "tables", "automatic"):
        with force(cpu.CpuBackend(instruction_set, method)):
            results.append(ops.gibbs(state, *model, steps=3000, key=key()))
    assert_identical(results[0], results[1])
    assert_identical(results[2], results[1])


def test_rows_beyond_the_first_block_are_drawn_right(backend):
    model = random_model("GBB", (70, 65, 9), scaled=True, rows=(2100,))
    start = random_state(model, 2100)
    assert_sweep(start, ops.gibbs(start, *model, key=key()), model, key())
