"""Which rows `fastrbm train --validation SHARE` holds out."""

import numpy as np
import pytest
import small_files
import torch
from small_files import QUICK

import fastrbm
from fastrbm.cli import train

run, base = small_files.run, small_files.base  # Fixtures
ROWS = np.random.default_rng(0).integers(2, size=(100, 40))
COMMAND = f"train rows.npy -o new {QUICK} --validation 0.2"


@pytest.fixture
def parts(run, monkeypatch):
    """Give a function from the rows to those that are trained on, and those held out."""
    found, fit = [], fastrbm.fit

    def recorded(model, data, *, validation, **options):
        found[:] = [[*map(tuple, torch.cat([*x.pieces()]).tolist())] for x in (data, validation)]
        return fit(model, data, validation=validation, **options)

    def split(rows, flags=""):
        np.save("rows.npy", rows)
        run(f"{COMMAND} {flags}")
        return [*found]

    monkeypatch.setattr(fastrbm, "fit", recorded)
    return split


def test_copies_of_a_row_stay_on_one_side(parts):
    used, held = parts(np.tile(ROWS, (3, 1)))
    assert (len(used), len(held)) == (240, 60) and not {*used} & {*held}
    assert parts(np.tile(ROWS, (3, 1)), "--seed 1")[1] != held


def test_a_row_that_recurs_of_its_own_accord_is_divided(parts):
    used, held = parts(ROWS[[*range(100), *[0] * 100]])
    assert {*used} & {*held} == {tuple(ROWS[0])}


def test_a_checkpoint_from_before_copies_were_kept_together_resumes(parts, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(train, "_splits_by_copies", lambda _: False)
        earlier.setattr(train, "_BY_COPIES", "unknown")
        used, held = parts(np.tile(ROWS, (3, 1)), "--checkpoint run")
    assert {*used} & {*held}
    assert parts(np.tile(ROWS, (3, 1)), "--checkpoint run") == [used, held]
