"""What an op hands to a backend, and what a backend must offer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.jumps import Jump
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.resampling import Population
from fastrbm._torch import tree_map_only
from fastrbm.units.categorical import Categorical
from fastrbm.units.states import as_means, categories_of, unit_mask
from fastrbm.units.unit import Unit

if TYPE_CHECKING:
    from fastrbm._backends.slabs import Slabs

HALVES = (torch.bfloat16, torch.float16)


@dataclass(eq=False)
class Problem:
    """Layers, their couplings and a state, on one device.

    All are float64, or else float32 but for the weights, which may also be of half precision, and
    for a categorical layer's indices. Its clamp has a column for each site.
    ``terms`` is the number of bfloat16 terms that a GPU kernel may split a float32 factor into.
    """

    batch: Sequence[int]
    state: Sequence[Tensor | None]
    weights: Sequence[Tensor]
    layers: Sequence[Unit]
    clamp: Sequence[Tensor | None]
    base: Sequence[Unit] = ()
    terms: int = 3

    @property
    def device(self) -> torch.device:
        return self.weights[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that is computed in."""
        return torch.float64 if self.weights[0].dtype == torch.float64 else torch.float32

    @property
    def rows(self) -> int:
        return math.prod(self.batch)

    def sizes(self) -> list[int]:
        sizes = [self.weights[0].shape[0], *(weight.shape[1] for weight in self.weights)]
        if any(weight.shape != tuple(sizes[i : i + 2]) for i, weight in enumerate(self.weights)):
            raise ValueError("The shapes of the weights do not follow on from each other.")
        return sizes

    def shapes(self) -> list[tuple[int, ...]]:
        """Return the full shape of each layer's units."""
        return [(*self.batch, size) for size in self.sizes()]

    def columns(self) -> list[int]:
        """Return the number of each layer's sites, or else of its units."""
        pairs = zip(self.sizes(), self.layers, strict=True)
        return [size // categories_of(layer) for size, layer in pairs]

    def sample_shapes(self) -> list[tuple[int, ...]]:
        return [(*self.batch, width) for width in self.columns()]

    @property
    def has_sites(self) -> bool:
        return any(isinstance(layer, Categorical) for layer in self.layers)

    def relaxed(self) -> "Problem":
        """Return the problem with a probability and a clamp for each category of a site."""
        if not self.has_sites:
            return self
        pairs = zip(self.layers, self.state, strict=True)
        state = [None if x is None else as_means(layer, x) for layer, x in pairs]
        return replace(self, state=state, clamp=list(map(unit_mask, self.layers, self.clamp)))

    def order(self) -> list[int]:
        """Return the layers in the order of a sweep: the odd ones, then the even ones."""
        return [*range(1, len(self.layers), 2), *range(0, len(self.layers), 2)]

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        return self.weights[0].new_empty(shape, dtype=dtype or self.dtype)

    def widened(self) -> "Problem":
        """Return the problem with any half-precision weights as float32."""
        for weight in self.weights:
            if weight.dtype in HALVES:
                return replace(self, weights=[x.float() for x in self.weights])
        return self

    def map(self, function: Callable[[Tensor], Tensor]) -> "Problem":
        """Return the problem with ``function`` applied to each tensor."""

        def each(tensors: Sequence[Any]) -> list[Any]:
            return [None if x is None else function(x) for x in tensors]

        layers, base = tree_map_only(Tensor, function, ([*self.layers], [*self.base]))
        mapped = each(self.state), each(self.weights), layers, each(self.clamp), base
        return Problem(self.batch, *mapped, self.terms)


class Ladder(NamedTuple):
    """The rungs that the first batch axis of a problem stands on.

    No parameter or mask of the problem varies along that axis.
    """

    betas: Tensor
    parity: Tensor  # A lone int64: the first round tries the pairs (j, j + 1) with j + parity even.
    headings: Tensor  # Contiguous int64 of the batch's shape: see `swaps.count_round_trips`.


class Tempered(NamedTuple):
    """The state, in the order of the rungs, and int64 tallies."""

    state: list[Tensor]
    accepted: Tensor  # (rungs - 1, ...)
    headings: Tensor  # (rungs, ...)
    round_trips: Tensor  # (...)


class Exchange(NamedTuple):
    """Contiguous tensors: ``(rungs, ..., *)`` states of any dtype, and what decides their swaps."""

    state: Sequence[Tensor]
    log_ratio: Tensor  # float64, (rungs - 1, ...)
    parity: Tensor
    key: Tensor


class Backend(Protocol):
    """Results are new contiguous tensors. Bad values raise the errors of ``values``."""

    @property
    def name(self) -> str: ...

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Say why this backend cannot take weights of ``dtype`` on ``device``, if it cannot."""

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]: ...

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the final state, and the change in the float64 log-weights."""

    def tempered_gibbs(
        self, problem: Problem, key: Tensor, ladder: Ladder, steps: int
    ) -> Tempered: ...

    def replica_exchange(self, exchange: Exchange) -> tuple[list[Tensor], Tensor]:
        """Return the state, and a boolean of the shape of ``log_ratio`` for each swap made."""

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]: ...

    def energy(self, problem: Problem) -> Tensor: ...

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        """Return the free energy, and the hidden means or else an empty tensor."""

    def gradients(
        self, problem: Problem, grad: Tensor, means: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor]:
        """Return the needed first derivatives of an energy, as `gradients.of_energy` does."""

    # The functions of the same names in `philox`, `resampling`, `jumps`, `slabs` and `flows`
    # specify these.

    def uniforms(self, stream: Uniforms) -> Tensor: ...

    def bernoulli(self, coins: Coins) -> Tensor: ...

    def resample(self, population: Population) -> list[Tensor]: ...

    def jump(self, job: Jump, key: Tensor) -> tuple[Tensor, Tensor]: ...

    def spike_slab_gibbs(self, model: "Slabs", key: Tensor, steps: int) -> list[Tensor]: ...

    def spike_slab_anneal(self, model: "Slabs", key: Tensor, betas: Tensor) -> list[Tensor]: ...

    def masked_linear(self, layer: Masked) -> Tensor: ...

    def masked_linear_gradients(
        self, layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool]
    ) -> list[Tensor]: ...

    def gated_affine(self, step: Gated) -> tuple[Tensor, Tensor]: ...

    def gated_affine_gradients(
        self, step: Gated, grad_y: Tensor, grad_log_det: Tensor
    ) -> list[Tensor]: ...

    def made_inverse(self, network: Autoregression) -> Tensor: ...
