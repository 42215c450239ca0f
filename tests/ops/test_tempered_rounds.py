"""Rounds of tempering one by one: who swaps, what is counted, and what a later call resumes."""

import math

import pytest
import torch
from oracle import Model, assert_identical, key, random_layers, random_model, random_state
from sweep_check import checked_round

from fastrbm import ops

SIZES = (150, 67, 128, 17, 1)
COINS = [ops.Bernoulli(0.0)] * 2


def near_ladder(rungs):
    """Return betas at which hundreds of units swap now and then. All are exact in float32."""
    return 1 - torch.arange(rungs).flip(0) / 16


@pytest.mark.parametrize(
    ("kinds", "rungs", "chains", "varied"),
    [
        ("BB", 2, 37, False),
        ("BB", 5, 15, True),
        ("GB", 3, 23, False),
        ("BG", 4, 17, True),
        ("BBBB", 7, 9, False),
        ("GBGBB", 3, 23, True),
        ("BD", 3, 23, False),
        ("DDB", 4, 17, True),
        ("RRB", 4, 17, True),
    ],
)
def test_each_round_agrees_with_the_reference_in_float64(backend, kinds, rungs, chains, varied):
    """A varied model has scales, a clamp and parameters for each chain."""
    sizes, rows = SIZES[: len(kinds)], (chains,) * varied
    model = random_model(kinds, sizes, scaled=varied, rows=rows)
    base = random_layers(kinds, sizes, rows=rows)
    state, accepted = random_state(model, rungs, chains, fractional=varied), 0
    options = {"betas": near_ladder(rungs), "headings": torch.randint(3, (rungs, chains))}
    options["clamp"] = [torch.rand(*rows, size) < 0.3 for size in sizes] if varied else None
    for step in range(2):
        result = checked_round(
            state, model, base, parted=1, parity=step, key=key(5, step), **options
        )
        state, accepted = result.state, accepted + result.accepted
    assert accepted.unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    "batch", [(2,), (3, 1), (300,), (259, 2), (4, 2, 3), (3, 0), (2, 2, 0)], ids=str
)
def test_any_number_of_rungs_and_of_chain_axes_agrees_with_the_reference(backend, batch):
    model, base = random_model("GB", (5, 3), scaled=True), random_layers("GB", (5, 3))
    betas = torch.rand(batch[0]).sort().values.index_fill(0, torch.tensor(-1), 1)
    options = {"betas": betas, "parity": batch[0], "headings": torch.randint(3, batch)}
    result = checked_round(random_state(model, *batch), model, base, key=key(), **options)
    assert [x.shape for x in result.state] == [(*batch, 5), (*batch, 3)]
    assert result.accepted.shape == (batch[0] - 1, *batch[1:])
    assert (result.headings.shape, result.round_trips.shape) == (batch, batch[1:])


@pytest.mark.parametrize(("kinds", "clamped"), [("BB", False), ("GBB", False), ("BGBB", True)])
def test_a_resumed_run_equals_one_call(backend, kinds, clamped):
    sizes = (70, 33, 9, 5)[: len(kinds)]
    model, base = random_model(kinds, sizes, scaled=True), random_layers(kinds, sizes)
    clamp = [torch.rand(size) < 0.3 for size in sizes] if clamped else None
    start, carried = random_state(model, 3, 11), {"headings": torch.randint(3, (3, 11))}

    def run(state, steps, offset, **carried):
        options = {"base": base, "betas": near_ladder(3), "clamp": clamp, "key": key(7, offset)}
        return ops.tempered_gibbs(state, *model, steps=steps, **options, **carried)

    whole, first = run(start, 4, 2**32 - 2, **carried), run(start, 1, 2**32 - 2, **carried)
    second = run(first.state, 3, 2**32 - 1, parity=first.parity, headings=first.headings)
    tallies = ("accepted", "attempted", "round_trips")
    totals = {name: getattr(first, name) + getattr(second, name) for name in tallies}
    assert_identical(vars(second) | totals, vars(whole))
    assert whole.round_trips.any()


def free_swaps(rungs, chains, **options):
    """Run a ladder that accepts every swap. Each replica holds its number in every layer."""
    model = Model([torch.zeros(2, 2)], [ops.Gaussian(0.0, 1.0)] * 2)
    numbers = torch.arange(rungs * chains).view(rungs, chains, 1).expand(-1, -1, 2).float()
    options |= {"betas": torch.ones(rungs), "clamp": [torch.tensor([True, False])] * 2}
    return ops.tempered_gibbs([numbers] * 2, *model, base=model.layers, **options)


@pytest.mark.parametrize(
    ("rungs", "steps", "parity"),
    [
        (2, 1, 1),
        (2, 3, 0),
        (5, 0, 1),
        (5, 1, 2),
        (4, 2, torch.tensor(-1)),
        (5, 3, torch.tensor(2**63 - 1)),
        (261, 3, 0),
    ],
    ids=str,
)
def test_even_and_odd_pairs_take_turns_and_held_values_travel(backend, rungs, steps, parity):
    order, tries = list(range(rungs)), torch.zeros(rungs - 1, dtype=torch.int64)
    for step in range(steps):
        for j in range((int(parity) + step) % 2, rungs - 1, 2):
            order[j], order[j + 1] = order[j + 1], order[j]
            tries[j] += 1
    result = free_swaps(rungs, 2, steps=steps, parity=parity)
    numbers = torch.arange(2.0 * rungs).view(rungs, 2)[order]
    assert_identical([x[..., 0] for x in result.state], [numbers] * 2)
    assert_identical([result.attempted, *result.accepted.T], [tries] * 3)
    assert_identical(result.parity, torch.tensor((int(parity) + steps) % 2))


@pytest.mark.parametrize(("rungs", "steps", "trips"), [(2, 4, 0), (2, 5, 1), (3, 9, 2)])
def test_round_trips_are_counted_from_the_first_rung_to_the_last_and_back(
    backend, rungs, steps, trips
):
    # The first round puts a replica on the first rung. It is back after 2 * rungs more, and another
    # follows every second round.
    assert free_swaps(rungs, 3, steps=steps).round_trips.tolist() == [trips] * 3


def test_the_counts_of_a_long_call_do_not_wrap(backend):
    # The other backends are too slow here for counts beyond a byte.
    swaps = 300 if backend in ("cpu", "cuda") else 4
    result = free_swaps(2, 1, steps=2 * swaps)
    assert (result.accepted.item(), result.round_trips.item()) == (swaps, swaps - 2)


def test_a_ladder_whose_rungs_are_all_at_one_draws_as_gibbs_does(backend):
    model, base = random_model("BBB", (9, 5, 4), scaled=True), random_layers("BBB", (9, 5, 4))
    start = random_state(model, 2, 10)
    # The only pair sits this round out.
    result = ops.tempered_gibbs(start, *model, base=base, betas=[1, 1], parity=1, key=key())
    assert_identical(result.state, ops.gibbs(start, *model, key=key()))


@pytest.mark.parametrize(
    ("betas", "text"),
    [
        ([0.5, 0.25, 1], r"be sorted in ascending order, but it has 0.25 at \[1\]"),
        ([1, 0.5, 0], "be sorted in ascending order"),
        ([0, 0.25, 0.5], r"end at 1, but it has 0.5 at \[2\]"),
        ([-0.5, 0.5, 1], r"lie in \[0, 1\]"),
        ([0, 1, 1.5], r"lie in \[0, 1\]"),
        ([0, math.nan, 1], r"lie in \[0, 1\]"),
        ([0] * 299 + [0.5, 0.25, 1], r"be sorted in ascending order, but it has 0.25 at \[300\]"),
    ],
    ids=["unsorted", "descending", "short of 1", "negative", "above 1", "NaN", "long"],
)
@pytest.mark.parametrize("chains", [0, 2])
def test_a_bad_ladder_is_refused_by_name(backend, betas, text, chains):
    start = [torch.zeros(1, chains, 3), None]
    with pytest.raises(ValueError, match=f"^betas must {text}"):
        ops.tempered_gibbs(start, [torch.ones(3, 2)], COINS, base=COINS, betas=betas)


@pytest.mark.parametrize("kinds", ["BB", "GB"])
def test_a_ladder_that_never_swaps_stays_finite(backend, kinds):
    model = random_model(kinds, (70, 70), spread=100)
    model.layers[1].bias.fill_(1e6)
    result = ops.tempered_gibbs(
        random_state(model, 2, 5),
        *model,
        base=random_layers(kinds, (70, 70)),
        betas=[0, 1],
        steps=3,
    )
    assert all(x.isfinite().all() for x in result.state)
    assert result.attempted.tolist() == [2]
    assert not result.accepted.any() and not result.round_trips.any()
