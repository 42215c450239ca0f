"""Checking, choosing and switching off kernels, with the reference standing in for them."""

import math
import warnings
from dataclasses import dataclass, replace

import op_calls
import pytest
import torch
from op_calls import example
from oracle import assert_identical, key

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, dispatch, faults, trials, winners
from fastrbm._backends.reference import ReferenceBackend
from fastrbm.cli import main

pytestmark = pytest.mark.filterwarnings("error:fastrbm has switched off")
CALLS, TRIAL = [], dispatch._seconds


@dataclass(frozen=True)
class Mock:
    name: str = "triton"
    flaw: str = "none"
    seconds: float = 1.0

    def __getattr__(self, op):
        def run(problem, *arguments):
            swaps = op == "replica_exchange"
            small = problem.state[0].shape[:2] == (5, 14) if swaps else problem.rows == 70
            CALLS.append((self, "check" if small else op))
            if self.flaw == "crashes" or (self.flaw == "fails at full size" and not small):
                raise dispatch.KernelError("first line\nno such instruction")
            if self.flaw == "runs out of memory" and not small:
                raise torch.OutOfMemoryError("full")
            if swaps:
                parity = problem.parity + (self.flaw == "tries the other pairs")
                return ReferenceBackend().replica_exchange(problem._replace(parity=parity))
            weights = {
                "rounds its weights": [x.bfloat16().float() for x in problem.weights],
                "gives NaN": [x * math.nan for x in problem.weights],
            }.get(self.flaw, problem.weights)
            return getattr(ReferenceBackend(), op)(replace(problem, weights=weights), *arguments)

        return run


class MockFamily:
    ops = dispatch.OPS

    def __init__(self, *variants, unrivalled=False):
        self.name, self.offered, self.unrivalled = variants[0].name, variants, unrivalled

    def why_off(self):
        return None

    def refusal(self, device):
        return None

    def variants(self, op, problem, forced):
        return self.offered

    def is_unrivalled(self, op, problem):
        return self.unrivalled


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(dispatch, "switched_off", {})
    monkeypatch.setattr(dispatch, "_passed", set())
    monkeypatch.setattr(dispatch, "_seconds", lambda variant, *_: getattr(variant, "seconds", 9.0))
    CALLS.clear()


def automatic(*families):
    return choice.force(dispatch.Dispatcher("gpu", families, ReferenceBackend()))


def with_gradient(state, model):
    weight = model.weights[0].clone().requires_grad_()
    (energy,) = op_calls.free_energy(state, model._replace(weights=[weight]))
    return list(torch.autograd.grad(energy.sum(), weight))


def replica_exchange(state, model):
    return ops.replica_exchange(state, torch.zeros(len(state[0]) - 1), parity=0, key=key())


def expected(op, *given):
    with fastrbm.backend("reference"):
        return op(*given)


@pytest.mark.parametrize("op", [*op_calls.LAYERED, replica_exchange])
def test_a_good_kernel_is_checked_once_and_then_used(op):
    given = example("GB", 4)
    with automatic(MockFamily(Mock())):
        for _ in range(2):
            assert_identical(op(*given), expected(op, *given))
    assert [call for _, call in CALLS] == ["check", op.__name__, op.__name__]


@pytest.mark.parametrize(
    "flaw", ["rounds its weights", "gives NaN", "crashes", "fails at full size"]
)
@pytest.mark.parametrize("kinds", ["BB", "GB"])
@pytest.mark.parametrize("op", op_calls.LAYERED)
def test_a_bad_kernel_is_switched_off_with_one_warning(op, kinds, flaw):
    given, family = example(kinds, 4), MockFamily(Mock(flaw=flaw), Mock(flaw=flaw, seconds=2))
    with (
        automatic(family),
        pytest.warns(RuntimeWarning, match=f"triton {op.__name__} kernel") as warned,
    ):
        for _ in range(2):
            assert_identical(op(*given), expected(op, *given))
        op(*example("BG", 9))
    assert len(warned) == 1


@pytest.mark.parametrize("flaw", ["tries the other pairs", "crashes", "fails at full size"])
def test_a_bad_exchange_kernel_is_switched_off(flaw):
    given = example("GB", 4)
    with (
        automatic(MockFamily(Mock(flaw=flaw))),
        pytest.warns(RuntimeWarning, match="triton replica_exchange kernel"),
    ):
        assert_identical(replica_exchange(*given), expected(replica_exchange, *given))


@pytest.mark.parametrize("tally", ["accepted", "headings", "round_trips"])
def test_a_tempering_kernel_that_only_miscounts_is_switched_off(tally):
    @dataclass(frozen=True)
    class Forgetful(Mock):
        def tempered_gibbs(self, *arguments):
            result = ReferenceBackend().tempered_gibbs(*arguments)
            getattr(result, tally).zero_()
            return result

    with automatic(MockFamily(Forgetful())), pytest.warns(RuntimeWarning, match="chains differ"):
        op_calls.tempered_gibbs(*example("BB", 4))


@pytest.mark.parametrize("op", [op_calls.gibbs, op_calls.tempered_gibbs, op_calls.mean_field])
def test_a_trial_makes_few_sweeps(monkeypatch, op):
    lengths = []

    @dataclass(frozen=True)
    class Counted(Mock):
        def __getattr__(self, name):
            def run(problem, *arguments):
                lengths.append(arguments[-1])
                return getattr(ReferenceBackend(), name)(problem, *arguments)

            return run

    def seconds(variant, *call):
        """The clock must not choose, as in mean field the reference competes with its copies."""
        TRIAL(variant, *call)
        return getattr(variant, "seconds", 9.0)

    monkeypatch.setattr(dispatch, "_seconds", seconds)
    monkeypatch.setattr(trials, "_TRIALS", 1)
    with automatic(MockFamily(Counted(), Counted(seconds=2))):
        op(*example("BB", 4), steps=17)
    assert lengths == [2, 2, 16, 16, 16, 16, 17]


def test_a_bad_backward_kernel_is_switched_off_by_itself():
    @dataclass(frozen=True)
    class Doubled(Mock):
        def gradients(self, *arguments):
            return [2 * x for x in ReferenceBackend().gradients(*arguments)]

    given = example("GB", 4)
    with automatic(MockFamily(Doubled())), pytest.warns(RuntimeWarning, match="gradients kernel"):
        assert_identical(with_gradient(*given), expected(with_gradient, *given))
    assert [op for _, op, _ in dispatch.switched_off] == ["gradients"]


def test_the_next_family_takes_over():
    with (
        automatic(MockFamily(Mock("cuda", "crashes")), MockFamily(Mock())),
        pytest.warns(RuntimeWarning),
    ):
        op_calls.gibbs(*example("BB", 4))
    assert CALLS[-1] == (Mock(), "gibbs")


@pytest.mark.parametrize("when", ["checked", "timed", "used"])
def test_nothing_takes_over_after_a_fault_that_ends_the_context(monkeypatch, when):
    faulted = []

    def wait(device):
        if faulted:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nA hint.")

    @dataclass(frozen=True)
    class Straying(Mock):
        def gibbs(self, problem, *arguments):
            if when == "checked" or problem.rows != 70:
                faulted.append(True)
            # Only a later launch or a wait can find the fault.
            if faulted and when == "used":
                raise dispatch.KernelError("launching a kernel failed")
            return ReferenceBackend().gibbs(problem, *arguments)

    monkeypatch.setattr(faults, "wait", wait)
    if when == "timed":
        monkeypatch.setattr(dispatch, "_seconds", TRIAL)
    told = r"cuda gibbs kernel, .*Straying.*illegal memory access was encountered\. .*Restart"
    with (
        automatic(MockFamily(Straying("cuda")), MockFamily(Mock(seconds=2))),
        pytest.raises(dispatch.DeviceLostError, match=told),
    ):
        op_calls.gibbs(*example("BB", 4))
    assert not dispatch.switched_off and (Mock(seconds=2), "gibbs") not in CALLS


def test_a_fault_from_before_the_check_is_not_laid_to_a_kernel(monkeypatch):
    def wait(device):
        raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr(faults, "wait", wait)
    with automatic(MockFamily(Mock())), pytest.raises(RuntimeError, match=r"^device-side assert"):
        op_calls.gibbs(*example("BB", 4))
    assert not dispatch.switched_off


def test_a_steady_call_is_not_outlined_again_but_another_form_is(monkeypatch):
    outlined, outline = [], dispatch.outline
    monkeypatch.setattr(dispatch, "outline", lambda x: outlined.append(x) or outline(x))
    state, model = example("BB", 4)
    plain = [ops.Bernoulli(x.bias) for x in model.layers]
    with automatic(MockFamily(Mock())):
        for given, options in [
            ((state, model), {}),
            ((state, model), {"clamp": [state[0] > 0, None]}),
            ((state, model._replace(layers=plain)), {}),
            ((state, model.map(torch.Tensor.bfloat16)), {}),
            (example("SB", 4), {}),
        ]:
            CALLS.clear()
            op_calls.gibbs(*given, **options)
            outlined.clear()
            op_calls.gibbs(*given, **options)
            assert not outlined and [call for _, call in CALLS] == ["check", "gibbs", "gibbs"]


def test_a_good_variant_outlives_a_bad_one_of_its_family():
    with automatic(MockFamily(Mock(flaw="crashes"), Mock())), pytest.warns(RuntimeWarning):
        op_calls.gibbs(*example("BB", 4))
    assert CALLS[-1] == (Mock(), "gibbs")


def test_a_rival_that_runs_out_of_memory_in_its_trial_only_loses(monkeypatch):
    monkeypatch.setattr(dispatch, "_seconds", TRIAL)
    with automatic(MockFamily(Mock(flaw="runs out of memory"), Mock())):
        op_calls.gibbs(*example("BB", 4))
    assert CALLS[-1] == (Mock(), "gibbs") and not dispatch.switched_off


def test_running_out_of_memory_is_no_fault_of_a_kernel():
    with (
        automatic(MockFamily(Mock(flaw="runs out of memory"))),
        pytest.raises(torch.OutOfMemoryError),
    ):
        op_calls.gibbs(*example("BB", 4))
    assert not dispatch.switched_off


def test_a_forced_kernel_that_is_off_raises_and_shows_in_info(monkeypatch, capsys):
    family = MockFamily(Mock(flaw="crashes"))
    monkeypatch.setitem(choice.FAMILIES, "triton", family)
    monkeypatch.setitem(choice._BACKENDS, "triton", dispatch.Dispatcher("triton", [family]))
    assert main(["info"]) == 0
    assert "gibbs on cpu is off: Mock(" in capsys.readouterr().out
    with (
        fastrbm.backend("triton"),
        pytest.raises(RuntimeError, match=r"switched off.*no such instr"),
    ):
        op_calls.gibbs(*example("BB", 4))


@pytest.mark.parametrize(
    ("unrivalled", "deterministic", "seconds"),
    [(False, False, 1), (True, False, 2), (False, True, 3)],
)
def test_the_fastest_wins_unless_a_rule_decides(unrivalled, deterministic, seconds):
    first = MockFamily(Mock("cuda", seconds=3), Mock("cuda", seconds=2), unrivalled=unrivalled)
    torch.use_deterministic_algorithms(deterministic)
    try:
        with automatic(first, MockFamily(Mock(seconds=1))):
            op_calls.gibbs(*example("BB", 4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert CALLS[-1][0].seconds == seconds


@pytest.fixture
def process(monkeypatch, tmp_path):
    """Give a function that makes a call as a new process would, and returns what it ran."""
    monkeypatch.setenv("FASTRBM_CACHE", str(tmp_path / "kept"))

    def run(seconds, gpu="H100", rows=4, op=op_calls.gibbs):
        monkeypatch.setattr(winners, "_gpu", lambda _: gpu)
        monkeypatch.setattr(dispatch, "_seconds", lambda x, *_: seconds(x.name))
        monkeypatch.setattr(dispatch, "_passed", set())
        CALLS.clear()
        with automatic(MockFamily(Mock("cuda")), MockFamily(Mock("triton"))):
            op(*example("BB", rows))
        return {variant.name for variant, _ in CALLS}, CALLS[-1][0].name if CALLS else None

    return run


def won_by(winner):
    return lambda name: 1 if name == winner else 2


def test_a_later_process_checks_the_winner_alone_and_times_nothing(process):
    assert process(won_by("triton")) == ({"cuda", "triton"}, "triton")
    assert process(pytest.fail) == ({"triton"}, "triton") and CALLS[0][1] == "check"
    assert process(won_by("cuda"), gpu="A100")[1] == process(won_by("cuda"), rows=40)[1] == "cuda"
    process(won_by("reference"), op=op_calls.free_energy)
    assert process(pytest.fail, op=op_calls.free_energy) == (set(), None)


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"reference"])
def test_a_damaged_record_brings_a_new_trial(process, tmp_path, content):
    process(won_by("triton"))
    (path,) = (tmp_path / "kept").iterdir()
    path.write_bytes(content)
    assert process(won_by("cuda"))[1] == process(pytest.fail)[1] == "cuda"


def test_no_winner_is_kept_of_an_unfair_trial_or_where_nothing_can_be_written(process, tmp_path):
    def short_of_memory(name):
        if name == "cuda":
            raise torch.OutOfMemoryError("full")
        return 1

    assert process(short_of_memory)[1] == "triton" and not [*tmp_path.iterdir()]
    (tmp_path / "kept").touch()
    assert [process(won_by(x))[1] for x in ("triton", "cuda")] == ["triton", "cuda"]


def test_nothing_is_checked_or_timed_during_a_capture(monkeypatch):
    given, family = example("BB", 4), MockFamily(Mock(seconds=2), Mock(seconds=1))
    with automatic(family), monkeypatch.context() as patch:
        patch.setattr(faults, "is_capturing", lambda device: True)
        with pytest.warns(RuntimeWarning, match="before capturing"):
            assert_identical(op_calls.gibbs(*given), expected(op_calls.gibbs, *given))
        assert CALLS == []
        with (
            choice.force(dispatch.Dispatcher("triton", [family])),
            pytest.raises(RuntimeError, match="before capturing"),
        ):
            op_calls.gibbs(*given)
        patch.undo()
        op_calls.gibbs(*given)
    assert CALLS[-1] == (Mock(seconds=1), "gibbs")


def test_the_check_leaves_the_random_stream_alone():
    given, before = example("BB", 4), torch.get_rng_state()
    with automatic(MockFamily(Mock())):
        op_calls.gibbs(*given)
    assert_identical(torch.get_rng_state(), before)


@pytest.mark.parametrize(("setting", "terms"), [("highest", 3), ("high", 2), ("medium", 1)])
def test_the_terms_follow_torchs_matmul_precision(setting, terms):
    torch.set_float32_matmul_precision(setting)
    try:
        with warnings.catch_warnings(action="error"):
            assert dispatch.allowed_terms() == terms
    finally:
        torch.set_float32_matmul_precision("highest")
