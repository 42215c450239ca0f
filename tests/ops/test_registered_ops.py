"""``torch.ops.fastrbm`` called directly, without the checks of the public functions."""

import pytest
import torch
from oracle import key

from fastrbm.units.codes import SCALED, TENSOR

raw = torch.ops.fastrbm


BERNOULLI, GAUSSIAN = TENSOR, 1 + 2 * TENSOR


def arguments(name, batch=(4,), requires_grad=False):
    def floats(*shape):
        return (0.5 + torch.rand(shape) / 2).requires_grad_(requires_grad)

    if name == "replica_exchange":
        state, log_ratio = [floats(3, *batch, 5), torch.ones(3, *batch).int()], floats(2, *batch)
        return {"state": state, "log_ratio": log_ratio, "parity": torch.tensor(1), "key": key()}
    state, weights = [floats(*batch, 5), floats(*batch, 3)], [floats(5, 3)]
    parameters, codes = (
        [floats(5), floats(), floats(5), floats(*batch, 3)],
        [GAUSSIAN + TENSOR + SCALED, BERNOULLI],
    )
    if name == "energy":
        return {"batch": batch, "tensors": state + weights + parameters, "codes": codes}
    if name == "free_energy":
        tensors = state[:1] + weights + parameters
        return {"batch": batch, "tensors": tensors, "codes": codes, "with_means": requires_grad}
    sweep = {
        "batch": batch,
        "state": [state[0], None],
        "weights": weights,
        "parameters": parameters,
        "codes": codes,
        "clamp": [torch.rand(5) < 0.5, None],
        "key": key(),
    }
    if name == "mean_field":
        del sweep["key"]
    if name in ("gibbs", "mean_field"):
        return sweep | {"steps": 2}
    parameters += [floats(5), floats(5), floats(3)]
    codes += [GAUSSIAN, BERNOULLI]
    sweep["betas"] = torch.tensor([0.0, 0.5, 1.0])
    if name == "anneal":
        return sweep
    ladder = {"parity": torch.tensor(1), "headings": torch.ones(3, *batch).long(), "steps": 2}
    return sweep | ladder | {"batch": (3, *batch)}


def at(index, value):
    return lambda items: [*items[:index], value, *items[index + 1 :]]


ANY_OP = {
    "too small a batch": ("batch", lambda _: (3,)),
    "too large a batch": ("batch", lambda _: (4000,)),
    "no batch": ("batch", lambda _: ()),
    "a negative batch": ("batch", lambda _: (-4,)),
    "no codes": ("codes", lambda _: []),
    "too few codes": ("codes", lambda codes: codes[:-1]),
    "too many codes": ("codes", lambda codes: [*codes, 0]),
    "a code that wants more tensors": ("codes", at(1, GAUSSIAN + TENSOR + SCALED)),
}
SWEEP = {
    "no state": ("state", lambda _: []),
    "too few states": ("state", lambda state: state[:1]),
    "no even state": ("state", at(0, None)),
    "a narrow state": ("state", at(0, torch.zeros(4, 2))),
    "an empty state": ("state", at(0, torch.zeros(4, 0))),
    "a clamp on no state": ("clamp", at(1, torch.tensor(True))),
    "too few clamps": ("clamp", lambda _: []),
    "a narrow clamp": ("clamp", at(0, torch.ones(2, dtype=torch.bool))),
    "a float clamp": ("clamp", at(0, torch.ones(5))),
    "no weights": ("weights", lambda _: []),
    "too many weights": ("weights", lambda weights: weights * 2),
    "a vector of weights": ("weights", at(0, torch.ones(5))),
    "a stack of weights": ("weights", at(0, torch.ones(5, 3, 2))),
    "empty weights": ("weights", at(0, torch.ones(5, 0))),
    "integer weights": ("weights", at(0, torch.ones(5, 3).int())),
    "no parameters": ("parameters", lambda _: []),
    "a narrow mean": ("parameters", at(0, torch.ones(2))),
}
KEY = {
    "a short key": ("key", lambda key: key[:1]),
    "a long key": ("key", lambda key: key.repeat(2)),
    "a float key": ("key", torch.Tensor.float),
}
SCORE = {
    "no tensors": ("tensors", lambda _: []),
    "too few tensors": ("tensors", lambda tensors: tensors[:-1]),
    "tensors in reverse": ("tensors", lambda tensors: tensors[::-1]),
    "a narrow state": ("tensors", at(0, torch.zeros(4, 2))),
}
STEPS = {"no steps": ("steps", lambda _: 0), "negative steps": ("steps", lambda _: -1)}
BETAS = {
    "no betas": ("betas", lambda betas: betas[:0]),
    "one beta": ("betas", lambda betas: betas[:1]),
    "a scalar beta": ("betas", lambda betas: betas[0]),
    "a base of another kind": ("codes", lambda codes: [*codes[:2], BERNOULLI, GAUSSIAN]),
    "no base": ("codes", lambda codes: codes[:2]),
}
PARITY = {
    "an empty parity": ("parity", lambda parity: parity.new_empty(0)),
    "a narrow parity": ("parity", torch.Tensor.char),
}
LADDER = {
    "too few betas": ("betas", lambda betas: betas[1:]),
    "too many betas": ("betas", lambda _: torch.ones(9)),
    "too few headings": ("headings", lambda headings: headings[:, 1:]),
    "narrow headings": ("headings", torch.Tensor.char),
}
EXCHANGE = {
    "too few rungs": ("state", at(1, torch.zeros(2, 4))),
    "too few chains": ("state", at(0, torch.zeros(3, 2, 5))),
    "a scalar state": ("state", at(0, torch.zeros(()))),
    "too many ratios": ("log_ratio", lambda _: torch.zeros(2, 4000)),
    "a scalar ratio": ("log_ratio", lambda _: torch.zeros(())),
}
FAULTS = {
    "gibbs": ANY_OP | SWEEP | KEY | STEPS,
    "anneal": ANY_OP | SWEEP | KEY | BETAS,
    "tempered_gibbs": ANY_OP | SWEEP | KEY | STEPS | BETAS | PARITY | LADDER,
    "replica_exchange": KEY | PARITY | EXCHANGE,
    "mean_field": ANY_OP | SWEEP | STEPS,
    "energy": ANY_OP | SCORE,
    "free_energy": ANY_OP | SCORE,
}


@pytest.mark.parametrize(("batch", "requires_grad"), [((2, 4), True), ((), False)], ids=str)
@pytest.mark.parametrize("name", FAULTS)
def test_opcheck_passes(name, batch, requires_grad):
    given = tuple(arguments(name, batch, requires_grad).values())
    assert set(torch.library.opcheck(getattr(raw, name).default, given).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", FAULTS)
def test_inconsistent_arguments_raise(backend, name):
    op, given = getattr(raw, name), arguments(name)
    op(**given)
    for fault, (argument, spoil) in FAULTS[name].items():
        spoiled = given | {argument: spoil(given[argument])}
        with pytest.raises((ValueError, TypeError, IndexError, RuntimeError)):
            op(**spoiled)
            pytest.fail(f"{name} accepted {fault}")
    op(**given)
