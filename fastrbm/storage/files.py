"""The model file, whose format docs/files.md describes."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fastrbm import _data
from fastrbm._arguments import usable_device
from fastrbm.models.model import Model
from fastrbm.models.scaled import Scaled
from fastrbm.storage import atomic, configuration, kinds, trees
from fastrbm.storage.atomic import PathLike

# Version 2 changed a checkpoint's state, and added the modes, masks and kinds of hidden units. A
# file with none of those is version 1.
FORMAT_VERSION = 2

_MODES = "modes"

# What a header can set off, once it is something other than what `write` wrote.
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError


class Contents(NamedTuple):
    model: nn.Module
    training: Any  # None, unless the file is a checkpoint
    version: int


def save(
    model: nn.Module,
    path: PathLike,
    *,
    metadata: Mapping[str, Any] | None = None,
    force: bool = False,
) -> None:
    """Write a model or a `Trajectory` to one safetensors file. A failure leaves any earlier one.

    Args:
        metadata: Anything that JSON can hold, for `load_metadata`.
        force: Replace ``path`` even if it holds no model, checkpoint or trajectory.
    """
    if not force and kinds.of(path) == "other":
        raise FileExistsError(
            f"{path} is no fastrbm model file, so save leaves it. Choose another name, or pass "
            "force=True."
        )
    write(model, path, metadata=metadata)


def load(path: PathLike, *, device: torch.device | str = "cpu") -> Any:
    """Return the model in a file from `save`, or in a checkpoint of `fit`. No code in it is run.

    Raises:
        ValueError: If the file is damaged, foreign, or from a newer release.
    """
    device = usable_device("device", device)
    return read(path).model.to(device)


def load_metadata(path: PathLike) -> dict[str, Any]:
    """Return the ``metadata`` that was given to `save`, without reading the tensors."""
    with _opened(path) as (_, header):
        return dict(json.loads(header["metadata"]))


def write(
    model: nn.Module,
    path: PathLike,
    *,
    metadata: Mapping[str, Any] | None = None,
    training: Any = None,
) -> None:
    described, tensors = configuration.describe(model), dict(model.state_dict())
    try:
        configuration.skeleton(described, tensors)
    except ValueError as error:
        raise ValueError(
            f"model has been altered so that load could not build it: {error}."
        ) from None
    _data.require_numbers(model, "saved")
    if (modes := getattr(getattr(_unscaled(model), "machine", None), "modes", None)) is not None:
        tensors[_MODES] = modes
    try:
        notes = json.dumps({**({} if metadata is None else metadata)})
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be a dict that JSON can hold: {error}.") from None
    state: list[Tensor] = []
    is_old = training is None and modes is None and configuration.is_of_version_1(described)
    header = {
        "format": "fastrbm",
        "format_version": str(1 if is_old else FORMAT_VERSION),
        "model": json.dumps(described),
        "frozen": json.dumps([name for name, x in model.named_parameters() if not x.requires_grad]),
        "metadata": notes,
        "training": json.dumps(trees.flatten(training, state)),
    }
    tensors |= {f"training/{i}": x for i, x in enumerate(state)}
    # safetensors takes neither strides nor shared storage.
    tensors = {
        name: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, x in tensors.items()
    }
    header["crc32"] = _checksum(header, tensors)
    with atomic.replacing(path) as file:
        file.write(safetensors.torch.save(tensors, header))


def read(path: PathLike) -> Contents:
    with _opened(path) as (file, header):
        # safetensors has checked every shape against the file's length, and maps it into memory.
        names = file.keys()
        mapped = {name: file.get_tensor(name) for name in names}
        own = {name: x for name, x in mapped.items() if not name.startswith("training/")}
        n_own, modes = len(own), own.pop(_MODES, None)
        model = configuration.skeleton(json.loads(header["model"]), own)
        if header.pop("crc32") != _checksum(header, mapped):
            raise ValueError("its contents do not match its checksum")
        json.loads(header["metadata"])  # The checksum does not cover the entries' names.
        # Copies stay as they are if the file changes.
        model.load_state_dict({name: x.clone() for name, x in own.items()}, assign=True)
        for name in json.loads(header["frozen"]):
            model.get_parameter(name).requires_grad_(False)
        if modes is not None:
            _remember(_unscaled(model).machine, modes)
        state = [mapped[f"training/{i}"].clone() for i in range(len(mapped) - n_own)]
        training = trees.unflatten(json.loads(header["training"]), state)
        return Contents(model, training, int(header["format_version"]))


def _unscaled(model: nn.Module) -> Any:
    return model.base if isinstance(model, Scaled) else model


def _remember(machine: Model, modes: Tensor) -> None:
    width = sum(getattr(machine, "sizes", (0, getattr(machine, "n_hidden", 0)))[1::2])
    are_bits = machine.view().has_marginal
    dtype = torch.bool if are_bits else torch.float32
    if (
        modes.dtype != dtype
        or modes.shape[1:] != (width,)
        or not (len(modes) and modes.isfinite().all())
    ):
        raise ValueError(
            f"its {_MODES} are not rows of {width} {'booleans' if are_bits else 'numbers'}"
        )
    machine.modes = modes.clone()


@contextmanager
def _opened(path: PathLike) -> Iterator[tuple[Any, dict[str, str]]]:
    with Path(path).open("rb") as raw:
        start = raw.read(9)
    try:
        file = safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        if start[8:] == b"{" or len(start) < 9:
            raise ValueError(f"{path} is truncated or damaged: {error}.") from None
        hint = " It may be a pickle, which load never opens." * start.startswith((b"PK", b"\x80"))
        raise ValueError(f"{path} is not a fastrbm model file, nor safetensors.{hint}") from None
    with file:
        header = dict(file.metadata() or {})
        if header.get("format") != "fastrbm":
            raise ValueError(f"{path} is a safetensors file, but not a fastrbm model file.")
        version = header.get("format_version", "")
        if version.isdecimal() and float(version) > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, which is newer than this release's "
                f"{FORMAT_VERSION}. Upgrade fastrbm."
            )
        try:
            if version not in map(str, range(1, FORMAT_VERSION + 1)):
                raise ValueError(f"its format version is {version!r}")
            yield file, header
        except (*_MALFORMED, safetensors.SafetensorError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(f"{path} is damaged: {reason}.") from None


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    of_text = zlib.crc32("".join(header[name] for name in sorted(header)).encode())
    return f"{_data.checksum((tensors[name] for name in sorted(tensors)), of_text):08x}"
