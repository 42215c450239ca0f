"""A pairwise inverse autoregressive flow over a continuous RBM (Liu, Xie and Wang, 2019)."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fastrbm._arguments import count
from fastrbm._backends.choice import without_autocast
from fastrbm._backends.faults import is_asynchronous
from fastrbm._data import is_traced, skips_checks
from fastrbm.flows.pairwise import Encoded, PairwiseStep
from fastrbm.models.flow_conditional import FlowConditional
from fastrbm.models.model import Model, Reduced, rebound, sound
from fastrbm.models.rbm import GaussianRBM, require_binary_hiddens
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.sampling.sampler import Sampler
from fastrbm.views.encoded import EncodedView
from fastrbm.views.protocol import Conditional, View, checked_log_z

# A data set is encoded this many rows at a time.
_CHUNK = 4096


class PIAF(Model):
    """``p(v) = p_base(y) |det ∂y/∂v|``, where ``y`` is ``v`` after the flow's encoders.

    Z is the base's, and a sampler's chains lie in the base's space, from which `decode` brings
    them. Each step also has a decoder, which learns to undo its encoder roughly, in one pass.

    Args:
        base: A `GaussianRBM` or a `SpikeSlabRBM`. It becomes ``.base``, and is not copied.
        steps: The flow's steps, which take the columns forwards and backwards in turn.
        hidden: The sizes of the hidden layers of each step's two `MADE` networks.
        activation: Theirs. The paper's is "relu", which lets a gate grow without bound on a row
            unlike the training data.
        standardise: The flow takes ``(v - location) / scale``, two buffers that start as 0 and 1.
            With this, `fit` sets them from the data for a fresh model. Without, the data's standard
            deviations should be 1 or less, as an encoder can only expand.

    Example:
        >>> model = PIAF(fastrbm.GaussianRBM(6, 4), hidden=(16, 16))
        >>> y, log_det = model.encode(torch.ones(5, 6))
        >>> torch.allclose(model.decode(y), torch.ones(5, 6))
        True
    """

    location: Tensor
    scale: Tensor
    # These take the flow's result to the units of a base that was trained before it was wrapped.
    base_location: Tensor
    base_scale: Tensor

    def __init__(
        self,
        base: GaussianRBM | SpikeSlabRBM,
        *,
        steps: int = 1,
        hidden: Sequence[int] = (512, 512, 512),
        activation: str = "tanh",
        standardise: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(base, GaussianRBM | SpikeSlabRBM):
            raise TypeError(
                f"base must be a GaussianRBM or a SpikeSlabRBM, not {type(base).__name__}. For "
                "sequences, put Recurrent outside PIAF."
            )
        require_binary_hiddens(base)
        self.base, self.n_visible, self.n_hidden = base, base.n_visible, base.n_hidden
        self.standardise, like = bool(standardise), base.visible_bias.detach()
        self.steps = count("steps", steps)
        self.flow = nn.ModuleList(
            PairwiseStep(
                self.n_visible, hidden, activation=activation, reverse=i % 2 == 1, like=like
            )
            for i in range(self.steps)
        )
        first = self._steps()[0].encoder
        self.hidden, self.activation = first.hidden, first.activation
        for prefix in ("", "base_"):
            self.register_buffer(f"{prefix}location", torch.zeros_like(like))
            self.register_buffer(f"{prefix}scale", torch.ones_like(like))

    def _steps(self) -> list[PairwiseStep]:
        return cast(list[PairwiseStep], list(self.flow))

    def _encoded(
        self, visible: Any, *, precise: bool = True
    ) -> tuple[Tensor, Tensor, list[Encoded]]:
        x, results = (self._visible(visible) - self.location) / self.scale, []
        # Coarser networks would give a density that does not match the exact inverse.
        with without_autocast(x.device) if precise else nullcontext():
            for step in self._steps():
                results.append(step(x))
                x = results[-1].y
        start = (self.base_scale.log() - self.scale.log()).sum(dtype=results[0].log_det.dtype)
        log_det = sum((result.log_det for result in results), start)
        return self.base_location.addcmul(self.base_scale, x), log_det, results

    def encode(self, visible: Any) -> tuple[Tensor, Tensor]:
        """Return ``y`` as ``(..., n_visible)``, and ``log |det ∂y/∂v|`` as ``(...)``."""
        y, log_det, _ = self._encoded(visible)
        return sound(self, y), log_det

    def decode(self, y: Any, *, exact: bool = True) -> Tensor:
        """Undo `encode`: exactly, without gradient, or else by the decoders."""
        x = (self._visible(y) - self.base_location) / self.base_scale
        with without_autocast(x.device):
            for step in reversed(self._steps()):
                x = step.decode(x, exact=exact)
        return sound(self, self.location + self.scale * x)

    def auxiliary_loss(self, visible: Any) -> Tensor:
        """Return the decoders' L1 distance from the encoders: ``(..., n_visible) -> (...)``."""
        with torch.no_grad():
            *_, results = self._encoded(visible)
        with without_autocast(self.scale.device):
            return self._auxiliary(results)

    def _auxiliary(self, results: list[Encoded]) -> Tensor:
        pairs = zip(self._steps(), results, strict=True)
        first, *others = [step.auxiliary_loss(result) for step, result in pairs]
        return sum(others, first)

    @property
    def machine(self) -> Model:
        return self.base

    @property
    def base_spread(self) -> Tensor:
        """The standard deviations of the base's visibles, given hidden units that are off."""
        base = self.base
        logs = base.log_variance if isinstance(base, GaussianRBM) else -base.log_precision
        return (logs / 2).exp()

    def view(self) -> View:
        return cast(View, EncodedView(self.base.view(), self.encoded_rows))

    @torch.no_grad()
    def encoded_rows(self, name: str, data: Any) -> Tensor:
        chunks = torch.split(self.checked_rows(name, data), _CHUNK)
        return torch.cat([self.encode(chunk.to(self.scale))[0] for chunk in chunks])

    def reduce(self, rows: Tensor) -> Reduced:
        y, log_det, results = self._encoded(rows, precise=False)
        # Where a look would wait for the device, the loss is NaN instead.
        if not (skips_checks() or is_asynchronous(y.device) or y.isfinite().all()):
            raise ValueError("The flow took a row of the batch to inf or NaN.")
        return Reduced(self.base.snapshot(), y, log_det.mean(), self._auxiliary(results).mean())

    def snapshot(self) -> Self:
        return rebound(self, base=self.base.snapshot())

    @property
    def shift_sizes(self) -> tuple[int, ...]:
        return self.base.shift_sizes

    def shifted(self, *shifts: Tensor) -> Self:
        return rebound(self, base=self.base.shifted(*shifts))

    def of_rows(self, rows: Tensor | slice) -> Self:
        return rebound(self, base=self.base.of_rows(rows))

    def free_energy(self, visible: Any) -> Tensor:
        """Return the base's free energy less the log-determinant: ``(..., n_visible) -> (...)``."""
        y, log_det = self.encode(visible)
        return self.base.free_energy(y) - log_det

    def log_prob(self, visible: Any, *, log_z: float | Tensor) -> Tensor:
        """Return ``log p(v)`` in nats per row, given log Z from `exact_log_z` or `ais`."""
        y, log_det = self.encode(self._valid(self._visible(visible)))
        # A row can be so far from the data that the flow takes it past the largest float.
        lost = ~y.isfinite().all(-1)
        result = self.base.log_prob(y.masked_fill(lost[..., None], 0), log_z=0.0) + log_det
        lost = lost | result.isnan()
        if (
            not is_traced()
            and lost.any()
            and not all(x.isfinite().all() for x in self.parameters())
        ):
            raise ValueError("The model has no likelihood, as its parameters are not all finite.")
        return result.masked_fill(lost, -torch.inf) - checked_log_z(log_z)

    def forward(self, visible: Any) -> Tensor:
        """Return the base's features of the encoded rows."""
        features: Tensor = self.base(self.encode(visible)[0])
        return features

    def reconstruct(self, visible: Any, *, exact: bool = True) -> Tensor:
        """Encode, reconstruct with the base, and `decode`."""
        return self.decode(self.base.reconstruct(self.encode(visible)[0]), exact=exact)

    @torch.no_grad()
    def sample(
        self,
        n: int,
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        data: Any = None,
        generator: torch.Generator | None = None,
        exact: bool = True,
    ) -> Tensor:
        """Sample the base and `decode`. Only exact samples follow the density of `log_prob`."""
        y = super().sample(n, steps=steps, sampler=sampler, data=data, generator=generator)
        return self.decode(y, exact=exact)

    def remembering(self, modes: Tensor) -> Self:
        return rebound(self, base=self.base.remembering(modes))

    def given(self, visible: Tensor, observed: Tensor) -> Conditional:
        return FlowConditional(self, visible, observed)

    def impute(
        self,
        visible: Any,
        observed: Any = None,
        *,
        sample: bool = False,
        steps: int = 500,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Fill in the missing values as `GaussianRBM.impute` does, by Langevin steps."""
        with torch.inference_mode(False):
            return super().impute(
                visible, observed, sample=sample, steps=steps, generator=generator
            )
