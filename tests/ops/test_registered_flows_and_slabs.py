"""The flow and spike-and-slab ops of ``torch.ops.fastrbm``, called directly."""

import pytest
import torch
from oracle import key
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastrbm._backends.choice import force

raw = torch.ops.fastrbm


def arguments(name, requires_grad=False):
    def floats(*shape):
        # Transposed, as the results must be contiguous all the same.
        return (0.1 + torch.rand(shape[::-1]) / 4).t().requires_grad_(requires_grad)

    if name == "product":
        return {"left": floats(4, 5), "right": floats(5, 3)}
    if name.startswith("masked_linear"):
        layer = {"x": floats(4, 5), "weight": floats(3, 5), "bias": floats(3)}
        layer |= {"in_degrees": torch.arange(5), "out_degrees": torch.tensor([4, 1, 2])}
        more = {"output": floats(4, 3), "grad": floats(4, 3), "needed": [True, False, True]}
        return layer | {"strict": True, "activation": 2} | (more if "gradients" in name else {})
    if name.startswith("gated_affine"):
        step = {"x": floats(4, 5), "shift": floats(4, 5), "gate_logit": floats(4, 5)}
        more = {"grad_y": floats(4, 5), "grad_log_det": floats(4)}
        return step | {"inverse": True} | (more if "gradients" in name else {})
    if name == "made_inverse":
        network = {"weights": [floats(5, 3), floats(6, 5)], "biases": [floats(5), floats(6)]}
        return {"y": floats(4, 3), **network, "degrees": [torch.arange(5) % 3], "activation": 1}
    model = {"batch": (4,), "visible": floats(4, 5), "weight": floats(5, 3)}
    model |= {"precision": floats(5), "spike_bias": floats(4, 3), "slab_mean": floats(3)}
    model |= {"modulation": floats(5, 3), "clamp": None, "beta": None, "key": key()}
    if name == "spike_slab_anneal":
        return model | {"betas": torch.tensor([0.0, 1.0])}
    return model | {"clamp": torch.arange(5) < 2, "beta": floats(4, 1), "steps": 2}


ACTIVATION = [{"activation": -1}, {"activation": 5}]
MODEL = [
    {"batch": (3,)},
    {"batch": ()},
    {"batch": (-4, 4)},
    {"visible": torch.ones(4, 1)},
    {"spike_bias": torch.ones(4, 1)},
    {"precision": torch.ones(5, 3), "slab_mean": torch.ones(())},
]
OTHER_FAULTS = {
    "masked_linear": ACTIVATION,
    "masked_linear_gradients": [*ACTIVATION, {"needed": [True]}],
    "gated_affine": [dict.fromkeys(["x", "shift", "gate_logit"], torch.ones(4, 5).half())],
    "gated_affine_gradients": [],
    "made_inverse": [
        *ACTIVATION,
        {"degrees": []},
        {"biases": [torch.ones(5)]},
        {"weights": [], "biases": [], "degrees": []},
        {"weights": [torch.ones(5, 3)], "biases": [torch.ones(5)], "degrees": []},
    ],
    "spike_slab_gibbs": [*MODEL, {"steps": 0}, {"beta": torch.ones(4, 3)}],
    "spike_slab_anneal": [*MODEL, {"clamp": torch.tensor(True)}, {"beta": torch.ones(1)}],
}
SPOILERS = {
    "another dtype": lambda x: x.double() if x.dtype != torch.int64 else x.int(),
    "a short last axis": lambda x: x[..., :-1],
    "two more axes": lambda x: x[None, None],
    "no axes": lambda x: x.flatten()[0],
}
# These still broadcast.
HARMLESS = {("clamp", "no axes")}


def faults(name):
    given = arguments(name)
    for change in OTHER_FAULTS[name]:
        yield change, given | change
    for argument, value in given.items():
        leaves, form = tree_flatten(value)
        for index, x in enumerate(leaves):
            for fault, spoil in SPOILERS.items():
                if torch.is_tensor(x) and (argument, fault) not in HARMLESS:
                    spoiled = [*leaves[:index], spoil(x), *leaves[index + 1 :]]
                    yield (argument, fault), given | {argument: tree_unflatten(spoiled, form)}


@pytest.mark.parametrize("name", [*OTHER_FAULTS, "product"])
def test_opcheck_passes(name):
    given = tuple(arguments(name, requires_grad="gradients" not in name).values())
    assert set(torch.library.opcheck(getattr(raw, name).default, given).values()) == {"SUCCESS"}


class Unreachable:
    def __getattr__(self, name):
        raise AssertionError("the call reached the backend")


@pytest.mark.parametrize("name", OTHER_FAULTS)
def test_inconsistent_arguments_never_reach_a_backend(name):
    op, accepted = getattr(raw, name), []
    op(**arguments(name))
    for fault, given in faults(name):
        try:
            with force(Unreachable()):
                op(**given)
        except Exception as error:
            if not (isinstance(error, ValueError) and "do not fit together" in str(error)):
                accepted.append((fault, error))
    assert accepted == []
