import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fastrbm.benchmark.workloads import Stack, Workload

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from mnist_files import load_mnist, load_rbm

# visible, hidden, chains, steps
RANDOM = {
    "784x500": (784, 500, 256, 20),
    "64x32": (64, 32, 64, 100),
    "4096x4096": (4096, 4096, 256, 10),
}


def pytest_addoption(parser):
    parser.addoption(
        "--data", type=Path, help="the folder with mnist.npz and rbm_mnist_cd25_500.npz"
    )


def trained(folder):
    model = load_rbm(folder / "rbm_mnist_cd25_500.npz").requires_grad_(False)
    start = load_mnist(folder)[1][:256]
    return Workload(model.weight, model.visible_bias, model.hidden_bias, start, steps=20)


@pytest.fixture(scope="session", params=["trained", "trained-one-step", *RANDOM, "gaussian"])
def named_workload(request):
    name, folder = request.param, request.config.getoption("--data")
    if name in RANDOM:
        return name, Workload.random(*RANDOM[name])
    if name == "gaussian":
        return name, Workload.random(4096, 500, 64, 20, gaussian=True)
    if folder is None:
        pytest.skip("needs --data")
    return name, replace(trained(folder), steps=20 if name == "trained" else 1)


@pytest.fixture(scope="session")
def trained_stack(request):
    folder = request.config.getoption("--data")
    if folder is None:
        pytest.skip("needs --data")
    model = trained(folder)
    return Stack([model.weight], [model.visible_bias, model.hidden_bias])


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    rows = [value for report in reports for key, value in report.user_properties if key == "ratios"]
    if rows:
        terminalreporter.section("speed against the rival at 1.00, interleaved: median (quartiles)")
    for name, timings in rows:
        terminalreporter.line(name)
        for timing in timings:
            low, high = timing.speedup_quartiles
            terminalreporter.line(
                f"  {timing.name:<14}{1e3 * timing.seconds:>10.2f} ms"
                f"{timing.speedup:>8.2f} ({low:.2f} to {high:.2f})"
            )
