"""Jumps between modes as an op: every backend makes the reference's, and they keep the law."""

from unittest import mock

import oracle
import pytest
import slab_oracle
import torch
from oracle import FALSE_ALARM, assert_identical, key

import fastrbm
from fastrbm._backends import choice, jumps, philox
from fastrbm._backends.marginals import OddLayers, SpikeLayer
from fastrbm.ops._jumps import _model, jump
from fastrbm.stack.stack import Stack
from fastrbm.training import jumps as training
from fastrbm.units.codes import flatten
from fastrbm.views.spike_slab import SpikeSlabView

LAYERED = "BB", "GB", "SB", "CB", "BBBB", "GBB", "CBBBB"
KINDS = *LAYERED, "slabs", "modulated slabs"


def example(kinds, sizes=(7, 19, 4, 5, 3)):
    """Return a view, its oracle's model, and a function from a number of rows to a state."""
    if kinds in LAYERED:
        model = oracle.random_model(kinds, sizes[: len(kinds)])
        if kinds[0] == "G":
            lowest = model.layers[0]
            scaled = fastrbm.ops.Gaussian(
                lowest.location, lowest.variance, scale=lowest.variance**-0.5
            )
            model.layers[0] = scaled
        return Stack(*model), model, lambda n: tuple(oracle.random_state(model, n))
    model = slab_oracle.random_model(*sizes[:2], modulated=kinds != "slabs")
    weight, precision, bias, slab_mean, *_ = model.tensors()
    tensors = weight, torch.zeros(sizes[0]), precision, bias, slab_mean, model.units.modulation
    return SpikeSlabView(*tensors, False), model, lambda n: (torch.randn(n, sizes[0]),)


@pytest.mark.parametrize("length", [1, 64, 1000, 33_000])
def test_a_stream_is_the_words_of_one_row(backend, length):
    far = torch.tensor([-5, 2**40 + 3])
    drawn = choice.choose(torch.ones(1)).uniforms(philox.Uniforms(far, length))
    assert_identical((drawn * 2**31).long(), philox.words(far, 0, 0, (length,))[:length] >> 1)


@pytest.mark.parametrize("kinds", KINDS)
def test_every_backend_makes_the_references_jumps(backend, kinds):
    view, _, state = example(kinds)
    rows, scouts = (state(9)[::2], state(21)[::2]), None
    for seed in range(2):
        found = jump(*view.for_jumps(), *rows, scouts, 50, key=key(seed))
        with fastrbm.backend("reference"):
            assert_identical(found, jump(*view.for_jumps(), *rows, scouts, 50, key=key(seed)))
            other = jump(*view.for_jumps(), *rows, scouts, 50, key=key(seed, 1))
        assert not torch.equal(found[0], other[0])
        hidden, scouts = found
    assert (hidden.dtype, scouts.dtype) == (torch.float32, torch.float64)
    assert scouts.shape == (32, hidden.shape[1])


def p_value(kinds):
    view, model, state = example(kinds, (2, 2, 1, 1, 1))
    law = oracle.Enumeration(model) if kinds in LAYERED else slab_oracle.Enumeration(model)
    drawn = law.sample(5000) if kinds in LAYERED else [law.sample(5000)]
    start = tuple(x.float() if x.is_floating_point() else x for x in drawn)
    # The chains share their pool, so they are independent only if it dwarfs them.
    data = tuple(x.expand(20, -1) for x in state(1))
    with mock.patch.object(training, "POOL", 100_000):
        moved, _ = training.jump(view, start, data, None, None)
    return law.p_value(moved) if kinds in LAYERED else law.p_value(*moved)


@pytest.mark.parametrize("kinds", ["BB", "GB", "CB", "BBBB", "modulated slabs"])
def test_jumps_keep_the_law(backend, kinds):
    assert p_value(kinds) > FALSE_ALARM


def test_a_spike_and_slab_model_without_a_law_is_refused():
    view, _, state = example("slabs")
    view.weight.mul_(100)
    with pytest.raises(ValueError, match="Z may be infinite"):
        training.jump(view, state(5), state(5), None, None)


@pytest.mark.parametrize(("kinds", "owner"), [("CB", OddLayers), ("modulated slabs", SpikeLayer)])
def test_that_would_notice_a_slightly_wrong_law(kinds, owner, monkeypatch):
    log_mass = owner.log_mass
    monkeypatch.setattr(owner, "log_mass", lambda self, x: log_mass(self, x) + 0.3 * x[..., 0])
    assert p_value(kinds) < FALSE_ALARM


@pytest.mark.parametrize("kinds", ["GB", "CBBBB", "modulated slabs"])
def test_the_steps_read_no_value_and_draw_once(kinds):
    view, _, state = example(kinds)
    rows, streams = [[x.to("meta") for x in state(n)[::2]] for n in (9, 21)], []

    def draw(stream):
        streams.append(stream)
        return torch.empty(stream.length, dtype=torch.float64, device="meta")

    model = _model([x.to("meta") for x in view.for_jumps()[0]], *flat(view, "meta"))
    scouts = torch.empty(32, model.size, dtype=torch.float64, device="meta")
    hidden, _ = jumps.jump(jumps.Jump(model, *rows, scouts, 50, torch.float32), key(), draw)
    assert hidden.shape == (21, model.size) and len(streams) == 1


def flat(view, device):
    if isinstance(view, Stack):
        tensors, codes = flatten(view.units())
    else:
        tensors = [view.origin, view.precision, view.spike_bias, view.slab_mean, view.modulation]
        codes = []
    return [x.to(device) for x in tensors], codes


def raw_arguments(kinds):
    view, _, state = example(kinds)
    rows = list(state(9)[::2]), list(state(21)[::2])
    return [list(view.for_jumps()[0]), *flat(view, "cpu"), *rows, None, 50, 0, key()]


@pytest.mark.parametrize("kinds", ["GB", "CBBBB", "modulated slabs"])
def test_opcheck_passes(kinds):
    outcomes = torch.library.opcheck(torch.ops.fastrbm.jump.default, raw_arguments(kinds))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("place", "value"),
    [(3, []), (4, []), (6, 0), (7, -1), (8, key()[:1]), (8, key().float())],
    ids=["no data", "no chains", "no pool", "too few kept", "a short key", "a float key"],
)
def test_a_direct_call_that_does_not_fit_is_refused(place, value):
    arguments = raw_arguments("GB")
    arguments[place] = value
    with pytest.raises(ValueError, match="do not fit together"):
        torch.ops.fastrbm.jump(*arguments)
