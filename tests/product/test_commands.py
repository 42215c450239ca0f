import json
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import small_files
import torch
from small_files import BIRDS, BITS, HEADER, LOCATION, QUICK, ROWS, SCALE, rough, table, write

import fastrbm
from fastrbm.io.source import Source

run, base = small_files.run, small_files.base  # Fixtures
DOCS = Path(__file__).parents[2] / "docs"


def run_page(run, name):
    blocks = re.findall(r"^```sh\n(.*?)^```", (DOCS / name).read_text(), re.MULTILINE | re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        run(line.removeprefix("fastrbm "))


def test_the_commands_for_proteins_run(run):
    fastrbm.write_fasta(torch.randint(21, (32, 4)), "family.fasta", alphabet="protein")
    run_page(run, "proteins.md")
    assert [row[0] for row in table("scores.csv")[:2]] == ["name", "sample_1"]


def test_the_commands_of_the_manual_run(run):
    write("gaps.csv", [HEADER, ["bird 1", "", "-5", "2000", "1"]])
    images = np.random.default_rng(0).integers(256, size=(48, 3, 4), dtype=np.uint8)
    np.savez("digits.npz", x_train=images[:32], x_test=images[32:])
    run_page(run, "command-line.md")
    assert table("samples.csv")[0] == HEADER[1:4] and float(table("filled.csv")[1][1]) > 50
    samples = np.load("images.npy")
    assert samples.shape == (16, 3, 4) and set(samples.flat) == {0, 255}
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    # A checkpoint serves as the model.
    run("score run.safetensors digits.npz:x_test -o again.npy")
    assert np.array_equal(np.load("again.npy"), np.load("scores.npy"))


def test_train_names_what_it_leaves_out_and_keeps_the_units(run):
    notes = run(f"train birds.csv -o new --exclude ring {QUICK}").err
    assert "left out (text): species" in notes and "left out (excluded): ring" in notes
    model = fastrbm.load("new")
    assert model.columns == ("wing", "tail", "mass")
    np.testing.assert_allclose([model.location, model.scale], [BIRDS.mean(0), BIRDS.std(0)])
    run("sample new -n 2000 --steps 20 --start birds.csv -o out.csv")
    samples = np.array(table("out.csv")[1:], float)
    assert (abs(samples.mean(0) - LOCATION) < 0.5 * SCALE).all()
    np.testing.assert_allclose(samples.std(0), SCALE, rtol=0.3)
    # Without a header, the columns are where they were in training.
    write("bare.csv", ROWS)
    assert run("score new bare.csv").out == run("score new birds.csv").out


def test_a_german_table_trains_the_same_model_and_gets_german_samples(run):
    text = Path("birds.csv").read_text().replace(",", ";").replace(".", ",")
    Path("german.csv").write_text(f"Vögel\n\n{text}", "utf-16", newline="\r\n")
    for name in ("birds", "german"):
        run(f"train {name}.csv -o {name} --exclude ring {QUICK}")
        run(f"sample {name} -n 3 --steps 2 -o {name}_samples.csv")
    samples = Path("german_samples.csv").read_text("utf-16").replace(",", ".").replace(";", ",")
    assert samples == Path("birds_samples.csv").read_text()


@pytest.mark.parametrize(
    ("data", "flags", "expected"),
    [
        ("bits.npy", "--cd", "RBM 6-3"),
        ("bits.npy", "--hidden 3,2 --temperatures 3", "DBM 6-3-2"),
        ("bits.npy", "--visible gaussian --gradient enhanced --adaptive-rate", "GaussianRBM 6-3"),
        ("birds.csv", "--hidden 3,2", "GaussianDBM 4-3-2"),
        ("birds.csv", "--spike-slab", "SpikeSlabRBM 4-3"),
        ("birds.csv", "--flow 4", "PIAF over GaussianRBM 4-3"),
        ("birds.csv", "--spike-slab --flow 4 --flow-steps 2", "PIAF over SpikeSlabRBM 4-3"),
    ],
)
def test_every_model_goes_through_every_command(run, data, flags, expected):
    assert run(f"train {data} -o new {QUICK} {flags} -q") == ("", "")
    model = fastrbm.load("new").requires_grad_(False)
    rows = BITS.reshape(32, 6) if data == "bits.npy" else np.c_[BIRDS, np.arange(64)]
    report = json.loads(run(f"score new {data} --json").out)
    score = model.elbo if "DBM" in expected else model.log_prob
    mean = score(rows, log_z=fastrbm.exact_log_z(model)).mean().item()
    assert (report["model"], report["nats_per_row"]) == (expected, pytest.approx(mean, abs=1e-4))
    assert (report["quantity"] == "lower_bound") == ("DBM" in expected)
    run(f"transform new {data} -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), model(rows), atol=1e-6)
    run(f"sample new -n 5 --steps 2 --temperatures 2 --start {data} -o out.npy")
    samples = np.load("out.npy").reshape(5, model.n_visible)
    np.save("gaps.npy", np.where(gaps := np.eye(*samples.shape, dtype=bool), np.nan, samples))
    run("impute new gaps.npy --steps 2 -o out.npy")
    filled = np.load("out.npy")
    assert np.isfinite(filled).all() and np.array_equal(filled[~gaps], samples[~gaps])


def test_two_values_become_binary_units_and_come_back(run):
    np.save("spins.npy", 2 * BITS - 1)
    run(f"train spins.npy -o new {QUICK}")
    run("sample new -n 50 --steps 1 -o out.npy")
    assert set(np.load("out.npy").flat) == {-1, 1} and np.load("out.npy").shape == (50, 2, 3)


def test_a_constant_column_gives_a_finite_score(run):
    np.save("flat.npy", np.c_[BIRDS, np.full(64, 0.1), np.zeros(64)])
    assert re.search("constant columns.*: 4, 5", run(f"train flat.npy -o new {QUICK}").err)
    assert abs(json.loads(run("score new flat.npy --json").out)["nats_per_row"]) < 30


def test_options_reach_fit_with_the_rows_that_they_describe(run, monkeypatch):
    calls = []
    monkeypatch.setattr(fastrbm, "fit", lambda *x, **y: calls.append((x, y)) or fastrbm.History())
    run("train birds.csv -o new --sample-weight ring --validation 0.25 --patience 2")
    (((_, rows), options),) = calls
    rows, held = (torch.cat([*x.pieces()]) for x in (rows, options["validation"]))
    assert np.array_equal(rows, BIRDS[options["sample_weight"].astype(int)]) and len(rows) == 48
    assert sorted([*rows.tolist(), *held.tolist()]) == sorted(BIRDS.tolist())
    assert options["patience"] == 2


def test_training_takes_a_mapped_file_in_pieces(run, monkeypatch):
    np.save("long.npy", np.random.default_rng(0).normal(size=(2**16, 4)).astype(np.float16))
    take, sizes = Source.take, []
    monkeypatch.setattr(Source, "take", lambda *x: sizes.append(len(y := take(*x))) or y)
    run(f"train long.npy -o new {QUICK} --batch-size 16384 --exclude 1")
    assert max(sizes) <= 2**14


def test_the_same_command_resumes_from_its_checkpoint(run):
    command = f"train bits.npy {QUICK} --checkpoint run --validation 0.25"
    assert "nats per row" in run(f"{command} -o first").err
    run(f"{command} -o second")
    assert torch.equal(fastrbm.load("first").base.weight, fastrbm.load("second").base.weight)


@pytest.mark.parametrize(("first", "second"), [(BITS, 1 - BITS), (BIRDS, BIRDS[::-1] ** 3)])
def test_a_checkpoint_of_other_data_is_refused(run, first, second):
    command = f"train data.npy -o new {QUICK} --checkpoint run --exclude 1"
    np.save("data.npy", first)
    run(command)
    before = Path("run").read_bytes()
    np.save("data.npy", second)
    assert re.search("error: .*data", run(command, 1).err) and Path("run").read_bytes() == before


def test_a_score_is_the_density_in_the_files_units(run, base):
    # The model is a mixture of a Gaussian for each hidden state.
    w, b, c, log_variance = (x.detach().double().numpy() for x in base.parameters())
    states, variance = np.arange(16)[:, None] >> np.arange(4) & 1, np.exp(log_variance)
    means = b + states @ w.T
    shares = np.exp(states @ c + ((means**2 - b**2) / (2 * variance)).sum(1))
    means, variance = LOCATION + SCALE * means, variance * SCALE**2
    each = np.exp(-((BIRDS[:, None] - means) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)
    expected = np.log(each.prod(2) @ shares / shares.sum())

    printed = run("score model birds.csv -o out.csv --keep ring").out
    header, *rows = table("out.csv")
    assert header == ["ring", "log_likelihood_nats"] and rows[7][0] == "0007"
    np.testing.assert_allclose([float(row[1]) for row in rows], expected, atol=1e-4)
    assert "nats per row" in printed and "no bits per dimension" in printed
    report = json.loads(run("score model birds.csv --json --log-z ais --steps 200").out)
    assert abs(report["nats_per_row"] - expected.mean()) < 5 * report["log_z"]["stderr"] < 0.2
    errors = expected.std(ddof=1) / 8, report["log_z"]["stderr"]
    assert report["stderr"] == pytest.approx(math.hypot(*errors), rel=1e-3)


def test_a_binary_score_has_bits_and_says_what_it_did_with_fractions(run):
    fastrbm.save(model := fastrbm.RBM(6, 60), "bare")
    report = json.loads(run("score bare bits.npy --json").out)
    assert report["bits_per_dimension"] == pytest.approx(1, abs=0.02)
    assert report["binarised_values"] == 0 and report["log_z"]["method"] == "exact"
    fastrbm.save(rough(model), "bare")
    np.save("grey.npy", np.full((20, 6), 0.5))
    assert "120 values between off and on" in run("score bare grey.npy -o out.npy --log-z 2").out
    states = np.arange(64)[:, None] >> np.arange(6) & 1
    possible = model.log_prob(states, log_z=2.0).detach().numpy()
    assert abs(np.load("out.npy")[:, None] - possible).min(1).max() < 1e-4


def test_a_large_model_is_scored_by_ais_with_its_doubts(run):
    fastrbm.save(fastrbm.GaussianRBM(6, 60), "wide")
    printed = run("score wide bits.npy --steps 5 --chains 4")
    assert "by AIS" in printed.out and "4 chains are too few" in printed.out
    assert "warning: AIS doubts" in printed.err
    assert re.search(r"2\^60.*2\^25.*--log-z ais", run("score wide bits.npy --log-z exact", 1).err)


def test_columns_are_matched_by_name(run):
    header = ["Species", "WING ", "tail", "mass", "ring"]
    write("turned.csv", [["extra", *row[::-1]] for row in [header, *ROWS]])
    run("transform model birds.csv -o first.csv --keep ring,species")
    run("transform model turned.csv -o second.csv --keep ring --keep species")
    first = table("first.csv")
    assert first[0][:3] == ["ring", "species", "feature_1"] and first[2][:2] == ["0001", "bird 1"]
    assert first[1:] == table("second.csv")[1:]


def test_impute_changes_only_the_gaps(run):
    rows = [
        ["Survey"],
        HEADER,
        [" a; b ", "101,50", "", "2e3", "007"],
        [],
        ["=1+1", "NA", "-5,0", "1900", ""],
        ["two\nlines", "99", "-5,01", "2100", "-"],
    ]
    write("gaps.csv", rows, delimiter=";")
    assert "means: 2" in run("impute model gaps.csv -o out.csv").err
    result = table("out.csv", delimiter=";")
    x = torch.tensor([[101.5, math.nan, 2000], [math.nan, -5, 1900]], dtype=torch.float64)
    expected = fastrbm.load("model").impute(x, ~x.isnan())
    found = [float(cell.replace(",", ".")) for cell in (result[2][2], result[4][1])]
    assert found == pytest.approx(expected[x.isnan()].tolist())
    rows[2][2], rows[4][:2] = result[2][2], ["'=1+1", result[4][1]]
    assert result == rows


@pytest.mark.slow
def test_two_ranks_train_and_score_and_only_the_first_reports(run):
    def launch(command):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(fastrbm.__file__).parents[1])}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "fastrbm", *command.format(rank=rank).split()],
                env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in "01"
        ]
        try:
            printed = [process.communicate(timeout=300) for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.returncode for process in processes] == [0, 0], printed
        assert printed[1] == ("", "")
        return printed[0][0]

    launch("train birds.csv -o new{rank} --exclude ring --hidden 3 --epochs 5")
    assert Path("new0").exists() and not Path("new1").exists()
    shared = json.loads(launch("score new0 birds.csv --json --log-z ais --steps 500"))
    run("train birds.csv -o alone --exclude ring --hidden 3 --epochs 5")
    alone = json.loads(run("score alone birds.csv --json").out)
    assert shared["nats_per_row"] == pytest.approx(alone["nats_per_row"], abs=0.2)


def test_init_goes_on_from_a_model_with_its_columns_and_scaling(run):
    run(f"train birds.csv -o first --exclude ring {QUICK}")
    notes = run("train birds.csv -o second --init first --epochs 1 --learning-rate 1e-4 --cd").err
    assert "it has the header on line 1" in notes
    first, second = fastrbm.load("first"), fastrbm.load("second")
    assert first.columns == second.columns and first.scale.equal(second.scale)
    assert 0 < (first.base.weight - second.base.weight).abs().max() < 0.01
    for flags, message in [
        ("-o first --init first", "first"),
        ("-o third --init first --hidden 3", "leave out --hidden"),
        ("-o other.csv", "named like data"),
    ]:
        assert message in run(f"train birds.csv {flags}", 1).err


def test_a_row_of_means_is_refused_and_columns_of_flags_are_named(run):
    rows = [["name", "x", "flag"], *([f"r{i}", str(i * i), str(i % 2)] for i in range(6))]
    write("flags.csv", rows)
    assert "real numbers: flag" in run(f"train flags.csv -o flags {QUICK}").err
    write("means.csv", [*rows, ["Mean", "9.17", "0.5"]])
    assert "holds the means" in run("train means.csv -o flags", 1).err


def test_train_takes_a_kind_of_hidden_units_and_l1_penalties(run):
    fastrbm.write_fasta(torch.randint(21, (64, 4)), "family.fasta", alphabet="protein")
    train, sums = "train family.fasta --hidden 3 --hidden-units drelu --epochs 3 --no-jump", []
    for i, penalty in enumerate(["", "--l1 1", "--l1-squared 100"]):
        run(f"{train} {penalty} -o {i}.safetensors")
        sums.append((base := fastrbm.load(f"{i}.safetensors").base).weight.abs().sum())
    assert base.hidden_units == "drelu" and max(sums[1:]) < 0.5 * sums[0]
    run("sample 0.safetensors -n 5 -o new.fasta")
    run("score 0.safetensors new.fasta -o scores.csv")
    assert len(table("scores.csv")) == 6
