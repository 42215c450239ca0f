"""The checks that are skipped for a known signature could not have said anything new."""

import op_calls
import pytest
import torch
from op_calls import example
from oracle import assert_identical, key, random_model, random_state

from fastrbm import ops
from fastrbm.ops import _checks, _signatures


def gibbs(state, model):
    return ops.gibbs(state, *model, key=key())


OPS = [gibbs, op_calls.mean_field, *op_calls.ENERGIES]


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    monkeypatch.setattr(_signatures, "_passed", {})


def outcome(op, state, model, **options):
    try:
        return op(state, model, **options)
    except (TypeError, ValueError) as error:
        return repr(error)


def assert_as_if_first(op, state, model, **options):
    later = outcome(op, state, model, **options)
    _signatures._passed.clear()
    first = outcome(op, state, model, **options)
    if isinstance(first, str):
        assert later == first
    else:
        assert_identical(later, first)


@pytest.mark.parametrize("batch", [(), (4,), (2, 3)], ids=str)
@pytest.mark.parametrize("kinds", ["GB", "SG", "BGB", "CB"])
@pytest.mark.parametrize("op", OPS)
def test_other_values_of_a_known_signature_skip_the_checks(op, kinds, batch, monkeypatch):
    state, model = example(kinds, *batch)
    expected = op(state, model)
    _signatures._passed.clear()
    op(*example(kinds, *batch))
    monkeypatch.setattr(_checks.Arguments, "__init__", None)
    assert_identical(op(state, model), expected)


CHANGES = {
    "dtype": torch.Tensor.double,
    "bool": torch.Tensor.bool,
    "device": lambda x: x.to("meta"),
    "layout": torch.Tensor.to_sparse,
    "nested": lambda x: torch.nested.nested_tensor([x], layout=torch.jagged),
    "width": lambda x: x[..., :2],
    "batch": lambda x: torch.stack([x, x]),
    "array": torch.Tensor.numpy,
    "number": lambda x: 0.5,
    "absent": lambda x: None,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("op", OPS)
def test_a_change_to_any_tensor_is_checked_again(op, change):
    state, model = example("BG", 4)
    lower, upper = model.layers
    calls = [
        ([change(state[0]), state[1]], model),
        ([state[0], change(state[1])], model),
        (state, model._replace(weights=[change(model.weights[0])])),
        *(
            (state, model._replace(layers=[lower, upper.replace(**{name: change(x)})]))
            for name, x in vars(upper).items()
        ),
    ]
    for call in calls:
        op(state, model)
        assert_as_if_first(op, *call)


@pytest.mark.parametrize("op", OPS)
def test_a_change_of_kind_or_container_is_checked_again(op):
    model = random_model("BB", (4, 4))
    state = random_state(model, 4)
    spins = [ops.Spin(x.bias) for x in model.layers]
    for call in [
        (state, model._replace(layers=spins)),
        (torch.stack(list(state)), model),
        ([*state, model.weights[0]], model._replace(weights=model.weights * 2)),
    ]:
        op(state, model)
        assert_as_if_first(op, *call)


@pytest.mark.parametrize(
    "change",
    [*CHANGES.values(), lambda x: x.T, lambda x: x[:1], torch.Tensor.flatten],
    ids=[*CHANGES, "other sites", "one site", "flat"],
)
@pytest.mark.parametrize("op", OPS)
def test_a_change_to_a_categorical_bias_is_checked_again(op, change):
    state, model = example("CB", 4)
    sites, upper = model.layers
    for _ in range(2):
        op(state, model)
    changed = model._replace(layers=[ops.Categorical(change(sites.bias)), upper])
    outcome(op, state, changed)
    assert_as_if_first(op, state, changed)


def test_a_change_of_clamp_is_checked_again():
    (state, model), held = example("BB", 4), torch.arange(5) < 2
    for clamp in (None, [held.float(), None], [None, held], [held], [held.expand(2, 1, 5), None]):
        op_calls.gibbs(state, model, clamp=[held, None])
        assert_as_if_first(op_calls.gibbs, state, model, clamp=clamp)


def test_what_autocast_allowed_is_refused_outside_it():
    state, model = example("BB", 4)
    state = [x.bfloat16() for x in state]
    with torch.autocast("cpu"):
        op_calls.gibbs(state, model)
    with pytest.raises(TypeError, match="has dtype"):
        op_calls.gibbs(state, model)


def test_ever_new_shapes_take_bounded_memory():
    for rows in range(_signatures._MOST_SIGNATURES + 5):
        op_calls.energy(*example("BB", rows))
    assert 0 < len(_signatures._passed) <= _signatures._MOST_SIGNATURES
