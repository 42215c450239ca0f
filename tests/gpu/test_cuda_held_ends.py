"""Mean field in CUDA sums once over the columns that all rows hold at the ends of a layer."""

import op_calls
import oracle
import pytest
import torch
from oracle import random_model, random_state, widened
from torch.testing import assert_close

from fastrbm._backends import choice, cuda, dispatch, operands, verification

pytestmark = pytest.mark.kernels
CLOSE = {"rtol": 1e-5, "atol": 1e-5, "check_dtype": False}

# From a layer's columns to those that are held. With 200, the ends pass groups of 64 units.
MASKS = {
    "front": lambda i, n: i < 0.7 * n,
    "back": lambda i, n: i >= 0.3 * n,
    "both ends": lambda i, n: (i < 0.33 * n) | (i >= 0.6 * n),
    "whole groups": lambda i, n: (i < 64) | (i >= 128),
    "all but one": lambda i, n: i != n // 2,
    "middle": lambda i, n: (i > 0) & (i < n - 1),
    "all": lambda i, n: torch.tensor(True),
    "none": lambda i, n: i < 0,
    "by row": lambda i, n: (i < n * torch.tensor([[0.9], [0.35], [1.0]])) | (i >= 0.95 * n),
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_passed", set())


def clamp_of(mask, model):
    return [MASKS[mask](torch.arange(n), n) for n in model.sizes[:2]] + [None]


def assert_right(backend, state, model, clamp, steps=3):
    with choice.force(backend):
        means = op_calls.mean_field(state, model, clamp=clamp, steps=steps)
    expected = oracle.mean_field(widened(state), model.double(), clamp, steps)
    assert_close([x.flatten(1) for x in means], expected, **CLOSE)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("team", "shared_bytes"), [(1, 227 * 1024), (2, 80 * 1024)], ids=["alone", "team"]
)
def test_units_held_anywhere(gpu_backend, device, monkeypatch, mask, team, shared_bytes):
    if device.type == "cuda" and team > 1 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need compute capability 9.0")
    monkeypatch.setenv("EMULATED_GPU", f"9,132,{shared_bytes}")
    model = random_model("GSB", (200, 70, 3), scaled=True)
    state, clamp = random_state(model, 3, fractional=True), clamp_of(mask, model)
    if mask == "all":
        clamp[1] = None
    assert_right(gpu_backend("cuda", cuda.Kernels(team)), state, model, clamp)


def test_each_block_and_each_launch_keeps_its_own_sums(gpu_backend, monkeypatch):
    monkeypatch.setattr(cuda, "MOST_STEPS_A_LAUNCH", 3)
    model = random_model("BBB", (70, 5, 67))
    clamp = [torch.arange(70) < 65, None, torch.arange(67) > 60]
    state = random_state(model, 19, fractional=True)
    assert_right(gpu_backend("cuda", cuda.Kernels()), state, model, clamp, steps=5)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kinds", ["CGC", "SCB"])
def test_sites_held_anywhere(gpu_backend, kinds, mask):
    model = random_model(kinds, (130, 11, 3), scaled=True)
    state, clamp = random_state(model, 3, fractional=True), clamp_of(mask, model)
    if mask == "all":
        clamp[1] = None
    assert_right(gpu_backend("cuda"), state, model, clamp)


@pytest.mark.parametrize("kinds", ["BB", "CB"])
def test_later_steps_do_not_read_the_ends(gpu_backend, device, monkeypatch, kinds):
    """Ends that are only said to be held act on their neighbours as if they were."""
    model, columns = random_model(kinds, (200, 5)), torch.arange(200)
    state, held = random_state(model, 3), (columns < 64) | (columns >= 128)
    ends = torch.tensor([64, 72], device=device)
    monkeypatch.setattr(operands, "held_ends", lambda mask, _: None if mask is None else ends)
    with choice.force(gpu_backend("cuda")):
        hidden = op_calls.mean_field(state, model, clamp=[columns < 0, None], steps=3)[1]
    exact = widened(state), model.double()
    assert_close(hidden, oracle.mean_field(*exact, [held, None], 3)[1], **CLOSE)
    assert (hidden - oracle.mean_field(*exact, [None, None], 3)[1]).abs().max() > 1e-2
