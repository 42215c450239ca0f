"""FASTA files, weights by similarity, and the commands on categories and spins."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
import small_files
import torch
from small_files import BITS, QUICK, rough, table
from torch.testing import assert_close

import fastrbm
from fastrbm import plots, read_fasta, similarity_weights, write_fasta
from fastrbm.quality import distances

run, base = small_files.run, small_files.base  # Fixtures
PROTEIN = "ACDEFGHIKLMNPQRSTVWY-"
TEXT = ">one/1-5 é\nLPW-E\n>two\nLAWKE\n>=3\n-PWKD\n"
ROWS = [[PROTEIN.index(x) for x in row] for row in ("LPW-E", "LAWKE", "-PWKD")]


def stored(content, name="family.fasta"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("W", "w\n").replace("L", "l"),
        TEXT.replace("\n", " \r\n\r\n").replace("W", " W\t"),
        TEXT.replace("\n", "\r").strip(),
        "\n; a comment\n" + TEXT.replace("-E", ".E").replace("-P", "~P"),
        TEXT.replace(">", "\ufeff> "),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=range(8),
)
def test_every_spelling_of_an_alignment_reads_alike_under_any_name(content, run):
    found = read_fasta(stored(content, "family"))
    assert found.sequences.tolist() == ROWS and found.alphabet == PROTEIN
    assert found.names == ("one/1-5 é", "two", "=3")
    assert "3 aligned sequences of 5 sites" in run(f"train family -o new {QUICK}").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("LAWKE", "LAW\nK"), r"sequence 2 \('two', line 3\) has 4 sites, but seq.* 5"),
        (TEXT.replace("LPW", "LP"), r"sequence 1 .* has 4 sites, but sequence 2 .* has 5"),
        (TEXT.replace("LAW", "LAaaW"), "as in A3M"),
        (TEXT.replace("LAWKE", ""), r"sequence 2 \('two', line 3\) is empty"),
        (TEXT.replace("KE", "K*"), r"sequence 2 \('two', line 3\), site 5 is '\*'"),
        (TEXT.replace("KE", "Kß"), "has 'ß' at site 5"),
        (TEXT.replace("\n>two", ">two"), "has '>' at site 6"),
        ("LPW\n" + TEXT, r"line 1 \('LPW'\) comes before"),
        ("; nothing\n", "no sequences"),
        ("# STOCKHOLM 1.0\n", "not in FASTA"),
    ],
)
def test_a_bad_alignment_is_refused_with_its_place(text, message, run):
    with pytest.raises(ValueError, match=message) as error:
        read_fasta(stored(text))
    assert str(error.value) in run("train family.fasta -o new", 1).err


def test_a_table_whose_header_starts_like_fasta_stays_a_table(run):
    stored(">50K,age\nTRUE,1\nFALSE,0\n", "census.txt")
    assert "Bernoulli" in run(f"train census.txt -o new {QUICK}").err


def test_alphabets_are_guessed_or_given_and_vague_letters_are_reported():
    assert read_fasta(stored(">a\nACGU-\n")).alphabet == "ACGU-"
    with pytest.warns(UserWarning, match=r"gaps \(2 in all\).* site 11 is 'n'"):
        found = read_fasta(stored(">a\nacgtacgtacnr\n"))
    assert found.alphabet == "ACGT-" and found.sequences[0, -4:].tolist() == [0, 1, 4, 4]
    assert read_fasta(stored(">a\nACGT\n"), alphabet="protein").sequences.max() == 16
    assert read_fasta("family.fasta", alphabet="tgca").sequences.tolist() == [[3, 2, 1, 0]]
    with pytest.raises(ValueError, match="site 2 is '\\?', which is not in the alphabet AB"):
        read_fasta(stored(">a\nA?\n"), alphabet="AB")
    with pytest.raises(ValueError, match="different ASCII letters"):
        read_fasta("family.fasta", alphabet="aA")


@pytest.mark.parametrize("alphabet", ["proteins", "prot", "amino", "DNAs", "01#"])
def test_a_misspelt_name_does_not_pass_for_letters(alphabet):
    with pytest.raises(ValueError, match="must be protein, dna, rna"):
        write_fasta([[0, 1]], "out.fa", alphabet=alphabet)


def test_rows_of_unequal_length_are_named():
    rows = [[0, 1, 0], torch.tensor([0, 1, 1]), [0, 1]]
    with pytest.raises(ValueError, match=r"Row 2 of \w+ has 2 values, but row 0 has 3"):
        similarity_weights(rows)
    with pytest.raises(ValueError, match="Row 2 of data has 2 values"):
        fastrbm.fit(fastrbm.CategoricalRBM(3, 2, n_categories=2), rows, epochs=1)


def test_a_stray_index_is_named_before_it_sizes_a_model(run):
    stored("0,1\n2,3000000000\n", "stray.csv")
    assert "line 2" in run("train stray.csv -o new --visible categorical", 1).err


def test_what_is_written_reads_back():
    write_fasta(ROWS, "out.fa", alphabet="protein", names=["one/1-5 é", "two", "=3"])
    assert Path("out.fa").read_text() == TEXT
    write_fasta(ROWS, "out.fa.gz", alphabet="protein", names=["one/1-5 é", "two", "=3"])
    assert gzip.decompress(Path("out.fa.gz").read_bytes()).decode() == TEXT
    with pytest.raises(ValueError, match="0 to 4, but row 0, column 0 is 9"):
        write_fasta(ROWS, "out.fa", alphabet="dna")
    with pytest.raises(ValueError, match=r"names\[1\] must be one line"):
        write_fasta(ROWS, "out.fa", alphabet="protein", names=["a", "b\nc", "d"])
    assert Path("out.fa").read_text() == TEXT


@pytest.mark.parametrize(("identity", "least"), [(0.8, 8), (0.7, 7), (0.65, 7), (1, 10)])
def test_weights_count_the_rows_that_agree_enough(identity, least, monkeypatch):
    monkeypatch.setattr(distances, "TILE_COLUMNS", 50)
    rows = (torch.rand(200, 10) < 0.15) * torch.randint(-1, 2, (200, 10)) * 256
    counts = ((rows[:, None] == rows).sum(2) >= least).sum(1)
    assert_close(similarity_weights(rows, identity=identity), 1 / counts.double())


def test_only_whole_numbers_and_shares_give_weights():
    with pytest.raises(ValueError, match=r"these hold 0\.5"):
        similarity_weights([[0.5, 1]])
    with pytest.raises(ValueError, match=r"such as 0\.8, not 80"):
        similarity_weights(ROWS, identity=80)


def test_an_alignment_goes_through_every_command(run):
    stored(TEXT)
    run(f"train family.fasta -o new {QUICK}")
    model = fastrbm.load("new")
    assert (type(model.base), model.base.n_categories) == (fastrbm.CategoricalRBM, 21)
    run("sample new -n 4 --steps 2 --start family.fasta -o out.fasta")
    run("sample new -n 4 --steps 2 --start family.fasta -o out.npy")
    assert read_fasta("out.fasta").sequences.tolist() == np.load("out.npy").tolist()
    report = json.loads(run("score new family.fasta --json -o scores.csv --keep 1").out)
    nats = model.log_prob(ROWS, log_z=fastrbm.exact_log_z(model))
    assert report["bits_per_dimension"] == pytest.approx(-nats.mean().item() / 5 / math.log(2))
    assert [row[:2] for row in table("scores.csv")[2:]] == [["two", "L"], ["'=3", "-"]]
    # These letters would pass for DNA, but the model knows better.
    run(f"transform new {stored('>a' + chr(10) + 'ACGT-', 'few.fa')} -o features.npy")
    assert_close(np.load("features.npy"), model([[0, 1, 5, 16, 20]]).detach().numpy())
    run(f"impute new {stored('>a b' + chr(10) + 'lPX.?', 'holes.fa')} -o filled.fa")
    assert Path("filled.fa").read_text() == ">a b\nlPW.E\n"
    run("impute new holes.fa -o filled.csv")
    assert [row[:2] for row in table("filled.csv")] == [["name", "site_1"], ["a b", "9"]]
    assert "count as gaps (2 in all)" in run("score new holes.fa -q").err
    assert (
        "but short.fa has 2 sites"
        in run(f"score new {stored('>a' + chr(10) + 'LP', 'short.fa')}", 1).err
    )
    assert "leave out --alphabet" in run("score new few.fa --alphabet dna", 1).err
    assert "needs a categorical model" in run("sample model -o out.fasta", 1).err


def test_similar_sequences_count_as_one_in_training(run):
    stored(">a\nAAAAAAAAAA\n" * 45 + ">b\nAAAAAAAAAC\n" * 45 + ">c\nGGGGGGGGGG\n" * 10)
    shares = []
    for flags in ("", "--similarity 0.8"):
        notes = run(f"train family.fasta -o new {QUICK} --learning-rate 1e-6 {flags}").err
        shares.append((fastrbm.load("new").base.sample(4000)[:, 0] == 2).float().mean().item())
    assert "100 rows count as 2.0" in notes and shares == pytest.approx([0.1, 0.5], abs=0.1)


def test_a_model_from_python_is_read_with_a_stated_alphabet(run):
    fastrbm.save(rough(fastrbm.CategoricalRBM(5, 2, n_categories=21)), "bare")
    assert "names no alphabet" in run(f"score bare {stored(TEXT)}").err
    fastrbm.save(fastrbm.CategoricalRBM(5, 2, n_categories=2), "bare")
    assert "each of the 2 categories" in run("sample bare -o out.fa", 1).err
    run("sample bare -o out.fa --alphabet HP --steps 1")
    assert read_fasta("out.fa", alphabet="HP").sequences.unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("values", "flags", "kind"),
    [
        ([-1, 1], "--visible spin", "SpinRBM 6-3"),
        ([0, 1], "--visible spin --hidden 3,2", "SpinDBM 6-3-2"),
        ([0, 2], "--visible categorical --hidden 3,2", "CategoricalDBM 6-3-2"),
        ([0, 299], "--categories 300", "CategoricalRBM 6-3"),
    ],
)
def test_arrays_of_spins_and_categories_keep_their_values(values, flags, kind, run):
    rows = np.array(values, float)[BITS]
    np.save("rows.npy", rows)
    run(f"train rows.npy -o new {QUICK} {flags}")
    assert kind in run("score new rows.npy").out
    run("sample new -n 20 --steps 2 -o out.npy")
    assert {*values} <= {*np.load("out.npy").flat} <= {*range(values[0], values[1] + 1)}
    rows[4, 0, 2] = np.nan
    np.save("rows.npy", rows)
    run("impute new rows.npy -o out.npy --sample")
    assert np.load("out.npy")[4, 0, 2] in range(values[0], values[1] + 1)
    rows[4, 0, 2] = 0.5
    np.save("rows.npy", rows)
    for command in ("score new rows.npy", f"train rows.npy -o new {flags}"):
        assert "row 5, column 3" in run(command, 1).err


def test_a_ladder_from_training_serves_sampling_and_scoring(run):
    notes = run(
        f"train bits.npy -o new {QUICK} --chains 64 --save-trajectory ladder --validation 0.2"
    ).err
    assert "rungs to ladder" in notes and len(fastrbm.load_metadata("new")["history"]["log_z"]) == 1
    run("sample new --trajectory ladder --steps 3 -o out.npy")
    assert np.load("out.npy").shape == (100, 2, 3)
    log_z = json.loads(run("score new bits.npy --trajectory ladder --steps 9 --json").out)["log_z"]
    assert log_z["method"] == "trajectory"
    assert log_z["value"] == pytest.approx(fastrbm.exact_log_z(fastrbm.load("new")), abs=0.05)
    assert "ends at another model" in run("sample model --trajectory ladder -o out.npy", 1).err
    assert "holds a model" in run("sample new --trajectory model -o out.npy", 1).err
    assert "holds a Trajectory" in run("sample ladder -o out.npy", 1).err
    assert "would overwrite" in run("train bits.npy -o new --save-trajectory new", 1).err
    assert "--save-trajectory" in run("train bits.npy -o other --trajectory ladder", 1).err
    further = "train bits.npy -o other --epochs 1 --no-jump --trajectory ladder --save-trajectory"
    assert "would overwrite the input" in run(f"{further} ladder --init new", 1).err
    run(f"{further} longer --init new")
    assert "ends at another model" in run(f"{further.replace('other', 'x')} y --init other", 1).err
    run("sample other --trajectory longer --steps 3 -o out.npy")
    assert "does not go with --cd" in run("train bits.npy -o new --save-trajectory x --cd", 1).err


def test_a_sites_filter_is_the_norm_of_its_weights_in_any_gauge():
    model = rough(fastrbm.CategoricalRBM(4, 1, n_categories=3))
    drawn = plots.filters(model).axes[0].images[0].get_array()
    model.fix_gauge()
    assert_close(torch.tensor(drawn.data[0]).float(), model.weight.view(4, 3).norm(dim=1))
