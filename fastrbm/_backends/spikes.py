"""A spike-and-slab RBM with all but its spikes integrated out, and whether that is possible.

With the visibles integrated out, the slabs given the spikes h are Gaussian, of precision
``M = I - H Wᵀ diag(1 / t) W H`` for ``t = λ + Φ h``. Z is finite exactly when M is positive
definite for every h.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm._arguments import normal
from fastrbm._backends.slabs import Slabs

# States are taken a few at a time, so that no tensor has many more elements than this.
_ELEMENTS = 2**22


def certify(model: Slabs) -> None:
    """Raise unless a float64 model is sure to have a finite Z.

    A spike's modulation pays for the share ``1 / q`` of its coupling, with ``q = Σ W² / Φ`` over
    the visibles. It is enough that the precision λ pays for the rest of every spike's at once.
    """
    tensors = model.weight, model.precision, model.slab_mean, model.modulation
    if not all(x is None or x.isfinite().all() for x in tensors) or not model.precision.min() > 0:
        raise ValueError("The model has no likelihood, as its parameters are not all finite.")
    scaled = model.weight * model.precision.rsqrt()[:, None]
    if model.modulation is not None:
        q = (model.weight.square() / model.modulation).where(model.weight != 0, 0).sum(0)
        scaled = scaled * (1 - 1 / q).clamp(min=0).sqrt()
    # Power iteration would underestimate the norm, and so prove nothing.
    gram = scaled.T @ scaled if scaled.shape[1] <= scaled.shape[0] else scaled @ scaled.T
    norm = math.sqrt(max(torch.linalg.eigvalsh(gram)[-1].item(), 0))
    if not norm < 1:
        raise ValueError(
            "The model has no likelihood, as its Z may be infinite: its weights are too large for "
            f"its precision. Their scaled spectral norm is {norm:.6g}, and must be below 1. A "
            "float32 or float64 SpikeSlabRBM with constrained=True keeps it so."
        )


class Reals(NamedTuple):
    """The visibles and the slabs given the spikes, which are jointly Gaussian. All is float64.

    Without the slabs' pull, the visibles would be independent, with ``mean`` and ``variance``. One
    that is clamped has no variance. The tensors but ``weight`` broadcast against ``(..., units)``.
    """

    weight: Tensor
    mean: Tensor | float
    variance: Tensor
    slab_mean: Tensor
    spikes: Tensor

    def _factored(self) -> tuple[Tensor, Tensor]:
        """Return the Cholesky factor C of M, and C⁻¹ times the slabs' linear term."""
        weight, spikes, pull = self.weight, self.spikes, self.slab_mean
        gram = (weight.T * self.variance[..., None, :]) @ weight
        identity = torch.eye(spikes.shape[-1], dtype=spikes.dtype, device=spikes.device)
        factor = torch.linalg.cholesky_ex(
            identity - gram * spikes[..., None, :] * spikes[..., None]
        ).L
        if isinstance(self.mean, Tensor):
            pull = pull + self.mean @ weight
        return factor, torch.linalg.solve_triangular(
            factor, (pull * spikes)[..., None], upper=False
        )

    def log_gain(self) -> Tensor:
        """Return the log of the integral over the slabs, against that of standard normal ones."""
        factor, whitened = self._factored()
        return 0.5 * whitened.square().sum((-2, -1)) - factor.diagonal(0, -2, -1).log().sum(-1)

    def placed(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the visibles and the slabs that lie these standard normals from their means."""
        n_visible, (factor, whitened) = len(self.weight), self._factored()
        if noise is not None:
            whitened = whitened + noise[..., n_visible:, None]
        slab = torch.linalg.solve_triangular(factor.mT, whitened, upper=True)[..., 0]
        visible = self.mean + (slab * self.spikes) @ self.weight.T * self.variance
        if noise is not None:
            visible = visible + noise[..., :n_visible] * self.variance.sqrt()
        return visible, slab


class Spikes:
    """Of a model with a finite Z, whose ``visible`` is the visibles' origin.

    Spikes are float64 ``(..., n_hidden)``.
    """

    def __init__(self, model: Slabs) -> None:
        self.model = model

    def _pieces(self, spikes: Tensor) -> Iterator[Reals]:
        model, (n_visible, n_hidden) = self.model, self.model.weight.shape
        size = max(1, _ELEMENTS // (n_hidden * max(n_visible, n_hidden)))
        for piece in torch.split(spikes.reshape(-1, n_hidden), size):
            yield Reals(
                model.weight, 0.0, 1 / precision_given(model, piece), model.slab_mean, piece
            )

    @torch.no_grad()
    def log_mass(self, spikes: Tensor) -> Tensor:
        """Return ``log ∫ exp(-E) dv ds``."""
        masses = [x.log_gain() + 0.5 * x.variance.log().sum(-1) for x in self._pieces(spikes)]
        constant = 0.5 * sum(self.model.weight.shape) * math.log(2 * math.pi)
        bias = (self.model.spike_bias - 0.5 * self.model.slab_mean**2).where(spikes != 0, 0).sum(-1)
        return torch.cat(masses).view(spikes.shape[:-1]) + bias + constant

    @torch.no_grad()
    def visible_mean(self, spikes: Tensor) -> Tensor:
        return self.model.visible + torch.cat([x.placed()[0] for x in self._pieces(spikes)])

    @torch.no_grad()
    def draw(self, spikes: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return visibles and slabs from their exact law, given a matrix of spikes."""
        noise = normal(spikes.new_empty(len(spikes), sum(self.model.weight.shape)), generator)
        pieces = [*self._pieces(spikes)]
        results = map(Reals.placed, pieces, noise.split([len(x.spikes) for x in pieces]))
        visible, slab = map(torch.cat, zip(*results, strict=True))
        return self.model.visible + visible, slab


def precision_given(model: Slabs, spikes: Tensor) -> Tensor:
    """Return the visibles' precision, given the spikes and the slabs."""
    if model.modulation is None:
        return model.precision
    return model.precision + spikes @ model.modulation.T
