import json
import os
import struct

import pytest
import safetensors.torch
import torch
from every_model import KINDS, build, data_for
from oracle import assert_identical
from wrappers import fresh, scrambled

import fastrbm


@pytest.fixture
def path(tmp_path):
    fastrbm.save(scrambled("flow-gaussian"), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def with_header(path, change):
    content = path.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + content[8 + length :])


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_back_as_it_was_and_trains_alike(kind, tmp_path):
    model, data = build(kind), data_for(kind, 8)
    options = {"epochs": 1, "progress": False, "persistent": False}
    fastrbm.fit(model, data, **options)
    [*model.parameters()][1].requires_grad_(False)
    fastrbm.save(model, tmp_path / "model")
    before, loaded = torch.get_rng_state(), fastrbm.load(tmp_path / "model")
    assert torch.equal(torch.get_rng_state(), before)
    (tmp_path / "model").write_bytes(b"")
    assert repr(loaded) == repr(model)
    assert getattr(loaded, "columns", None) == getattr(model, "columns", None)
    for each in (model, loaded):
        fastrbm.fit(each, data, generator=torch.Generator().manual_seed(0), **options)
    assert_identical(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda: fastrbm.RBM(3, 2, dtype=torch.bfloat16),
        lambda: fastrbm.GaussianRBM(1, 1, learn_variance=False, dtype=torch.float64),
        lambda: fastrbm.GaussianDBM([3, 2], learn_variance=False, mean_field_steps=3),
        lambda: fastrbm.SpikeSlabRBM(3, 2, modulated=False, constrained=False),
        lambda: fastrbm.PIAF(
            fresh("slab"), steps=3, hidden=(), activation="elu", standardise=False
        ),
        lambda: fastrbm.MADE(3, [4], n_outputs=3, order=[2, 0, 1], activation="sigmoid"),
    ],
)
def test_every_argument_and_dtype_is_kept(make, tmp_path):
    def traits(model):
        plain = {k: x for k, x in vars(model).items() if isinstance(x, int | str | tuple)}
        return plain, repr(model), [(k, x.requires_grad) for k, x in model.named_parameters()]

    fastrbm.save(model := make(), tmp_path / "model", metadata={"note": ["é", 1]})
    loaded = fastrbm.load(tmp_path / "model")
    assert traits(loaded) == traits(model)
    assert_identical(loaded.state_dict(), model.state_dict())
    assert fastrbm.load_metadata(tmp_path / "model") == {"note": ["é", 1]}


def test_a_file_cut_anywhere_is_called_truncated(path):
    content = path.read_bytes()
    for length in (0, 5, 8, 9, 200, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
            fastrbm.load(path)


def test_a_changed_byte_anywhere_is_an_error(path):
    content = path.read_bytes()
    names = b"format", b"format_version", b"model", b"frozen", b"metadata", b"training", b"crc32"
    last_letters = [content.index(b'"%s":' % x) + len(x) for x in names]
    for place in [*torch.randint(len(content), (40,)).tolist(), *last_letters]:
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        with pytest.raises(ValueError, match=r"model\.safetensors (is|has)"):
            fastrbm.load(path)


@pytest.mark.parametrize(
    ("write_to", "message"),
    [
        (lambda path: torch.save({}, path), "not a fastrbm model file.*pickle"),
        (lambda path: path.write_text("width,height\n1,2\n"), "not a fastrbm model file"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(2)}, path), "but not a fastrbm"),
        (
            lambda path: with_header(path, lambda x: x["__metadata__"].update(format_version="3")),
            "version 3, which is newer.*Upgrade",
        ),
        (lambda path: with_header(path, lambda x: x["scale"].update(shape=[2**40])), "damaged"),
        (lambda path: path.write_bytes(struct.pack("<Q", 2**60) + b"{}"), "damaged"),
    ],
)
def test_foreign_newer_and_lying_files_are_explained(write_to, message, path):
    write_to(path)
    with pytest.raises(ValueError, match=message):
        fastrbm.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"n_visible": 3', f'"n_visible": {2**40}', "n_visible claims 1099511627776 units"),
        ('"steps": 2', f'"steps": {10**12}', "claims 3000000000000 layers"),
        ("[8, 7]", f"[8, {10**30}]", "hidden claims"),
        ("[8, 7]", "[8, 6]", "has shape"),
        ("[8, 7]", '"many"', "damaged"),
        ("GaussianRBM", "os.system", "no kind of model"),
        ('"steps"', '"device": "cpu", "steps"', "differ from this release's in device"),
    ],
)
def test_an_absurd_configuration_is_refused_before_any_allocation(old, new, message, path):
    def change(header):
        header["__metadata__"]["model"] = header["__metadata__"]["model"].replace(old, new)

    with_header(path, change)
    with pytest.raises(ValueError, match=message):
        fastrbm.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    class Own(fastrbm.RBM):
        pass

    def full(_):
        raise OSError("No space left on device")

    before, altered = path.read_bytes(), fastrbm.RBM(3, 2)
    altered.extra = torch.nn.Linear(1, 1)
    monkeypatch.setattr(os, "fsync", full)
    for model, options, message in [
        (fastrbm.RBM(3, 2), {}, "No space"),
        (fastrbm.RBM(3, 2), {"metadata": {"x": {1}}}, "metadata must be"),
        (Own(3, 2), {}, "not a Own"),
        (altered, {}, "altered.*extra.bias is not expected"),
    ]:
        with pytest.raises((OSError, TypeError, ValueError), match=message):
            fastrbm.save(model, path, **options)
    assert path.read_bytes() == before and [*path.parent.iterdir()] == [path]


def test_saving_follows_a_link_and_keeps_the_files_mode(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    fastrbm.save(fastrbm.RBM(3, 2), link)
    assert link.is_symlink() and type(fastrbm.load(path)) is fastrbm.RBM
    assert path.stat().st_mode & 0o777 == 0o640


def test_bad_paths_and_devices_are_named(path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        fastrbm.save(fastrbm.RBM(3, 2), path.parent / "absent" / "model")
    with pytest.raises(IsADirectoryError):
        fastrbm.save(fastrbm.RBM(3, 2), path.parent)
    with pytest.raises(FileNotFoundError, match="absent"):
        fastrbm.load(path.parent / "absent")
    with pytest.raises(ValueError, match="cuda:99 cannot be used"):
        fastrbm.load(path, device="cuda:99")
