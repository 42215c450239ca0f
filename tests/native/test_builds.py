"""Builds check.cpp with each compiler, sanitizer and architecture, and runs it."""

import shutil

import pytest
from engine_builds import HOST, READS_FEATURES, RECIPES, in_parallel, runs_here, shared_build
from native_tools import HERE, require, run, unavailable

pytestmark = pytest.mark.slow

# For altered copies of the code: they compile in a third of the time, and run about as fast.
QUICKLY = "-O1"


def fixture_of(name):
    @pytest.fixture(scope="module", name=name)
    def build(tmp_path_factory):
        return shared_build(tmp_path_factory, name)

    return build


_gcc, _clang, _asan, _tsan, _aarch64 = map(fixture_of, RECIPES)


@pytest.fixture
def build(request):
    return request.getfixturevalue(request.param)


def for_builds(*names):
    builds = [pytest.param(x, marks=pytest.mark.long) if x == "clang" else x for x in names]
    return pytest.mark.parametrize("build", builds, indirect=True)


@for_builds("gcc", "clang", "asan")
def test_every_instruction_set_passes_every_check(build):
    build.assert_passes()


def test_neon_passes_every_check(aarch64):
    aarch64.assert_passes("neon")


@pytest.mark.long
def test_threads_do_not_race(tsan):
    # The other checks run on one thread.
    layered, flows = {"runtime", "poll", "bad_values"}, {"masked", "gated", "inverse"}
    tsan.assert_passes(checks={*layered, *flows, "slabs", "outer", "jumps"})


@pytest.mark.skipif(not READS_FEATURES, reason="reads x86 /proc/cpuinfo")
def test_dispatch_agrees_with_the_flags_of_each_build(gcc):
    assert gcc.instruction_sets() == {name for name, x in gcc.kernels.items() if runs_here(x)}


@pytest.mark.skipif(HOST != "x86_64", reason="AVX2 is for x86")
def test_the_avx512_layout_passes_with_only_avx2(gcc, tmp_path):
    if "avx2" not in gcc.instruction_sets():
        unavailable("this processor has no AVX2")
    if "avx512" in gcc.instruction_sets():
        pytest.skip("the AVX-512 kernels themselves are checked on this processor")
    flags = "-UFASTRBM_VECTOR_BYTES", "-DFASTRBM_VECTOR_BYTES=64"
    assert flags[1] in gcc.kernels["avx512"]
    wide = gcc.compile("avx2", shutil.copytree(gcc.source, tmp_path / "csrc"), *flags, QUICKLY)
    gcc.assert_passes("avx2", program=gcc.link(tmp_path, {"avx2": wide}))


@for_builds("gcc", "clang", "aarch64")
def test_vector_functions_are_accurate(build):
    def errors(name):
        program = build.directory / f"functions_{name}"
        flags = [*build.kernels[name], f"-DFASTRBM_ISA={name}", "-I", build.source]
        run(*build.compiler, *flags, HERE / "functions.cpp", "-o", program)
        return run(*build.launcher, program, check=False)

    results = in_parallel(errors, build.instruction_sets())
    assert {result.returncode for result in results} == {0}, [r.stdout for r in results]


@for_builds("gcc", "clang", "aarch64")
def test_kernels_export_only_their_table(build):
    """The linker could hand any other symbol to a processor that cannot run its instructions."""
    require("nm")
    for name in build.kernels:
        listing = run("nm", "--demangle", "--extern-only", "--defined-only", build.objects[name])
        symbols = [line.split(maxsplit=2)[2] for line in listing.stdout.splitlines()]
        assert symbols == [f"fastrbm::cpu::{name}::kKernels"]


def planted(build, directory, path, old, new, unit):
    """Link the program with ``unit`` compiled from a copy of the source that has a fault."""
    source = shutil.copytree(build.source, directory / "csrc")
    text = (source / path).read_text()
    assert old in text, f"{path} no longer has {old!r}: plant another fault"
    (source / path).write_text(text.replace(old, new))
    return build.link(directory, {unit: build.compile(unit, source, QUICKLY)})


@pytest.mark.parametrize(
    ("path", "old", "new", "unit", "checks"),
    [
        ("common/philox.h", "<< 48", "<< 47", "block.cpp", {"layout", "sweeps"}),
        ("common/units.h", "16777216.0f - k", "15000000.0f - k", "portable", {"distribution"}),
        ("common/units.h", "16777216.0f - k", "16760000.0f - k", "portable", {"sweeps"}),
        ("common/units/gaussian.h", "n + 0.5f", "n + 0.45f", "portable", {"energies", "partition"}),
        (
            "common/units/normal_tail.h",
            "0.25427163f",
            "0.255f",
            "portable",
            {"sweeps", "energies"},
        ),
        ("cpu/engine.cpp", "if (failed)", "if (false)", "engine.cpp", {"bad_values"}),
    ],
    ids=["counter", "firing", "slight_firing", "log_partition", "normal_tail", "nan_ignored"],
)
@pytest.mark.long
def test_a_planted_fault_fails_its_checks(gcc, tmp_path, path, old, new, unit, checks):
    program = planted(gcc, tmp_path, path, old, new, unit)
    for check in checks:
        result = gcc.run("portable", check, program)
        assert result.returncode == 1 and f"FAILED portable {check}" in result.stdout


@pytest.mark.long
def test_a_planted_overrun_is_caught(asan, tmp_path):
    fault = "cpu/buffer.h", "size_t(count)", "size_t(count - 1)", "block.cpp"
    result = asan.run("portable", "sweeps", planted(asan, tmp_path, *fault))
    assert result.returncode != 0 and "heap-buffer-overflow" in result.stderr
