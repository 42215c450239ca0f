"""The real CUDA source and launch arithmetic, emulated under the sanitizers."""

import re
import sys
from pathlib import Path

import emulated_cuda
import pytest
from native_tools import HERE, SANITIZE, preloaded, run

pytestmark = pytest.mark.slow

BUILDS = {
    "asan": ([*SANITIZE, "-O1", "-g1"], None),
    "tsan": (["-fsanitize=thread", "-O1", "-g1"], ["-O1", "-DFIBERS_FOR_TSAN"]),
}
FAULTS = {
    "no barrier in a block": ("tsan", "data race", ("sweep.cu", "sweeper.team.end_half();", "{}")),
    "no wait for the mail": (
        "tsan",
        "data race",
        ("sweep.cu", "sweeper.team.end_half();", "__syncthreads();"),
    ),
    "no barrier in a warp": (
        "tsan",
        "data race",
        ("inverse.cu", "__syncwarp();  // The next column", "// The next column"),
    ),
    "no barrier after the fields of sites": (
        "tsan",
        "data race",
        ("site_sweeps.cu", "__syncthreads();\n    // The even", "// The even"),
    ),
    "too little shared memory": (
        "asan",
        "heap-buffer-overflow",
        ("plan.cu", "int(used * sizeof", "int((used - 1) * sizeof"),
    ),
}


def run_calls(request, sanitizer, edit=None):
    module = emulated_cuda.build(request.config.cache.mkdir("emulation"), *BUILDS[sanitizer], edit)
    return run(
        *(sys.executable, Path(__file__).with_name("sanitized_calls.py"), module),
        check=edit is None,
        PYTHONPATH=HERE,
        OMP_NUM_THREADS=1,
        OPENBLAS_NUM_THREADS=1,
        TSAN_OPTIONS="halt_on_error=1",
        **preloaded(sanitizer),
    )


@pytest.mark.parametrize("sanitizer", ["asan", pytest.param("tsan", marks=pytest.mark.long)])
def test_the_kernels_are_clean_and_agree_with_the_reference(request, sanitizer):
    assert run_calls(request, sanitizer).stdout.split()[1::2] == ["agrees"] * 27


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.long
def test_a_planted_fault_is_caught(request, fault):
    sanitizer, report, edit = FAULTS[fault]
    result = run_calls(request, sanitizer, edit)
    assert result.returncode != 0 and report in result.stderr, result.stderr
    # It must be the kernel's own use of memory that is reported, not the emulation's.
    own = "deliver|add_terms|add_off_grid|Sums::add|fill_cache|find_fields|invert_made|site_updates"
    assert re.search(rf"#0 .*({own})", result.stderr), result.stderr
