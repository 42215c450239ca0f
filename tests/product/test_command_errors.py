import os
import re
from pathlib import Path

import numpy as np
import pytest
import small_files
from small_files import BITS, HEADER, ROWS, write

import fastrbm

run, base = small_files.run, small_files.base  # Fixtures


@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["itself", "symbolic", "hard"])
@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("train birds.csv -o {}", "birds.csv"),
        ("train birds.csv -o new --checkpoint {}", "birds.csv"),
        ("train birds.csv -o {} --checkpoint model", "model"),
        ("train birds.csv --validation bits.npy -o {}", "bits.npy"),
        ("train birds.csv -o new --plot {}", "birds.csv"),
        ("train all.npz:x -o {}", "all.npz"),
        ("sample model -o {}", "model"),
        ("sample model --start birds.csv -o {}", "birds.csv"),
        ("score model birds.csv -o {}", "birds.csv"),
        ("transform model birds.csv -o {}", "model"),
        ("impute model birds.csv -o {}", "birds.csv"),
    ],
)
def test_no_output_overwrites_an_input(run, command, victim, link):
    np.savez("all.npz", x=BITS)
    before = Path(victim).read_bytes()
    if link:
        link(victim, "link.csv")
    assert "would overwrite" in run(command.format("link.csv" if link else f"./{victim}"), 1).err
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent.csv -o new", "absent.csv: No such file"),
        ("train birds.csv -o absent/new", "does not exist"),
        ("train birds.csv -o new --checkpoint new", "would overwrite"),
        ("train birds.csv -o new --device cuda:99", "--device cuda:99 cannot be used"),
        ("train birds.csv -o new --exclude beak", "'beak'.*species, wing"),
        ("train birds.csv -o new --exclude 2,3,4,5", "No column"),
        ("train birds.csv -o new --visible bernoulli", "runs from -5.0.*--range"),
        ("train birds.csv -o new --sample-weight tail", "line 2.*tail.*negative"),
        ("train birds.csv -o new --epochs 9 --patience 2", "needs --validation"),
        ("train birds.csv -o new --hidden 2,2 --flow 4", "one hidden layer"),
        ("train birds.csv -o new --hidden 2000000000,2000000000", "--hidden"),
        ("train birds.csv -o new --hidden 5000 --chains 2000000000", "chains"),
        ("train birds.csv -o new --plot new.doc", "end its name in .png"),
        ("train twice.csv -o new", "Columns 1, 2 .* 'a'"),
        ("train gaps.csv -o new", r"row 1 \(line 2\), column tail is empty"),
        ("score model gaps.csv", "column tail is empty"),
        ("transform model gaps.csv -o new.csv", "column tail is empty"),
        ("impute model gaps.csv -o new.npy", "species is 'bird'"),
        ("score model twice.csv", "lacks the model's columns wing, tail, mass"),
        ("score model birds.csv --exclude ring,wing", "wing, which the model needs"),
        ("score model bits.npy", "3 columns.* has 6.*--exclude"),
        ("score binary birds.csv --exclude ring", "line 2.*wing.*take 0 to 1"),
        ("score birds.csv model", "not a fastrbm model"),
        ("score model model", "safetensors file"),
        ("score sequences birds.csv", "Recurrent"),
        ("sample model -o new.xlsx", "end its name in .csv"),
        ("sample model -o new.csv -n 2000000000 --temperatures 1000", "chains"),
        ("transform model birds.csv -o new.npy --keep ring", "needs a table"),
        ("transform model birds.csv -o new.npy --layer 2", "top layer is 1"),
    ],
)
def test_a_failing_command_names_the_cause_and_writes_nothing(run, command, message):
    write("twice.csv", [["a", "a"], [1.5, 2], [3, 1]])
    write("gaps.csv", [HEADER, ["bird", 1, "", 2, 3], ROWS[0]])
    fastrbm.save(fastrbm.RBM(3, 2), "binary")
    fastrbm.save(fastrbm.Recurrent(fastrbm.RBM(3, 2), hidden_size=2), "sequences")
    before = sorted(os.listdir())
    assert re.search(f"error: .*{message}", run(command, 1).err)
    assert sorted(os.listdir()) == before
