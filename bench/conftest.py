from collections import defaultdict
from pathlib import Path

import grids
import jobs
import page
import pytest

from fastrbm.benchmark.timing import BASELINE

TABLES = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption(
        "--data", type=Path, help="the folder with mnist.npz and rbm_mnist_cd25_500.npz"
    )
    parser.addoption("--write", action="store_true", help="rewrite the docs' figures and plot")


def pytest_configure(config):
    config.stash[TABLES] = defaultdict(list)


@pytest.fixture
def tables(request):
    """Give each table's rows so far, by the name of its marker in the docs."""
    return request.config.stash[TABLES]


@pytest.fixture
def report(tables):
    """Give a function that adds a job's timings to a table."""

    def add(table, title, timings):
        own, *others = (timing for timing in timings if timing.name != BASELINE)
        beside = {timing.name.capitalize(): page.number(timing.speedup) for timing in others}
        tables[table].append({"Work": title, "Speed": page.speed(own), **beside})

    return add


@pytest.fixture
def cell(tables):
    """Give a function that formats a grid's ratio. A loss is listed, and fails the run."""

    def written(ratio, work, shape, rows):
        if ratio < grids.LEAST_RATIO:
            place = {"Work": work, "Units": str(shape), "Rows": str(rows)}
            tables["slower than plain torch"].append(place | {"Speed": page.number(ratio)})
        return page.number(ratio)

    return written


@pytest.fixture
def make_job(request):
    def make(row, scale=jobs.Scale()):  # noqa: B008
        try:
            return row.make(request.config.getoption("--data"), scale)
        except jobs.NeedsData:
            pytest.skip("needs --data")

    return make


def pytest_sessionfinish(session):
    # The page is still written, so that it shows the loss.
    if "slower than plain torch" in session.config.stash[TABLES]:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    tables = config.stash[TABLES]
    for name, rows in tables.items():
        terminalreporter.section(name)
        terminalreporter.line(page.table(rows))
    if not config.getoption("--write"):
        return
    # A page of figures from different runs would name the wrong machine for some.
    if {"failed", "error", "skipped", "deselected"} & terminalreporter.stats.keys():
        terminalreporter.line("The docs are unchanged, as not every benchmark ran and passed.")
    else:
        terminalreporter.line(page.write(Path(__file__).parents[1], tables))
