"""Files and fixtures for the tests of the commands."""

import csv
import shlex

import numpy as np
import pytest
import torch

import fastrbm
from fastrbm.cli import main

HEADER = ["species", "wing", "tail", "mass", "ring"]
LOCATION, SCALE = np.array([100.0, -5.0, 2000.0]), np.array([10.0, 0.01, 300.0])
BIRDS = (LOCATION + SCALE * np.random.default_rng(0).normal(size=(64, 3))).round(5)
ROWS = [[f"bird {i % 3}", *map(str, row), f"{i:04}"] for i, row in enumerate(BIRDS.tolist())]
BITS = np.random.default_rng(1).integers(2, size=(32, 2, 3))
QUICK = "--hidden 3 --epochs 1 --batch-size 32 --steps 1 --chains 8"


def write(path, rows, **dialect):
    with open(path, "w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def table(path, **dialect):
    with open(path, newline="") as file:
        return list(csv.reader(file, **dialect))


def rough(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.5)
    return model


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        try:
            result = main(shlex.split(command))
        except SystemExit as stop:
            result = stop.code
        printed = capsys.readouterr()
        assert result == status, printed.err
        return printed

    return run


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    """Work in a folder with a table and its model, and give the model's base."""
    monkeypatch.chdir(tmp_path)
    write("birds.csv", [HEADER, *ROWS])
    np.save("bits.npy", BITS)
    base = rough(fastrbm.GaussianRBM(3, 4))
    fastrbm.save(fastrbm.Scaled(base, location=LOCATION, scale=SCALE, columns=HEADER[1:4]), "model")
    return base
