"""Print what the samplers of a binary 784 x 500 RBM cost, from their machine code and their plans.

It needs no GPU. "Resources" in docs/gpu.md defines each figure.
"""

import argparse
import json
import os
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import sass
from cuda_plans import PROCESSORS, ROOT, Planner
from null_driver import SHARED_BYTES, NullDriver
from resource_calls import plain_call
from resources import CONFIGURATIONS, CUDA_KERNELS, cuda_module, dump, registers_and_stack, zeroed

CHAINS = 256, 4096

_CUDA = {
    "gibbs": "sweeps<gibbs, plain>",
    "anneal": "sweeps<anneal, plain>",
    "tempered_gibbs": "tempered_sweeps<plain>",
}
# Each op has every tile that it ships with.
KERNELS = [
    *(f"cuda/{op}" for op in _CUDA),
    *(f"triton/{name}" for name, (op, _) in CONFIGURATIONS.items() if op in _CUDA),
]

# A lane's share of a tile of 16 chains by 16 units.
_CUDA_DRAWS = 8


class Traffic(NamedTuple):
    """The bytes of weights that a sweep reads from L2, and their share of all that it reads."""

    l2_bytes: int
    share: float


class Costs(NamedTuple):
    """Where a sweep has several kernels, these are the worst, and the loops are those of all."""

    kernel: str
    capability: int
    registers: int
    spilled_bytes: int
    per_product: tuple[float, float]  # of the shortest loop and the longest
    per_work: float | None
    per_draw: float | None
    traffic: list[Traffic]  # for each of `CHAINS`, or for none


class Code(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: list[str]
    draws: int


def _read(cubin: Path | str, name: str, draws: int) -> Code:
    registers, stack = registers_and_stack(dump("-res-usage", cubin))[name]
    return Code(registers, stack, sass.instructions(dump("-sass", "-fun", name, cubin)), draws)


def _costs(kernel: str, capability: int, codes: Sequence[Code], traffic: list[Traffic]) -> Costs:
    loops = [loop for x in codes for loop in sass.product_loops(x.instructions)]
    if not loops:
        raise ValueError(f"{kernel} has no loop of int8 products on sm_{capability}.")
    ratios = [x.instructions / x.products for x in loops]
    # The other ops interleave their draws with the work on their log-weights.
    only_draws = kernel.split("/")[1] == "gibbs"
    return Costs(
        kernel,
        capability,
        max(x.registers for x in codes),
        max(x.spilled_bytes for x in codes),
        (min(ratios), max(ratios)),
        max((x.instructions / x.work for x in loops if x.work), default=None),
        max(sass.per_draw(x.instructions, x.draws) for x in codes) if only_draws else None,
        traffic,
    )


class Cuda:
    def __init__(self, folder: Path) -> None:
        self.folder, self.planner = folder, Planner(folder)
        for kind in ("-xelf", "-xptx"):
            dump(kind, "all", cuda_module(), cwd=folder)

    def _find(self, op: str, capability: int) -> tuple[Path, str] | None:
        """Return the module's machine code that holds a kernel, and its mangled name."""
        (part,) = (part for part, name in CUDA_KERNELS.items() if name == _CUDA[op])
        for cubin in self.folder.glob(f"*.sm_{capability}.cubin"):
            if part.encode() in cubin.read_bytes():
                (name,) = (x for x in registers_and_stack(dump("-res-usage", cubin)) if part in x)
                return cubin, name
        return None

    def _compile(self, op: str, capability: int) -> tuple[Path, str]:
        """Compile the module's PTX, as the driver of a later GPU does."""
        built = self._find(op, 90)
        assert built is not None
        name, cubin = built[1], self.folder / f"{op}.{capability}"
        (ptx,) = (x for x in self.folder.glob("*.ptx") if name in x.read_text())
        flags = tomllib.loads((ROOT / "csrc/cuda/builds.toml").read_text())["flags"]
        target = f"-arch=sm_{capability}", f"-Xptxas=--entry={name}"
        subprocess.run(["nvcc", *flags, *target, "-cubin", ptx, "-o", cubin], check=True)
        return cubin, name

    def _traffic(self, op: str, capability: int, chains: int) -> Traffic:
        _, plan = self.planner.likeliest(op, plain_call(op, chains)[0], capability)
        return Traffic(plan.streamed_bytes, plan.streamed_bytes / plan.weight_bytes)

    def costs(self, op: str, capability: int) -> Costs:
        code = _read(*self._find(op, capability) or self._compile(op, capability), _CUDA_DRAWS)
        traffic = [self._traffic(op, capability, n) for n in CHAINS if capability in PROCESSORS]
        return _costs(f"cuda/{op}", capability, [code], traffic)


class Triton:
    def __init__(self) -> None:
        os.environ["TRITON_INTERPRET"] = "0"
        self.driver = NullDriver(90)

    def _sweep(self, name: str, chains: int) -> list[Any]:
        """Return the launches of a call's second step, none of which is made."""
        from fastrbm._backends.triton.calls import Kernels
        from fastrbm._backends.triton.launch import Launch

        (op, tile), seen = CONFIGURATIONS[name], []
        with zeroed(), mock.patch.object(Launch, "__call__", lambda *call: seen.append(call)):
            getattr(Kernels(tile), op)(*plain_call(op, chains))
        return [launch for launch, *step in seen if step == [1]]

    def _traffic(self, name: str, chains: int) -> Traffic:
        """Each program reads all the digits of its units, and keeps none for the next launch."""
        total = 0
        for launch in self._sweep(name, chains):
            given = _arguments(launch)
            for product in given["sources"].bit_parts if "sources" in given else ():
                depth, planes = product.depth.value, len(product.grid.digits)
                inputs = -(-product.grid.inputs // depth) * depth
                total += launch.grid[0] * planes * given["width"] * inputs
        return Traffic(total, 1.0)

    def _code(self, launch: Any) -> Code:
        kernel = launch.kernel.warmup(1, *launch.arguments, grid=launch.grid, **launch.options)
        given, threads = _arguments(launch), 32 * launch.options["num_warps"]
        draws = given.get("height", 0) * given.get("width", 0) // threads
        return _read(kernel.metadata_group[f"{kernel.name}.cubin"], kernel.name, draws)

    def costs(self, name: str, capability: int) -> Costs:
        self.driver.become(capability)
        codes = list(map(self._code, self._sweep(name, CHAINS[0])))
        return _costs(f"triton/{name}", capability, codes, [self._traffic(name, n) for n in CHAINS])


def _arguments(launch: Any) -> dict[str, Any]:
    return dict(zip(launch.kernel.arg_names[1:], launch.arguments, strict=True))


def is_offered(kernel: str, capability: int) -> bool:
    backend, _, name = kernel.partition("/")
    return backend == "cuda" or CONFIGURATIONS[name][1].shared_bytes <= SHARED_BYTES[capability]


ROWS = [f"{x}/{gpu}" for x in KERNELS for gpu in SHARED_BYTES if is_offered(x, gpu)]


def measure(rows: Sequence[str]) -> Iterator[Costs]:
    backends: dict[str, Cuda | Triton] = {}
    with tempfile.TemporaryDirectory() as folder:
        for row in rows:
            backend, *name, capability = row.split("/")
            if backend not in backends:
                backends[backend] = Cuda(Path(folder)) if backend == "cuda" else Triton()
            yield backends[backend].costs("/".join(name), int(capability))


_HEADINGS = (
    f"{'Kernel':31}",
    "GPU   ",
    "Registers",
    "Spilled bytes",
    "Loop / MMA  ",
    "Loop / m16n8k32",
    "Draw",
    *(f"L2, {n:,} chains" for n in CHAINS),
)


def _line(cells: Sequence[object]) -> str:
    padded = (str(x).ljust(len(y)) for x, y in zip(cells, _HEADINGS, strict=True))
    return f"| {' | '.join(padded)} |"


def _cells(costs: Costs) -> list[object]:
    loops = " to ".join(dict.fromkeys(f"{x:.1f}" for x in costs.per_product))
    counts = ("" if x is None else f"{x:.1f}" for x in (costs.per_work, costs.per_draw))
    traffic = [f"{x.l2_bytes / 1e6:.1f} MB, {x.share:.0%}" for x in costs.traffic]
    leading = costs.kernel, f"sm_{costs.capability}", costs.registers, costs.spilled_bytes
    return [*leading, loops, *counts, *(traffic or [""] * len(CHAINS))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help="a start of the rows to print, such as cuda or triton/gibbs/square/90 (default: all)",
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    options = parser.parse_args()
    for start in options.rows:
        if not any(row.startswith(start) for row in ROWS):
            parser.error(f"no row starts with {start}. They are {', '.join(ROWS)}")
    if not options.json:
        print(_line(_HEADINGS), _line(["-" * len(x) for x in _HEADINGS]), sep="\n")
    for costs in measure([row for row in ROWS if row.startswith(tuple(options.rows or [""]))]):
        print(json.dumps(costs._asdict()) if options.json else _line(_cells(costs)), flush=True)


if __name__ == "__main__":
    main()
