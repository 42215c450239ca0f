"""Swaps for anyone's model. Each statistical comparison has a false-alarm rate of 1e-6."""

import math
import re

import pytest
import torch
from layouts import among_junk, misaligned, negated, transposed
from oracle import FALSE_ALARM, Z_LIMIT, assert_identical, key, z_score
from scipy import stats

from fastrbm import ops
from fastrbm._backends import philox


def after_swaps(x, swapped):
    result = x.clone()
    for j, *chain in swapped.nonzero().tolist():
        result[j, *chain], result[j + 1, *chain] = x[j + 1, *chain], x[j, *chain]
    return result


def test_swaps_are_made_with_metropolis_probability_and_independently(backend):
    chances = torch.tensor([0.02, 0.5, 0.5, 0.9, 1.0, 3.0])
    log_ratio = chances.log().repeat_interleave(2)[:, None].expand(-1, 3000)
    _, swapped = ops.replica_exchange(torch.zeros(13, 3000), log_ratio, parity=0)
    assert not swapped[1::2].any()
    for made, chance in zip(swapped[::2].sum(1).tolist(), chances.tolist(), strict=True):
        assert stats.binomtest(made, 3000, min(chance, 1)).pvalue > FALSE_ALARM
    assert stats.binomtest(swapped[2].sum().item(), 3000, 0.57).pvalue < FALSE_ALARM
    coin, next_pair = swapped[[2, 4]].float() - 0.5
    for other in (next_pair, coin.roll(1)):
        assert abs(z_score(coin * other, 0)) < Z_LIMIT


@pytest.mark.parametrize("parity", [0, 1, 2, torch.tensor(-1)], ids=str)
@pytest.mark.parametrize("batch", [(2,), (5, 1), (4, 2, 3), (259, 3), (3, 0)], ids=str)
def test_each_tried_pair_is_decided_by_its_own_word(backend, batch, parity):
    state, pairs = torch.randn(*batch, 3), (batch[0] - 1, *batch[1:])
    words = philox.words(key(3, 2**32), 0, 0, (*pairs, 1))[..., 0]
    expected = torch.rand(pairs) < 0.5
    log_ratio = ((words.double() + 0.5) / 2**32).log() + torch.where(expected, 1e-5, -1e-5)
    expected[(int(parity) + 1) % 2 :: 2] = False
    result = ops.replica_exchange(state, log_ratio, parity=parity, key=key(3, 2**32))
    assert_identical(result, (after_swaps(state, expected), expected))


def test_tensors_of_any_dtype_and_trailing_shape_move_together_bit_for_bit(backend):
    forms = {
        torch.uint8: (7,),
        torch.float8_e4m3fn: (),
        torch.bfloat16: (3, 1),
        torch.uint16: (2,),
        torch.float32: (1100,),
        torch.int32: (0,),
        torch.float64: (),
        torch.complex128: (2, 3),
    }
    # Random bytes include NaN with payloads, which arithmetic would change.
    bits = [torch.randint(256, (4, 5, *shape, x.itemsize)).byte() for x, shape in forms.items()]
    state = [x.view(dtype)[..., 0] for x, dtype in zip(bits, forms, strict=True)]
    mask = torch.rand(4, 5, 3) < 0.5
    (*moved, moved_mask), swapped = ops.replica_exchange(
        [*state, mask], torch.randn(3, 5), parity=0
    )
    assert 0 < swapped.sum() < 10
    assert [x.dtype for x in moved] == list(forms)
    actual = [x[..., None].view(torch.uint8) for x in moved]
    assert_identical([*actual, moved_mask], [after_swaps(x, swapped) for x in [*bits, mask]])


def repeated(x):
    return x[:, :1].expand(x.shape)


@pytest.mark.parametrize("layout", [among_junk, transposed, misaligned, negated, repeated])
def test_any_layout_gives_the_result_of_a_plain_copy(backend, layout):
    given = [layout(x) for x in (torch.randn(4, 9, 5), torch.randn(3, 9))]
    plain = [torch.empty(x.shape).copy_(x) for x in given]
    actual = ops.replica_exchange(*given, parity=0, key=among_junk(key()))
    assert_identical(actual, ops.replica_exchange(*plain, parity=0, key=key()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_infinite_and_huge_ratios_decide_their_pairs(backend, dtype):
    huge = torch.finfo(dtype).max
    log_ratio = torch.tensor([[math.inf, -math.inf, huge, -huge, 0.0]], dtype=dtype)
    _, swapped = ops.replica_exchange(torch.zeros(2, 5), log_ratio, parity=0)
    assert swapped.tolist() == [[True, False, True, False, True]]


def test_nan_is_refused_only_in_a_pair_that_is_tried(backend):
    state, log_ratio = torch.randn(4, 300), torch.zeros(3, 300)
    log_ratio[1, 299] = math.nan
    with pytest.raises(ValueError, match=r"^log_ratio must not hold NaN.* at \[1, 299\]"):
        ops.replica_exchange(state, log_ratio, parity=1)
    assert_identical(ops.replica_exchange(state, log_ratio, parity=0)[0], state[[1, 0, 3, 2]])


def test_results_are_new_tensors_without_gradient(backend):
    state, log_ratio = torch.ones(2, 3, requires_grad=True), torch.ones(1, 3, requires_grad=True)
    for parity in range(2):
        result, _ = ops.replica_exchange(state, log_ratio, parity=parity)
        assert not result.requires_grad
        result.zero_()
        assert state.all() and log_ratio.all()


def test_the_generator_fixes_the_swaps_and_each_call_advances_it():
    def run(generator):
        given = torch.zeros(2, 99), torch.full((1, 99), -0.7)
        return ops.replica_exchange(*given, parity=0, generator=generator)[1]

    generator = torch.Generator().manual_seed(3)
    first, second = run(generator), run(generator)
    assert torch.equal(run(generator.manual_seed(3)), first) and not torch.equal(first, second)


def double_well(x):
    return 12 * (x**2 - 1) ** 2 - 0.6 * x


def test_a_double_well_with_metropolis_moves_gets_its_exact_law(backend):
    betas = torch.tensor([0.03, 0.2, 1.0])[:, None]

    def run(rounds, sharpness):
        x = torch.full((3, 500), -1.0)
        for parity in range(rounds):
            for _ in range(10):
                moved = x + 0.2 / betas.sqrt() * torch.randn(x.shape)
                odds = (betas * (double_well(x) - double_well(moved))).exp()
                x = moved.where(torch.rand(x.shape) < odds, x)
            log_ratio = sharpness * betas.diff(dim=0) * double_well(x).diff(dim=0)
            x, _ = ops.replica_exchange(x, log_ratio, parity=parity)
        return x

    def p_value(samples, beta):
        grid = torch.linspace(-4, 4, 8001, dtype=torch.float64)
        cumulative = (-beta * double_well(grid)).softmax(0).cumsum(0)
        return stats.kstest(cumulative[torch.bucketize(samples.double(), grid)], "uniform").pvalue

    assert min(map(p_value, run(50, sharpness=1), betas)) > FALSE_ALARM
    assert p_value(run(6, sharpness=0)[-1], 1) < FALSE_ALARM


@pytest.mark.parametrize(
    ("name", "value", "kind", "text"),
    [
        ("state", None, TypeError, "state must be a tensor or a tuple"),
        ("state", [torch.zeros(3, 4), 1.0], TypeError, "state[1] must be a tensor"),
        ("state", torch.zeros(3, 4).to_sparse(), TypeError, "state must be a dense"),
        ("state", torch.zeros(3, 4, device="meta"), ValueError, "state is on device meta"),
        ("state", torch.zeros(2, 4), ValueError, "shape of state must begin with (3, 4)"),
        ("state", (torch.zeros(3, 4), torch.zeros(3)), ValueError, "shape of state[1]"),
        ("log_ratio", [[0.0] * 4] * 2, TypeError, "log_ratio must be a tensor"),
        ("log_ratio", torch.zeros(2, 4).long(), TypeError, "log_ratio must have a floating"),
        ("log_ratio", torch.zeros(()), ValueError, "log_ratio must have a first axis"),
        ("log_ratio", torch.zeros(0, 4), ValueError, "log_ratio must have a first axis"),
        ("parity", 0.5, TypeError, "parity must"),
        ("parity", torch.zeros(2).long(), ValueError, "parity must"),
        ("key", key().float(), TypeError, "key must"),
    ],
)
def test_bad_arguments_are_named(name, value, kind, text):
    given = {"state": torch.zeros(3, 4), "log_ratio": torch.zeros(2, 4), "parity": 0}
    with pytest.raises(kind, match=re.escape(text)):
        ops.replica_exchange(**given | {name: value})
