"""Checking the arguments of a layered op once for each signature.

The checks read no values. So arguments that once passed them with nothing to convert vouch for any
others of the same kinds, shapes, dtypes, devices and layouts.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from fastrbm.units.categorical import Categorical
from fastrbm.units.codes import Codes, are_fused
from fastrbm.units.unit import Unit

Optionals = Sequence[Tensor | None]

_MOST_SIGNATURES = 256
_SEQUENCES = list, tuple
_describe = attrgetter("shape", "dtype", "device", "layout")


class Checked(NamedTuple):
    """A model and its state, in the form and the order in which they cross an op's schema."""

    batch: Sequence[int]
    state: Optionals
    weights: Sequence[Tensor]
    parameters: Sequence[Tensor]
    codes: Codes
    clamp: Optionals

    def run(self, op: Callable[..., Any], plain: Callable[..., Any], *arguments: Any) -> Any:
        """Call an op. A kind without kernels cannot cross its schema, so it skips that."""
        return (op if are_fused(self.codes) else plain)(*self, *arguments)


Check = Callable[[Any, Sequence[Tensor], Sequence[Unit], Any], Checked]

_passed: dict[Any, tuple[Sequence[int], Sequence[int]]] = {}


def _fields(layer: Unit) -> Iterable[Any]:
    """Return a layer's parameters and its scale, as `codes.flatten` orders them."""
    if type(layer).kind is None:
        raise TypeError("A kind without kernels has no signature.")
    return layer.tensors().values() if type(layer) is Categorical else vars(layer).values()


def checked(
    check: Check,
    state: Optionals,
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    clamp: Optionals | None = None,
) -> Checked:
    """Return ``check(state, weights, layers, clamp)``, without the work if the answer is known."""
    # The compiler traces the checks once, and its guards then do this job.
    if is_compiling():
        return check(state, weights, layers, clamp)
    try:
        held = [None] * len(state) if clamp is None else clamp
        kinds = [x.bias.shape if type(x) is Categorical else type(x) for x in layers]
        fields = [x for layer in layers for x in _fields(layer)]
        given = [*state, *weights, *fields, *held]
        lists = type(state), type(weights), type(layers), type(held), len(state), len(weights)
        signature = check, *lists, *kinds, *[x if x is None else _describe(x) for x in given]
        known: Any = _passed.get(signature)
    except (AttributeError, LookupError, RuntimeError, TypeError):
        # Numbers, symbolic sizes and most mistakes have no signature.
        known = False
    if known is False:
        return check(state, weights, layers, clamp)
    parameters = [x for x in fields if x is not None]
    if known:
        return Checked(known[0], state, weights, parameters, known[1], held)
    call = check(state, weights, layers, clamp)
    kept = all(map(is_, (*call.state, *call.weights), (*state, *weights)))
    # A categorical bias is a new view each time.
    alike = [*map(_describe, call.parameters)] == [*map(_describe, parameters)]
    if {*lists[:4]} <= {*_SEQUENCES} and kept and alike:
        if len(_passed) >= _MOST_SIGNATURES:
            _passed.clear()
        _passed[signature] = tuple(call.batch), tuple(call.codes)
    return call
