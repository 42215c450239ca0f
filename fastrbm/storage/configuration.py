"""A model's kind and arguments as plain data, and the empty model that they describe."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm.flows.made import MADE
from fastrbm.models.categorical import CategoricalDBM, CategoricalRBM
from fastrbm.models.dbm import DBM, GaussianDBM
from fastrbm.models.piaf import PIAF
from fastrbm.models.rbm import RBM, GaussianRBM, RestrictedModel
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.scaled import Scaled
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.models.spins import SpinDBM, SpinRBM
from fastrbm.partition.trajectory import Trajectory

Configuration = dict[str, Any]

# These names are the file format's. They stay as they are if the classes change.
_KINDS: dict[str, tuple[type[nn.Module], tuple[str, ...]]] = {
    "RBM": (RBM, ("n_visible", "n_hidden")),
    "GaussianRBM": (GaussianRBM, ("n_visible", "n_hidden", "learn_variance")),
    "DBM": (DBM, ("sizes", "mean_field_steps")),
    "GaussianDBM": (GaussianDBM, ("sizes", "mean_field_steps", "learn_variance")),
    "SpinRBM": (SpinRBM, ("n_visible", "n_hidden")),
    "SpinDBM": (SpinDBM, ("sizes", "mean_field_steps")),
    "CategoricalRBM": (CategoricalRBM, ("n_visible", "n_hidden", "n_categories")),
    "CategoricalDBM": (CategoricalDBM, ("sizes", "mean_field_steps", "n_categories")),
    "SpikeSlabRBM": (SpikeSlabRBM, ("n_visible", "n_hidden", "modulated", "constrained")),
    "MADE": (MADE, ("n_features", "hidden", "n_outputs", "order", "activation")),
    "PIAF": (PIAF, ("base", "steps", "hidden", "activation", "standardise")),
    "Recurrent": (Recurrent, ("base", "hidden_size")),
    "Scaled": (Scaled, ("base", "columns")),
    "Trajectory": (Trajectory, ("models", "log_z")),
}

# An RBM's description has these only where they differ from the default.
_OPTIONAL = {"hidden_units": "bernoulli", "masked": False}

# The arguments that are no attribute of their model.
_DERIVED: dict[str, Callable[[Any], Any]] = {
    "base": lambda model: describe(model.base),
    "learn_variance": lambda model: isinstance(model.log_variance, nn.Parameter),
    "models": lambda trajectory: [*map(describe, trajectory.models)],
    "modulated": lambda model: model.log_modulation is not None,
    "order": lambda model: None if model.order is None else model.order.tolist(),
}

_WIDTHS = (
    "n_visible",
    "n_hidden",
    "sizes",
    "n_features",
    "hidden",
    "n_outputs",
    "hidden_size",
    "n_categories",
)


def describe(model: nn.Module) -> Configuration:
    for kind, (build, arguments) in _KINDS.items():
        if type(model) is build:
            values = {
                x: _DERIVED[x](model) if x in _DERIVED else getattr(model, x) for x in arguments
            }
            if isinstance(model, RestrictedModel):
                values |= {
                    x: y for x, usual in _OPTIONAL.items() if (y := getattr(model, x)) != usual
                }
            lists = {name: list(x) for name, x in values.items() if isinstance(x, tuple)}
            return {"kind": kind, **values, **lists}
    raise TypeError(
        f"Only fastrbm's own models can be saved, not a {type(model).__name__}, which load could "
        "not build. Pass the fastrbm model inside it, or save its state_dict with torch."
    )


def is_of_version_1(configuration: Configuration) -> bool:
    inner = [*filter(None, [configuration.get("base")]), *configuration.get("models", ())]
    return _OPTIONAL.keys().isdisjoint(configuration) and all(map(is_of_version_1, inner))


def skeleton(configuration: Configuration, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Build the model without storage or random draws, and check that these tensors fill it."""
    widest = max((max(x.shape, default=0) for x in tensors.values() if x.numel()), default=0)
    with torch.device("meta"):
        model = _build(configuration, widest, len(tensors))
    wanted = model.state_dict()
    if odd := wanted.keys() ^ tensors.keys():
        name = min(odd)
        raise ValueError(f"the tensor {name} is {'missing' if name in wanted else 'not expected'}")
    for name, tensor in tensors.items():
        like = wanted[name]
        if tensor.shape != like.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(like.shape)}")
        if not (
            tensor.dtype.is_floating_point
            if like.is_floating_point()
            else tensor.dtype == like.dtype
        ):
            raise ValueError(f"{name} has the dtype {tensor.dtype}")
    return model


def _build(configuration: Configuration, widest: int, n_tensors: int) -> nn.Module:
    """Even an empty model takes memory for each layer and column, so sizes are checked first."""
    arguments = dict(configuration)
    if (kind := arguments.pop("kind", None)) not in _KINDS:
        raise ValueError(f"{kind!r} is no kind of model that this release knows")
    build, names = _KINDS[kind]
    optional = _OPTIONAL.keys() if issubclass(build, RestrictedModel) else set()
    if odd := (arguments.keys() - optional) ^ set(names):
        raise ValueError(f"the arguments of its {kind} differ from this release's in {min(odd)}")
    for name in arguments.keys() & _WIDTHS:
        value = arguments[name]
        if (width := max(value, default=0) if isinstance(value, list) else value) > widest:
            raise ValueError(f"{name} claims {width} units, but no tensor has over {widest}")
    layers = len(arguments.get("sizes", arguments.get("hidden", ()))) + 1
    if (layers := layers * arguments.get("steps", 1)) > n_tensors:
        raise ValueError(f"it claims {layers} layers, but has only {n_tensors} tensors")
    if arguments.pop("masked", False):
        arguments["mask"] = torch.ones(
            arguments["n_visible"], arguments["n_hidden"], dtype=torch.bool
        )
    if "base" in arguments:
        arguments["base"] = _build(arguments["base"], widest, n_tensors)
    if models := arguments.get("models"):
        arguments["models"] = [_build(x, widest, n_tensors // len(models)) for x in models]
    return build(**arguments)
