"""The kernels of the flows and slabs: each shipped tile, the work that is saved, and the limits."""

from dataclasses import replace

import flow_calls
import pytest
import torch
from flow_calls import Values
from resources import TILE_NAMES
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, dispatch, verification
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.triton import tiles

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_passed", set())


@pytest.fixture
def simulated(device):
    if device.type == "cuda":
        pytest.skip("needs the interpreter or the emulation")


def on_tile(gpu_backend, tile):
    gpu_backend("triton")
    from fastrbm._backends.triton.calls import Kernels

    return gpu_backend("triton", Kernels(tile))


def agrees(backend, op, values, **options):
    with choice.force(backend):
        actual = op(replace(values), **options)
    with fastrbm.backend("reference"):
        exact = op(replace(values, exact=True), **options)
    error = max(2 * torch.finfo(values.dtype).eps, 1e-5)
    assert_close(actual, exact, rtol=error, atol=error, check_dtype=False)


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


@pytest.mark.parametrize(
    ("op", "tile"),
    [(op, x) for op in flow_calls.ALL for x in tiles.SHIPPED[op.__name__]],
    ids=lambda x: getattr(x, "__name__", None) or TILE_NAMES[x],
)
def test_each_triton_tile(gpu_backend, op, tile):
    dtype = {tiles.HALVES: torch.float16, tiles.LARGE_HALVES: torch.bfloat16}.get(tile)
    # A second tile of rows, and in the sweeps of the visibles or else of the hidden units.
    rows, sizes = tile.rows + 3, (tile.units + 6, tile.units + 2)
    if op is flow_calls.made_inverse:
        sizes = 3, tile.depth + 2, 5
    elif op is flow_calls.spike_slab_gibbs:
        rows, sizes = 3, (tile.units + 6, 5)
    elif op is flow_calls.spike_slab_anneal:
        sizes = 5, tile.units + 6
    options = {"steps": 1} if op is flow_calls.spike_slab_anneal else {}
    agrees(on_tile(gpu_backend, tile), op, Values(rows, sizes, dtype or torch.float32), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_batch_sums_the_gradients_in_parts(gpu_backend, monkeypatch, dtype):
    backend = gpu_backend("triton")
    monkeypatch.setattr("fastrbm._backends.triton.flows.FEWEST_ROWS_A_PART", 20)
    # Four parts of two tiles each, of which the last has no rows.
    agrees(backend, flow_calls.masked_linear_gradients, Values(83, dtype=dtype))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("strict", "tiles_needed"), [(False, 6), (True, 3)])
def test_empty_tiles_are_skipped(
    gpu_backend, simulated, monkeypatch, descending, strict, tiles_needed
):
    """The mask is 3 by 3 tiles, and a tile has one degree."""
    backend = on_tile(gpu_backend, tiles.Tile(16, 16, 16, warps=4, stages=1))
    from triton.runtime.interpreter import interpreter_builder

    products = counted(monkeypatch, interpreter_builder, "create_dot")
    degrees = (torch.arange(48) // 16).sort(descending=descending).values
    x, weight = (torch.ones(n, 48, dtype=torch.float16, requires_grad=True) for n in (2, 48))
    with choice.force(backend):
        y = ops.masked_linear(x, weight, in_degrees=degrees, out_degrees=degrees, strict=strict)
    assert len(products) == tiles_needed
    y.sum().backward()
    # The first column of tiles also gives the bias's gradient.
    for_bias = [0, 1, 2, 3][2 * descending + strict]
    assert len(products) == 3 * tiles_needed + for_bias


def test_a_layer_wider_than_one_look_at_its_degrees(gpu_backend):
    backend = on_tile(gpu_backend, tiles.Tile(16, 16, 128, warps=4, stages=1))
    degrees = torch.ones(1200, dtype=torch.int64)
    degrees[[900, 1199]] = 0
    x, weight = torch.arange(1200.0), torch.ones(1, 1200)
    with choice.force(backend):
        assert ops.masked_linear(x, weight, in_degrees=degrees, out_degrees=[0]) == 900 + 1199


@pytest.mark.parametrize(("setting", "bits"), [("highest", 24), ("high", 16), ("medium", 8)])
def test_a_masked_layer_is_as_precise_as_torch_is_told_to_be(gpu_backend, setting, bits):
    x, weight = torch.randn(64, 1), torch.randn(16, 1)
    torch.set_float32_matmul_precision(setting)
    try:
        with choice.force(gpu_backend("triton")):
            y = ops.masked_linear(x, weight, in_degrees=[0], out_degrees=[0] * 16)
    finally:
        torch.set_float32_matmul_precision("highest")
    error = (y / (x.double() * weight.T) - 1).abs().max()
    assert 2.0 ** (-bits - 3) < error < 2.0 ** (3 - bits)


def test_an_infinite_input_gives_infinite_outputs(gpu_backend):
    x, weight = torch.tensor([torch.inf, 0.1]), torch.tensor([[0.3, 0.7], [-0.3, 0.7]])
    with choice.force(gpu_backend("triton")):
        y = ops.masked_linear(x, weight, in_degrees=[0, 0], out_degrees=[0, 0])
    assert y.tolist() == [torch.inf, -torch.inf]


def test_a_sweep_is_two_launches(gpu_backend, monkeypatch):
    backend = gpu_backend("triton")
    from fastrbm._backends.triton.launch import Launch

    launches = counted(monkeypatch, Launch, "__call__")
    with choice.force(backend):
        flow_calls.spike_slab_anneal(Values(), steps=2)
    # The weight, the modulation and the start are packed first.
    assert len(launches) == 3 + 2 * 2


@pytest.mark.parametrize("sizes", [(784, 512, 512, 512), (1024, 1024, 1024, 1024)], ids=str)
def test_cuda_inverts_the_papers_networks(gpu_backend, monkeypatch, sizes):
    # The least shared memory of any GPU that it runs on.
    monkeypatch.setenv("EMULATED_GPU", f"8,84,{99 * 1024}")
    (weights, biases, degrees), n = flow_calls.made(Values(sizes=sizes)), sizes[0]
    y = torch.randn(2, n)
    with choice.force(gpu_backend("cuda")):
        x = ops.made_inverse(y, weights, biases, degrees=degrees).double()
    hidden, columns = x, torch.arange(n)
    # Strictness is a degree less.
    ends = zip([columns, *degrees], [*degrees, columns.repeat_interleave(2) - 1], strict=True)
    for weight, bias, (below, above) in zip(weights, biases, ends, strict=True):
        pairs = hidden @ (weight * (above[:, None] >= below)).double().T + bias
        hidden = pairs.relu()
    expected = torch.lerp(pairs[:, 0::2], y.double(), pairs[:, 1::2].sigmoid())
    assert_close(x, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "gpu", ["8,2,100000", "8,2,1000"], ids=["16 rows a block", "2 rows a block"]
)
def test_cuda_divides_the_rows_of_an_inverse(gpu_backend, monkeypatch, gpu):
    monkeypatch.setenv("EMULATED_GPU", gpu)
    agrees(gpu_backend("cuda"), flow_calls.made_inverse, Values(35, (7, 40, 21)), holds=True)


def automatic(gpu_backend):
    gpu_backend("cuda"), gpu_backend("triton")
    return dispatch.Dispatcher("gpu", choice._ANY_GPU_KERNEL.families, ReferenceBackend())


@pytest.mark.parametrize("op", flow_calls.ALL)
def test_of_equally_fast_rivals_the_choice_is_a_kernel(gpu_backend, simulated, monkeypatch, op):
    monkeypatch.setattr(dispatch, "_seconds", lambda *arguments: 1.0)
    agrees(backend := automatic(gpu_backend), op, Values())
    family = "cuda" if op is flow_calls.made_inverse else "triton"
    assert {(form[0], x.name) for (form, *_), x in backend.choices.items()} >= {
        (op.__name__, family)
    }


@pytest.mark.parametrize("sizes", [(2, 300), (2,) * 17], ids=["wide", "deep"])
def test_triton_inverts_what_does_not_fit_on_chip(gpu_backend, simulated, monkeypatch, sizes):
    monkeypatch.setenv("EMULATED_GPU", "9,132,2000")
    with choice.force(gpu_backend("cuda")), pytest.raises(RuntimeError, match="too large"):
        flow_calls.made_inverse(Values(sizes=sizes))
    agrees(backend := automatic(gpu_backend), flow_calls.made_inverse, Values(sizes=sizes))
    assert [x.name for x in backend.choices.values()] == ["triton"]
