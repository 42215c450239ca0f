"""Report what each kernel takes of a GPU, without one.

Triton's kernels are compiled through the package's own launches, which the null driver checks.
CUDA's are read from the module that was built.
"""

import argparse
import importlib.util
import json
import re
import subprocess
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from null_driver import NullDriver
from resource_calls import FORMS, calls

from fastrbm._backends.problem import Problem
from fastrbm._backends.triton import tiles

# Those that the CUDA module has machine code for.
CAPABILITIES = 80, 90

TILE_NAMES = {
    tile: name.lower() for name, tile in vars(tiles).items() if isinstance(tile, tiles.Tile)
}

# What Triton compiles, as "op/tile". Each has some of the `FORMS`.
# Spike-and-slab annealing is left out, as it runs the very code of the Gibbs sweeps.
CONFIGURATIONS = {
    f"{op}/{TILE_NAMES[tile]}": (op, tile)
    for op, shipped in tiles.SHIPPED.items()
    for tile in shipped
    if op != "spike_slab_anneal"
}
# The same for a model with a categorical layer, whose energies only gather.
SITE_CONFIGURATIONS = {
    f"site_{op}/{TILE_NAMES[tile]}": (f"site_{op}", tile)
    for op, shipped in (tiles.WITH_SITES | {"gather": (tiles.GATHERING,)}).items()
    for tile in shipped
}
ALL_CONFIGURATIONS = CONFIGURATIONS | SITE_CONFIGURATIONS

# By parts of their mangled names, in which a mode and a scope are numbers.
CUDA_KERNELS = {
    **{
        f"sweepsILNS0_4ModeE{i}ELNS0_5ScopeE{j}": f"sweeps<{mode}, {scope}>"
        for i, mode in enumerate(("gibbs", "mean_field", "anneal"))
        for j, scope in enumerate(("plain", "light", "any"))
        if (mode, scope) != ("mean_field", "plain")
    },
    **{
        f"{kernel}ILNS0_5ScopeE{j}": f"{kernel}<{scope}>"
        for kernel in ("tempered_sweeps", "site_sweeps", "energies")
        for j, scope in enumerate(("plain", "light", "any"))
        if scope != "plain" or kernel == "tempered_sweeps"
    },
    **{x: x for x in ("decide_swaps", "move_rows", "pack_weights")},
    **{x: x for x in ("invert_made", "sum_rows", "add_parts")},
}


def dump(*arguments: str | Path, cwd: Path | None = None) -> str:
    import triton

    command = triton.knobs.nvidia.cuobjdump.path, *arguments
    return subprocess.check_output(command, text=True, cwd=cwd)


def registers_and_stack(listing: str) -> dict[str, tuple[int, int]]:
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", listing)
    return {name: (int(registers), int(stack)) for name, registers, stack in found}


def zeroed() -> AbstractContextManager[object]:
    """No kernel runs, so torch must find valid indices in what one would have written."""
    empty = Problem.empty
    return mock.patch.object(Problem, "empty", lambda *given: empty(*given).zero_())


def cuda_module() -> str:
    module = importlib.util.find_spec("fastrbm._cuda")
    if module is None or module.origin is None:
        raise SystemExit("The CUDA module is not built. Install fastrbm with nvcc on the path.")
    return module.origin


def usage(listing: str, ptx: str) -> Iterator[dict[str, Any]]:
    """Spills show as local memory."""
    bodies = dict(re.findall(r"\.entry (\w+)(.*?)(?=\.entry |\Z)", ptx, re.DOTALL))
    for name, (registers, stack) in registers_and_stack(listing).items():
        yield {
            "kernel": name,
            "registers": registers,
            "local_bytes": stack,
            "matrix_instructions": sorted(
                {*re.findall(r"(?:wgmma\.)?mma(?:_async)?\.sync\S+", bodies[name])}
            ),
            "pipelined": "cp.async" in bodies[name],
        }


def spills_among_digits(cubin: str) -> int:
    """Count the uses of local memory from the first int8 product to the last."""
    among = re.search(r"IG?MMA.*IG?MMA", dump("-sass", cubin), re.DOTALL)
    return len(re.findall(r"\b(?:LDL|STL)\b", among[0])) if among else 0


def of_triton(capability: int, only: Collection[str] | None) -> Iterator[dict[str, Any]]:
    import triton

    from fastrbm._backends.triton.calls import SITE_ENERGIES, Kernels

    driver = NullDriver(capability)
    for name, (op, tile) in ALL_CONFIGURATIONS.items():
        for form, arguments in calls(op, tile).items():
            if only and f"{name}/{form}" not in only:
                continue
            variant = SITE_ENERGIES if op == "site_gather" else Kernels(tile)
            with zeroed(), driver.checking() as kernels:
                getattr(variant, op.removeprefix("site_"))(*arguments)
            for kernel in kernels:
                cubin = kernel.metadata_group[f"{kernel.name}.cubin"]
                (row,) = usage(dump("-res-usage", cubin), kernel.asm["ptx"])
                yield row | {
                    "op": op,
                    "tile": TILE_NAMES[tile],
                    "form": form,
                    "shared_bytes": kernel.metadata.shared,
                    "spills_among_digits": row["local_bytes"] and spills_among_digits(cubin),
                    "compiler": f"Triton {triton.__version__}",
                }


def of_cuda(capability: int) -> Iterator[dict[str, Any]]:
    """The module that was built holds machine code for each architecture, and the PTX of one."""
    listing = dump("-res-usage", "-arch", f"sm_{capability}", cuda_module())
    for row in usage(listing, dump("-ptx", cuda_module())):
        (name,) = (name for part, name in CUDA_KERNELS.items() if part in row["kernel"])
        yield row | {"kernel": name, "compiler": "nvcc"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["triton", "cuda"])
    parser.add_argument("capability", type=int, choices=CAPABILITIES)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[f"{name}/{form}" for name in ALL_CONFIGURATIONS for form in FORMS],
        metavar="OP/TILE/FORM",
        help="the Triton kernels to compile, such as gibbs/square/plain (default: all)",
    )
    options = parser.parse_args()
    capability, triton = options.capability, options.backend == "triton"
    for row in of_triton(capability, options.only) if triton else of_cuda(capability):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
