import numpy as np
import pytest
from test_examples import run


@pytest.mark.slow
def test_the_benchmark_example_beats_independent_units_by_both_estimates(tmp_path):
    random = np.random.default_rng(0)
    rows = (np.arange(8) % 2 == random.integers(2, size=(200, 1))) ^ (
        random.random((200, 8)) < 0.05
    )
    lengths = {"train_lengths": [10] * 10, "test_lengths": [50, 50]}
    for name in ("binary/dna.npz", "music/jsb.npz"):
        (tmp_path / name).parent.mkdir()
        np.savez(tmp_path / name, train=rows[:100], test=rows[100:], **lengths)
    options = ["--sets", "dna", "jsb", "--ais-steps=300", "--frame-steps=100"]
    table = run("densities.py", tmp_path, *options).replace("\N{MINUS SIGN}", "-").replace("?", "")
    scores = [[*map(float, line.split("|")[2:5])] for line in table.splitlines()[2:]]
    assert len(scores) == 2
    assert all(independent + 1 < x < -1.5 for independent, *both in scores for x in both)
