"""What the real compilers make of the kernels."""

import json
import os
import sys
from pathlib import Path

import pytest
from native_tools import ROOT, require, run, unavailable
from null_driver import SHARED_BYTES
from resource_calls import calls
from resources import (
    ALL_CONFIGURATIONS,
    CAPABILITIES,
    CONFIGURATIONS,
    CUDA_KERNELS,
    SITE_CONFIGURATIONS,
)

pytestmark = pytest.mark.slow
each_gpu = pytest.mark.parametrize("capability", CAPABILITIES)

# The Makefile installs this beside the current release.
OLDEST = Path(sys.prefix, "triton-3.6")

ONE_FORM = "spike_slab", "masked_linear", "gated_affine", "made_inverse"
STREAMING = "replica_exchange", "uniforms", "bernoulli", "resample"
NO_PRODUCT = *STREAMING, "gated_affine", "made_inverse", "site_gather"

# What is compiled for a categorical layer, by whether Triton is the oldest, and by the GPU.
SITE_SHARES = {
    (False, 80): ["site_gibbs/narrow", "site_gather/gathering"],
    (False, 90): ["site_tempered_gibbs/annealing"],
    (True, 80): ["site_mean_field/square", "site_gather/gathering"],
    (True, 90): ["site_anneal/annealing"],
}
# The same for dReLU units, in both forms. Between them, the oldest compiles all their formulas.
DRELU_SHARES = {
    (False, 80): ["anneal/annealing/drelu_plain"],
    (False, 90): ["gibbs/paired/drelu_plain"],
    (True, 80): ["free_energy/square/drelu_full", "gradients/backward/drelu_full"],
    (True, 90): ["anneal/annealing/drelu_full"],
}


@pytest.fixture(params=["current", "3.6"])
def triton_path(request):
    if request.param == "3.6" and not OLDEST.exists():
        unavailable(f"{OLDEST} is not installed")
    return OLDEST if request.param == "3.6" else ""


def resources(*arguments, **variables):
    output = run(sys.executable, ROOT / "tools/resources.py", *arguments, **variables).stdout
    return list(map(json.loads, output.splitlines()))


def share_of(oldest, capability):
    """Return a quarter of the kernels, as compiling all four ways takes minutes.

    A configuration's two forms differ in both the Triton and the GPU that they are compiled for.
    Beyond the layered ops, only the form that asks most of the registers is compiled.
    """
    way = 2 * oldest + (capability == 90)
    forms = {way: "full", 3 - way: "plain"}
    share = [(name, forms[i % 4]) for i, name in enumerate(CONFIGURATIONS) if i % 4 in forms]
    # Only an H100 has room for two of its programs, so it is offered nowhere else.
    paired = [(name, "plain") for name in CONFIGURATIONS if name.endswith("/paired")]
    share = [x for x in share if not x[0].endswith("/paired")] + paired * (way % 2)
    return [(name, form) for name, form in share if form == "full" or not name.startswith(ONE_FORM)]


def assert_fit(share, triton_path, capability):
    rows = resources("triton", capability, "--only", *map("/".join, share), PYTHONPATH=triton_path)
    assert all(row["compiler"].startswith("Triton 3.6") == bool(triton_path) for row in rows)
    meant = "wgmma.mma_async.sync.aligned.m64" if capability == 90 else "mma.sync.aligned.m16n8k"
    for name, form in share:
        op, tile = ALL_CONFIGURATIONS[name]
        own = [row for row in rows if (f"{row['op']}/{row['tile']}", row["form"]) == (name, form)]
        products = [row for row in own if row["matrix_instructions"]]
        assert own and bool(products) == (not op.startswith(NO_PRODUCT)), name
        for row in own:
            # Before Hopper the operands of three planes are in registers too, so a few values wait
            # in local memory while the loop runs.
            crowded = capability == 80 and any(".s8.s8" in x for x in row["matrix_instructions"])
            assert row["local_bytes"] <= 128 * crowded and not row["spills_among_digits"], row
            assert row["shared_bytes"] <= tile.shared_bytes <= SHARED_BYTES[capability], row
        factors = ".f32.f16.f16" if name.endswith("halves") else ".f32.bf16.bf16"
        for row in products:
            # Halves in rows of odd length are not aligned for asynchronous copies.
            assert row["pipelined"] or name.endswith("/halves"), row
            each = row["matrix_instructions"]
            assert all(x.startswith(meant) and (factors in x or ".s8.s8" in x) for x in each), row
        if form == "plain" and op.removeprefix("site_") in ("gibbs", "anneal", "tempered_gibbs"):
            assert any(".s8.s8" in x for row in products for x in row["matrix_instructions"]), name


@each_gpu
def test_every_triton_tile_fits_and_uses_the_tensor_cores(triton_path, capability):
    oldest = bool(triton_path)
    with_sites = [(name, "plain") for name in SITE_SHARES[oldest, capability]]
    with_drelu = [name.rsplit("/", 1) for name in DRELU_SHARES[oldest, capability]]
    assert_fit([*share_of(oldest, capability), *with_sites, *with_drelu], triton_path, capability)


def launched(triton_path, *names):
    script = Path(__file__).with_name("launched_calls.py")
    path = os.pathsep.join(map(str, filter(None, [triton_path, ROOT, ROOT / "tools"])))
    outcomes = json.loads(run(sys.executable, script, *names, PYTHONPATH=path).stdout)
    assert outcomes.pop("version").startswith("3.6") == bool(triton_path)
    return outcomes


def test_tritons_launcher_agrees_with_each_kernel_unless_a_fault_is_planted(triton_path):
    outcomes = launched(triton_path, "gibbs", "free_energy", "stale_kernel", "narrow_step")
    assert outcomes["gibbs"] == 3 + 2 * 3 and outcomes["free_energy"] == 4 + 5
    assert outcomes["stale_kernel"] == "half_sweep was not launched as Triton launches it."
    assert outcomes["narrow_step"].startswith("half_sweep takes parameters of [8, 8, 4")


@pytest.mark.long
@each_gpu
def test_every_triton_tile_fits_with_categorical_layers(triton_path, capability):
    every = [(name, form) for name in SITE_CONFIGURATIONS for form in ("plain", "full")]
    assert_fit(every, triton_path, capability)


@pytest.mark.long
@each_gpu
def test_every_triton_tile_fits_with_drelu_units(triton_path, capability):
    every = [
        (name, form)
        for name, (op, tile) in ALL_CONFIGURATIONS.items()
        for form in calls(op, tile)
        if form.startswith("drelu") and (capability == 90 or not name.endswith("/paired"))
    ]
    assert_fit(every, triton_path, capability)


@each_gpu
def test_the_cuda_kernels_spill_nothing_and_use_the_tensor_cores(capability):
    require("nvcc")
    rows = {row["kernel"]: row for row in resources("cuda", capability)}
    assert rows.keys() == set(CUDA_KERNELS.values())
    for kernel, row in rows.items():
        assert row["local_bytes"] == 0, row
        if kernel.startswith(("sweeps", "tempered_sweeps", "energies")):
            of_terms = ["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"]
            of_bits = ["mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"]
            only_terms = kernel.startswith(("sweeps<mean_field", "energies"))
            meant = of_bits if "plain" in kernel else of_terms + of_bits * (not only_terms)
            assert row["matrix_instructions"] == meant


@pytest.mark.parametrize(
    "triton_path", ["current", pytest.param("3.6", marks=pytest.mark.long)], indirect=True
)
def test_the_stock_interpreter_takes_cpu_tensors(triton_path):
    """`fastrbm info` compares each kernel with the reference, here without the tests' patches."""
    command = sys.executable, "-m", "fastrbm", "info", "--json"
    report = json.loads(run(*command, PYTHONPATH=triton_path, TRITON_INTERPRET=1).stdout)
    assert report["backends"]["triton"].items() >= {"available": True, "switched_off": []}.items()
