import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments, status=0):
    command = [sys.executable, EXAMPLES / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout


def number(after, text):
    return float(re.search(after + r" (-?[\d.]+)", text)[1])


@pytest.fixture
def folder(tmp_path):
    """Stand-ins for the MNIST files: black images, and uniform models of two hidden units."""
    images = np.zeros((50, 28, 28), np.uint8)
    np.savez(tmp_path / "mnist.npz", x_train=images, x_test=images)
    for name in ("rbm_mnist_toy15.npz", "rbm_mnist_cd25_500.npz"):
        zeros = {"W": (784, 2), "visible_bias": 784, "hidden_bias": 2}
        np.savez(tmp_path / name, **{key: np.zeros(shape) for key, shape in zeros.items()})
    return tmp_path


def test_the_demo_beats_independent_pixels_and_draws(tmp_path):
    output = run("digits.py", "--epochs=20", f"--picture={tmp_path / 'new' / 'digits.png'}")
    assert number("log-likelihood:", output) > number("independent pixels:", output) + 4
    assert "as fast as plain torch" in output
    assert (tmp_path / "new" / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_mnist_example_learns_black_images(folder):
    options = ["--epochs=50", "--hidden=8", "--ais-steps=200", f"--picture={folder / 'a.png'}"]
    # The start from the data's statistics alone scores 784 log(51/52) = -15.2.
    assert -10 < number("log-likelihood:", run("mnist.py", folder, *options)) <= 0


@pytest.mark.long
def test_the_check_against_published_scores_fails_on_other_models(folder):
    output = run("published.py", folder, status=1)
    assert number("exact log Z", output) == pytest.approx(786 * np.log(2), abs=1e-4)


@pytest.mark.slow
def test_the_face_example_completes_and_draws_and_a_fold_never_reads_the_test_faces(tmp_path):
    random = np.random.default_rng(0)
    images = 120 + 30 * random.normal(size=(400, 1, 1)) + 10 * random.normal(size=(400, 12, 12))
    images[350:] = np.nan
    np.savez(tmp_path / "olivetti.npz", images=images, person=np.arange(400) // 10)
    options = ["--fold=1", "--hidden=200", "--length=0.03", f"--out={tmp_path}"]
    output = run("faces.py", tmp_path, *options)
    assert number("Ridge regression:", output) < 200 and 700 < number("Mean face:", output) < 1500
    assert number("Jointly trained GDBM:", output) < number("Mean face:", output)
    for name in ("ladder", "activities", "learning_rate", "completions"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_image_example_takes_any_array_and_states_its_units(tmp_path):
    # Uniform levels have a density of 1, which is 8 bits a pixel.
    grey = np.random.default_rng(0).integers(256, size=(400, 2, 6, 1), dtype=np.uint8)
    np.save(tmp_path / "own.npy", grey.repeat(3, axis=3).transpose(1, 2, 3, 0) / 255)  # as in SVHN
    options = ["--models", "pIAF-ssRBM", "--methods", "PCD-1", "--epochs=2", f"--out={tmp_path}"]
    output = run("images.py", tmp_path / "own.npy", *options)
    gaussian = -np.log2(2 * np.pi * np.e / 12) / 2
    for baseline in ("Diagonal Gaussian", "Full-covariance Gaussian"):
        assert number(f"{baseline}: log2 density per pixel", output) == pytest.approx(
            gaussian, abs=0.1
        )
    assert 8 < number("code length, bits per pixel", output) < 8.5
    for name in ("errors", "samples"):
        assert (tmp_path / f"own_{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_frog_example_tells_two_species_apart(tmp_path):
    random, kinds = np.random.default_rng(0), np.arange(100) % 2
    calls = random.normal(size=(100, 6)) + 8 * kinds[:, None]
    lines = [",".join([*map(str, x), *"ab"[k] * 3]) for x, k in zip(calls, kinds, strict=True)]
    header = ",".join([*(f"MFCCs_{i}" for i in range(6)), "Family", "Genus", "Species"])
    (tmp_path / "Frogs_MFCCs.csv").write_text("\n".join([header, *lines]))
    output = run("anuran.py", tmp_path, "--models", "GRBM", f"--out={tmp_path}")
    assert number("GRBM, seed 0: .* Species %", output) == 100
    assert number("GRBM, seed 0: nats", output) > number("Diagonal Gaussian: nats", output)


@pytest.mark.parametrize("name", ["mocap", pytest.param("gtzan", marks=pytest.mark.long)])
@pytest.mark.slow
def test_the_sequence_example_predicts_smooth_motion(tmp_path, name):
    random = np.random.default_rng(0)
    waves = np.sin(np.arange(50)[:, None] / 9 + random.uniform(0, 7, (50, 1, 3)))
    waves += 0.1 * random.normal(size=waves.shape)
    frames = np.pad(waves.reshape(-1, 3), [(0, 0), (0, 1)])
    np.savez(tmp_path / "cmu_mocap.npz", frames=frames, lengths=[1300, 1200])
    genres = {"genre": np.arange(50) % 2, "genre_names": ["a", "b"]}
    np.savez(tmp_path / "gtzan_mfcc_100songs.npz", mfcc=waves, **genres)
    options = ["--models", "pIAF-GRBM", "--epochs=15", f"--out={tmp_path}"]
    output = run("sequences.py", name, tmp_path, *options)
    assert number("seed 0: nats per frame", output) > number("ce Gaussian: .* frame", output) + 1
    assert ("1 constant channels" in output) == (name == "mocap")
    assert (tmp_path / "gtzan_features.png").exists() == (name == "gtzan")


@pytest.mark.long
def test_the_genome_example_keeps_people_whole_and_crosses_between_clusters(tmp_path):
    random = np.random.default_rng(0)
    rows = random.integers(2, size=(3, 24))[np.arange(200) % 3] ^ (random.random((200, 24)) < 0.05)
    ids = [f"P_{i // 4}_{i % 4}" for i in range(200)]
    np.savez(tmp_path / "genomes_805snp.npz", haplotypes=rows, ids=ids)
    options = ["--epochs=15", "--hidden=6", "--seconds=0.3", "--ais-steps=100", f"--out={tmp_path}"]
    output = run("genomes.py", tmp_path, *options, "--sample-steps=20")
    assert output.startswith("140 training, 32 validation and 28 test")
    assert number("Trajectory tempering: test", output) > -10 and number("ladder:", output) > 0
    assert (tmp_path / "genomes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_protein_example_drops_duplicates_and_beats_independent_sites(tmp_path):
    rows = np.unique(np.random.default_rng(0).integers(4, size=(400, 5)), axis=0)[:200]
    rows = np.tile(rows, (2, 2))
    np.savez(tmp_path / "ww_domain_msa.npz", sequences=rows, alphabet=[*"ACGT"])
    options = ["--epochs=15", "--hidden=12", "--ais-steps=100", f"--out={tmp_path}"]
    output = run("ww_domain.py", tmp_path, *options)
    assert output.startswith("140 training")
    assert number("annealed log Z:", output) > number("Independent sites:", output) + 1
    assert (tmp_path / "ww_samples.fasta").read_text().count(">") == 2000


@pytest.mark.slow
def test_the_lattice_example_finds_that_sites_are_copies(tmp_path):
    rows = np.random.default_rng(0).integers(4, size=(2000, 2))
    np.savez(tmp_path / "lattice_pgm.npz", sequences=np.tile(rows, 2))
    options = "--epochs=6", "--hidden=8", "--ais-steps=100", "--test-rows=200"
    output = run("lattice_proteins.py", tmp_path, *options)
    assert -1.1 < number("by forward AIS:", output) < -0.68  # Independent sites have -1.39.


@pytest.mark.long
def test_the_cluster_example_beats_independent_units_and_nears_the_source():
    output = run("clusters.py", "--seeds", "5").replace("\N{MINUS SIGN}", "-")
    tables = output.replace("?", "").split("\n\n")
    compared, shortfalls = (
        [list(map(float, line.split("|")[2:-1])) for line in table.splitlines()[1:]]
        for table in tables
    )
    assert (len(compared), len(shortfalls)) == (4, 5)
    assert all(min(trained) > independent + 2 for independent, *trained in compared)
    assert all(0 < end < start / 2 for _, start, _, end in shortfalls)
