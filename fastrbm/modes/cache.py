"""What a search found in a model, kept for as long as the model stays the same.

A search that is kept has random numbers of its own. So it is a function of the model, and a seeded
call gives the same result whether or not an earlier one has made it.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastrbm._backends import choice, precision
from fastrbm._ranks import seeded
from fastrbm._torch import tree_flatten
from fastrbm._transfers import send
from fastrbm.views.protocol import View

_Result = TypeVar("_Result")


class _Entry(NamedTuple):
    settings: list[Any]
    values: Tensor  # A copy, as a change through ``.data`` leaves no other trace
    results: dict[Hashable, Any]


# By the storage of a model's first parameter, so that an entry is freed with its model, and is no
# part of a pickle or a copy. Torch cannot swap a parameter that has a weak reference itself.
_ENTRIES: WeakKeyDictionary[torch.UntypedStorage, _Entry] = WeakKeyDictionary()


def kept(view: View, key: Hashable, search: Callable[[torch.Generator], _Result]) -> _Result:
    """Return the result of a search, which must hold none of the model's tensors."""
    leaves, structure = tree_flatten(view.for_jumps())
    parts = [*leaves, view.modes]
    tensors = [x for x in parts if isinstance(x, Tensor)]
    results, device = {}, tensors[0].device
    owners = [x.untyped_storage() for x in tensors if isinstance(x, torch.nn.Parameter)]
    # A user's own kind of unit may depend on more than its tensors.
    if owners and all(getattr(x, "kind", 0) is not None for x in view.for_jumps()[1]):
        settings = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in parts]
        settings += [structure, choice.forced(), precision.allowed_terms()]
        values = torch.cat([send(x.detach(), device).flatten() for x in tensors])
        entry = _ENTRIES.get(owners[0])
        if entry is None or entry.settings != settings or not torch.equal(entry.values, values):
            entry = _ENTRIES[owners[0]] = _Entry(settings, values, {})
        results = entry.results
    if key not in results:
        results[key] = search(seeded(0, device))
    return cast(_Result, results[key])
