"""Every shipped configuration of the kernels, and their limits, against float64."""

import op_calls
import oracle
import pytest
import torch
from op_calls import example
from oracle import assert_identical, key, random_model, random_state
from stand_ins import Ferry, moved
from sweep_check import assert_sweep
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, cuda, dispatch, verification
from fastrbm._backends.problem import Problem
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.triton import tiles
from fastrbm.units.bernoulli import Bernoulli

pytestmark = pytest.mark.kernels
each_family = pytest.mark.parametrize("name", ["triton", "cuda"])


def agrees(backend, op, state, model, **options):
    with choice.force(backend):
        actual = op(state, model, **options)
    exact = op([x.double() for x in state], model.double(), **options)
    assert_close(actual, exact, rtol=1e-5, atol=1e-4, check_dtype=False)


def gradients(state, model):
    tensors = [x.detach().requires_grad_() for x in (state[0], *model.tensors())]
    (energy,) = op_calls.free_energy(tensors[:1], model.holding(tensors[1:]))
    outer = torch.linspace(-1, 1, len(energy), dtype=energy.dtype)
    return torch.autograd.grad(energy, tensors, outer, materialize_grads=True)


OPS = {op.__name__: op for op in (*op_calls.LAYERED, gradients)}


@pytest.mark.parametrize("kinds", ["BB", "GBG"])
@pytest.mark.parametrize(
    ("op", "tile"), [(op, x) for op in OPS for x in tiles.SHIPPED[op]], ids=str
)
def test_each_triton_tile(gpu_backend, monkeypatch, op, tile, kinds):
    gpu_backend("triton")
    from fastrbm._backends.triton.calls import Kernels

    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    # Two tiles of rows in one form, and of units in the other.
    sizes, rows = ((9, 20), tile.rows + 3) if kinds == "BB" else ((5, tile.padding + 6, 3), 5)
    rows = -(-rows // 3) if op == "tempered_gibbs" else rows  # It has three rungs.
    model = random_model(kinds, sizes[: len(kinds)], scaled=kinds != "BB")
    if op == "gradients":
        model = oracle.Model(model.weights[:1], model.layers[:2])
    agrees(
        gpu_backend("triton", Kernels(tile)),
        OPS[op],
        random_state(model, rows, fractional=True),
        model,
    )


@pytest.mark.parametrize("shared_bytes", [227 * 1024, 56 * 1024], ids=["on chip", "streamed"])
@pytest.mark.parametrize("team", cuda.TEAMS)
def test_each_cuda_team(gpu_backend, device, monkeypatch, team, shared_bytes):
    if device.type == "cuda" and team > 1 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need compute capability 9.0")
    monkeypatch.setenv("EMULATED_GPU", f"9,132,{shared_bytes}")
    backend, model = gpu_backend("cuda", cuda.Kernels(team)), random_model("GBB", (150, 200, 5))
    for op in op_calls.LAYERED:
        rows = 6 if op is op_calls.tempered_gibbs else 19
        agrees(backend, op, random_state(model, rows, fractional=True), model)


@pytest.mark.parametrize(
    ("team", "groups", "kibibytes"), [(1, 1, 56), (2, 3, 120), (16, 2, 56), (4, 8, 227)]
)
def test_the_plain_cuda_kernels(gpu_backend, device, monkeypatch, team, groups, kibibytes):
    """The last layer has too few tiles for a team, and a small chip streams some of the weights."""
    if device.type == "cuda" and team > 1 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need compute capability 9.0")
    monkeypatch.setenv("EMULATED_GPU", f"9,132,{kibibytes * 1024}")
    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_passed", set())
    backend = gpu_backend("cuda", cuda.Kernels(team, groups, plain=True))
    for kinds, sizes in (("BB", (200, 7)), ("SBS", (150, 130, 5))):
        model = random_model(kinds, sizes)
        for op in (op_calls.gibbs, op_calls.anneal, op_calls.tempered_gibbs):
            rows = 6 if op is op_calls.tempered_gibbs else 19
            agrees(backend, op, random_state(model, rows), model)
            by_row = random_model(kinds, sizes, rows=(rows,))
            agrees(backend, op, random_state(by_row, rows), by_row)


@pytest.mark.parametrize(
    ("major", "rungs", "variant"),
    [(8, 16, (1, 1)), (8, 17, (1, 2)), (9, 40, (2, 3)), (9, 129, (2, 1, False))],
)
def test_a_team_owns_whole_ladders_where_it_can(
    gpu_backend, device, monkeypatch, major, rungs, variant
):
    if device.type == "cuda":
        pytest.skip("needs the emulation")
    monkeypatch.setenv("EMULATED_GPU", f"{major},132,{163 * 1024}")
    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_passed", set())
    backend, model = gpu_backend("cuda"), random_model("GB", (70, 5))
    state = random_state(model, 2)
    # The choice for a short ladder must not be kept for a longer one with about as many rows.
    agrees(backend, op_calls.tempered_gibbs, random_state(model, 11), model)
    agrees(backend, op_calls.tempered_gibbs, state, model, betas=torch.linspace(0, 1, rungs))
    assert list(backend.choices.values())[1] == cuda.Kernels(*variant)


@each_family
def test_mean_field_skips_only_the_tiles_that_are_wholly_held(gpu_backend, name):
    model = random_model("GB", (140, 5))
    held = (torch.arange(140) < 128).repeat(3, 1)
    held[2, 127] = False
    state = random_state(model, 3, fractional=True)
    agrees(gpu_backend(name), op_calls.mean_field, state, model, clamp=[held, None])


def test_before_hopper_a_block_works_alone(gpu_backend, device, monkeypatch):
    if device.type == "cuda":
        pytest.skip("needs the emulation")
    model = random_model("BB", (300, 200))
    state, chosen = random_state(model, 3), []
    for major in (8, 9):
        monkeypatch.setenv("EMULATED_GPU", f"{major},108,{163 * 1024}")
        agrees(backend := gpu_backend("cuda"), op_calls.gibbs, state, model)
        chosen += backend.choices.values()
    assert chosen == [cuda.Kernels(1, plain=True), cuda.Kernels(8, plain=True)]


@pytest.mark.parametrize(
    ("rows", "team", "groups"),
    [(112, 16, 1), (113, 16, 2), (896, 16, 8), (897, 8, 4), (1921, 4, 4)],
)
def test_the_likeliest_teams_all_run_at_once(gpu_backend, device, rows, team, groups):
    """The emulation's 132 processors hold 7 clusters of 16, 15 of 8, or 31 of 4."""
    if device.type == "cuda":
        pytest.skip("needs the emulation")
    gpu_backend("cuda")
    weight = torch.zeros(784, 500)
    layers = [Bernoulli(torch.zeros(size)) for size in weight.shape]
    problem = Problem([rows], [torch.zeros(rows, 784), None], [weight], layers, [None] * 2)
    likeliest = choice.FAMILIES["cuda"].variants("gibbs", problem, False)[0]
    assert likeliest == cuda.Kernels(team, groups, plain=True)


def test_a_team_is_offered_only_if_it_also_fits_the_model_that_checks_it(gpu_backend):
    gpu_backend("cuda")
    layers, weights = [Bernoulli(torch.zeros(2))] * 5, [torch.zeros(2, 2)] * 4
    problem = Problem([20_000], [torch.zeros(2)] * 5, weights, layers, [None] * 5)
    (kernels,) = choice.FAMILIES["cuda"].variants("mean_field", problem, False)
    assert kernels.groups > 1 and kernels.plan("mean_field", problem, [70, 37, 70, 37, 70]).fits


@pytest.mark.parametrize("op", op_calls.SWEEPS)
def test_a_long_cuda_call_is_the_same_in_several_launches(gpu_backend, monkeypatch, op):
    state, model = example("GBB", 5)
    options = {"betas": torch.linspace(0, 1, 6)} if op is op_calls.anneal else {"steps": 5}
    options["clamp"] = [torch.rand(size) < 0.3 for size in model.sizes]
    with choice.force(gpu_backend("cuda")):
        whole = op(state, model, **options)
        monkeypatch.setattr(cuda, "MOST_STEPS_A_LAUNCH", 2)
        assert_close(op(state, model, **options), whole, rtol=0, atol=1e-12)


@pytest.mark.parametrize("sizes", [(9000, 2), (2,) * 9], ids=["wide", "deep"])
def test_a_model_that_does_not_fit_on_chip_is_refused(gpu_backend, sizes):
    model = random_model("G" + "B" * (len(sizes) - 1), sizes)
    with choice.force(gpu_backend("cuda")), pytest.raises(RuntimeError, match="too large"):
        ops.gibbs(random_state(model, 2), *model)


@each_family
@pytest.mark.parametrize(("setting", "bits"), [("highest", 24), ("high", 16), ("medium", 8)])
def test_products_are_as_precise_as_torch_is_told_to_be(gpu_backend, name, setting, bits):
    weight, visible = torch.randn(1, 16), torch.randn(64, 1)
    layers = ops.Gaussian(0.0, 1.0), ops.Gaussian(0.0, 1e-30, scale=1e30)
    torch.set_float32_matmul_precision(setting)
    try:
        with choice.force(gpu_backend(name)):
            hidden = ops.gibbs([visible, None], [weight], layers)[1]
    finally:
        torch.set_float32_matmul_precision("highest")
    error = (hidden / (visible.double() * weight) - 1).abs().max()
    assert 2.0 ** (-bits - 3) < error < 2.0 ** (3 - bits)


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_lose_nothing_more(gpu_backend, name, dtype):
    model = random_model("BB", (70, 33), spread=0.3).map(lambda x: x.to(dtype))
    start = [x.to(dtype) for x in random_state(model, 20)]
    with choice.force(gpu_backend(name)):
        result = ops.gibbs(start, *model, key=key())
    assert result[0].dtype == dtype
    assert_sweep(start, result, model, key())


@each_family
@pytest.mark.parametrize("rows", [(3, 1, 1), (1, 4, 1), (3, 1, 2)], ids=str)
def test_parameters_broadcast_over_any_batch_axes(gpu_backend, name, rows):
    agrees(gpu_backend(name), op_calls.gibbs, *example("GB", 3, 4, 2, rows=rows))


@each_family
def test_offsets_beyond_32_bits_do_not_wrap(gpu_backend, device, name):
    state, model = example("BB", 3)
    state, model = [x.to(device) for x in state], model.map(lambda x: x.to(device))
    # Pages that are never touched take no memory.
    far = torch.empty(2**31 + 5, dtype=torch.bool, device=device).as_strided((3, 5), (2**30, 1))
    near = torch.rand(3, 5, device=device) < 0.5
    backend = gpu_backend(name)
    with choice.force(backend) if device.type == "cpu" else fastrbm.backend(name):
        assert_identical(
            *(op_calls.gibbs(state, model, clamp=[x, None]) for x in (far.copy_(near), near))
        )


def test_a_stray_load_in_the_interpreter_is_caught(gpu_backend, device):
    if device.type == "cuda":
        pytest.skip("needs the interpreter")
    gpu_backend("triton")
    from fastrbm._backends.operands import ABSENT, Operand
    from fastrbm._backends.triton.kernels.packing import pack_matrix
    from fastrbm._backends.triton.kernels.terms import Planes

    planes = Planes(torch.empty(1, 16, 16, dtype=torch.bfloat16), torch.zeros(1).int(), 256, 16, 1)
    rest = Operand(torch.ones(3, 4), 1, 4), ABSENT, ABSENT, planes, 1, 16, 16
    pack_matrix[(1,)](3, 4, 1, *rest)
    with pytest.raises(Exception, match="load is out of bounds"):
        pack_matrix[(1,)](4, 4, 1, *rest)


def test_the_ferry_to_a_device_keeps_layouts_results_and_errors(gpu_backend, device):
    """It is what takes the op tests to a real GPU."""
    state, model = example("GB", 4)
    state[0] = state[0].T.contiguous().T[1:]
    assert moved(state[0], device).stride() == state[0].stride()
    ferry = Ferry(ReferenceBackend(), device)
    agrees(ferry, op_calls.anneal, [state[0], state[1][1:]], model)
    model.layers[0].variance[2] = 0
    with choice.force(ferry), pytest.raises(ValueError, match=r"layers\[0\].variance .* at \[2\]"):
        ops.gibbs([state[0], None], *model)
