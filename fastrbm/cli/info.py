"""Show the backends, the instruction set, and why any backend is off."""

import argparse
import json
from typing import Any

from fastrbm.benchmark import machine


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _status(backend: dict[str, Any]) -> str:
    if not backend["available"]:
        return f"off: {backend['reason']}"
    if "checked_on" in backend:
        lines = [f"on: checked against the reference on {backend['checked_on']}"]
        if backend["no_kernel"]:
            lines.append(f"has no kernel for {', '.join(backend['no_kernel'])}")
        lines += ["{op} on {device} is off: {reason}".format(**x) for x in backend["switched_off"]]
        return ("\n" + " " * 11).join(lines)
    if "instruction_set" not in backend:
        return "on"
    builds = ", ".join(
        name if runs else f"{name} (not on this processor)"
        for name, runs in backend["instruction_sets"].items()
    )
    serial = "" if backend["threaded"] else "; one thread, as torch_parallel_for was not found"
    return f"on: instruction set {backend['instruction_set']}; built for {builds}{serial}"


def run(options: argparse.Namespace) -> None:
    report = machine.describe()
    if options.json:
        print(json.dumps(report, indent=2))
        return
    print("fastrbm {fastrbm}, torch {torch}, Python {python}".format(**report))
    print("{processor}, {threads} threads\n".format(**report))
    for name, backend in report["backends"].items():
        print(f"{name:<10} {_status(backend)}")
