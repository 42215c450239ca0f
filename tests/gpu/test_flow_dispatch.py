"""Checking and choosing the kernels of the flows and slabs, with the reference standing in."""

from dataclasses import dataclass

import flow_calls
import pytest
import torch
from flow_calls import Values
from oracle import assert_identical
from torch.utils._pytree import tree_map_only

import fastrbm
from fastrbm._backends import choice, dispatch, faults, miniatures, precision, trials
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.subjects import outline
from fastrbm.cli import main

pytestmark = pytest.mark.filterwarnings("error:fastrbm has switched off")
each_op = pytest.mark.parametrize("op", flow_calls.ALL)
CALLS = []


def rounded(subject):
    return tree_map_only(
        torch.Tensor, lambda x: x.bfloat16().to(x.dtype) if x.is_floating_point() else x, subject
    )


def other_strictness(layer):
    return layer._replace(strict=not layer.strict)


def sorted_degrees(network):
    return network._replace(degrees=[x.sort().values for x in network.degrees])


def without(name):
    return lambda subject: subject._replace(**{name: None})


@dataclass(frozen=True)
class Mock:
    """A family of one op, and its variants. ``flaw`` changes what they work on."""

    op: str
    flaw: object = None
    count: int = 1
    name = "triton"

    @property
    def ops(self):
        return [self.op]

    def why_off(self):
        return None

    def refusal(self, device):
        return None

    def variants(self, op, subject, forced):
        return [Mock(op, self.flaw, count) for count in range(self.count)]

    def is_unrivalled(self, op, subject):
        return False

    def __getattr__(self, op):
        def run(subject, *arguments):
            small = outline(subject).rows == miniatures.ROWS
            CALLS.append(("check" if small else op, precision.allowed_terms(), arguments))
            subject = self.flaw(subject) if self.flaw else subject
            return getattr(ReferenceBackend(), op)(subject, *arguments)

        return run


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(dispatch, "switched_off", {})
    monkeypatch.setattr(dispatch, "_passed", set())
    CALLS.clear()


def automatic(op, *details):
    return choice.force(
        dispatch.Dispatcher("gpu", [Mock(op.__name__, *details)], ReferenceBackend())
    )


def expected(op):
    with fastrbm.backend("reference"):
        return op(Values())


@each_op
def test_a_good_kernel_is_checked_once_and_then_used(op, monkeypatch):
    monkeypatch.setattr(dispatch, "_seconds", lambda *arguments: 1.0)  # It is as fast as any.
    with automatic(op):
        for _ in range(2):
            assert_identical(op(Values()), expected(op))
    assert [name for name, *_ in CALLS] == ["check", op.__name__, op.__name__]


@pytest.mark.parametrize(
    ("op", "flaw"),
    [
        *((op, rounded) for op in flow_calls.ALL),
        (flow_calls.masked_linear, other_strictness),
        (flow_calls.masked_linear, without("bias")),
        (flow_calls.masked_linear_gradients, other_strictness),
        (flow_calls.made_inverse, sorted_degrees),
        *((flow_calls.spike_slab_gibbs, without(x)) for x in ("modulation", "clamp", "beta")),
    ],
)
def test_a_bad_kernel_is_switched_off(op, flaw):
    with automatic(op, flaw), pytest.warns(RuntimeWarning, match=f"{op.__name__} kernel.*differ"):
        assert_identical(op(Values()), expected(op))


def test_a_half_precision_kernel_may_round_but_must_mask():
    op, values = flow_calls.masked_linear, {"dtype": torch.bfloat16}
    with automatic(op):
        op(Values(**values))
    with automatic(op, other_strictness), pytest.warns(RuntimeWarning, match="values differ"):
        op(Values(**values))


@pytest.mark.parametrize(
    ("op", "checked_with"), [(flow_calls.spike_slab_gibbs, [3]), (flow_calls.masked_linear, [3, 2])]
)
def test_only_terms_that_are_compiled_in_are_checked_for_themselves(op, checked_with):
    with automatic(op):
        for terms in (3, 2):
            with precision.fixed(terms):
                op(Values())
    assert [terms for name, terms, _ in CALLS if name == "check"] == checked_with


def test_a_sampler_is_checked_at_full_precision():
    with automatic(flow_calls.spike_slab_gibbs), precision.fixed(1):
        flow_calls.spike_slab_gibbs(Values())
    assert [terms for _, terms, _ in CALLS] == [3, 1]


@pytest.mark.parametrize("op", [flow_calls.spike_slab_gibbs, flow_calls.spike_slab_anneal])
def test_a_trial_makes_few_sweeps(monkeypatch, op):
    monkeypatch.setattr(trials, "_TRIALS", 1)
    with automatic(op, None, 2):
        op(Values(), steps=17)
    lengths = [x if isinstance(x, int) else len(x) - 1 for *_, (_, x) in CALLS]
    assert lengths == [2, 2, 16, 16, 16, 16, 17]


@each_op
def test_an_unchecked_kernel_is_not_captured(monkeypatch, op):
    monkeypatch.setattr(faults, "is_capturing", lambda device: True)
    with automatic(op), pytest.warns(RuntimeWarning, match="before capturing"):
        assert_identical(op(Values()), expected(op))
    assert CALLS == []


@each_op
def test_float64_and_empty_batches_reach_no_kernel(op):
    with automatic(op):
        op(Values(exact=True)), op(Values(rows=0))
    assert CALLS == []


def test_a_forced_family_runs_plain_torch_where_it_has_no_kernel(monkeypatch, capsys):
    family = Mock("made_inverse")
    monkeypatch.setattr(choice, "FAMILIES", {"triton": family, "cuda": choice.FAMILIES["cuda"]})
    with choice.force(dispatch.Dispatcher("triton", [family])):
        for op in flow_calls.ALL:
            assert_identical(op(Values()), expected(op))
    assert [name for name, *_ in CALLS] == ["check", "made_inverse"]
    assert main(["info"]) == 0
    line = next(x for x in capsys.readouterr().out.splitlines() if "has no kernel for" in x)
    assert "masked_linear" in line and "made_inverse" not in line


def test_info_checks_every_op(monkeypatch):
    checked = set()
    monkeypatch.setattr(Mock, "ops", dispatch.OPS)
    monkeypatch.setattr(
        choice, "FAMILIES", {"triton": Mock("any"), "cuda": choice.FAMILIES["cuda"]}
    )
    monkeypatch.setattr(dispatch, "passes", lambda variant, op, *_: checked.add(op))
    assert main(["info"]) == 0
    assert checked == set(dispatch.OPS) > {op.__name__ for op in flow_calls.ALL}
