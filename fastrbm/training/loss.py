"""Contrastive divergence, plain and persistent."""

from typing import Any, cast

import torch
from torch import Tensor

from fastrbm import _data, _ranks
from fastrbm._arguments import amount
from fastrbm._backends.choice import without_autocast
from fastrbm.models.model import Model, first_parameter
from fastrbm.models.recurrent import Recurrent
from fastrbm.sampling.sampler import Sampler
from fastrbm.training.chains import Chains
from fastrbm.training.phases import Phases, joined
from fastrbm.training.screening import screened
from fastrbm.training.step import Batch, Step
from fastrbm.training.transforms import Update
from fastrbm.views.protocol import Partial


class ContrastiveLoss(Chains):
    """The mean free energy of a batch, less that of the model's samples.

    Its gradient estimates that of the negative log-likelihood per row. Its value is no likelihood.
    A deep model's hidden layers are inferred by mean field for the batch. A `PIAF` adds its
    auxiliary loss, which trains its decoders alone, and a `Recurrent` model's rows are the frames.

    Args:
        sampler: Takes one step for each call, so ``Gibbs(steps=k)`` gives CD-k or PCD-k.
        persistent: Continue the chains from call to call (PCD), or start them at each batch (CD).
            By default they continue, except in a `Recurrent` model, which has one for each frame.
        n_chains: The number of chains; by default the rows of the batch that starts them.
        reweight: Weigh and resample persistent Gibbs chains as the parameters change. Plain PCD
            can fail badly on clustered data, so by default it is on for such chains. False gives
            plain PCD, and also turns the default of ``jump`` off.
        jump: Let persistent chains, or a `Recurrent` model's, jump between modes, both those of the
            data and those far from it. Without it, well-separated clusters can defeat reweighting
            and tempering. By default it is on where `fit` would turn it on, given the first batch.
        generator: By default torch's global one, from which each rank of a process group derives
            a stream of its own.

    Persistent chains are saved in the ``state_dict``, and stand still in evaluation mode. After a
    call, ``phases`` holds its rows, for `EnhancedGradient` and `AdaptiveRate`, ``info`` is what the
    sampler reported, and ``auxiliary_loss`` is a flow's.

    Example:
        >>> model = fastrbm.RBM(6, 4)
        >>> loss = ContrastiveLoss(model, fastrbm.Gibbs(steps=5))
        >>> loss(torch.ones(8, 6)).backward()
        >>> model.weight.grad.shape
        torch.Size([6, 4])
    """

    def __init__(
        self,
        model: Model | Recurrent,
        sampler: Sampler,
        persistent: bool | None = None,
        *,
        n_chains: int | None = None,
        reweight: bool | None = None,
        jump: bool | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(model, sampler, persistent, n_chains, reweight, jump, generator)

    def forward(self, batch: Any, lengths: Any = None) -> Tensor:
        """Return the loss in nats per row, for ``(..., n_visible)`` rows or for sequences."""
        model, like = self.model, first_parameter(self.model)
        if isinstance(model, Recurrent):
            sequences = model.sequences(batch, lengths, name="batch")
            frames, is_sound = screened(sequences.frames, model.base.domain, like)
            reduced = model.reduce(sequences._replace(frames=frames))
        elif lengths is not None:
            raise ValueError("lengths applies only to a Recurrent model.")
        else:
            rows, is_sound = screened(
                _data.as_rows("batch", batch, model.n_visible), model.domain, like
            )
            reduced = model.reduce(rows)
        with without_autocast(like.device), _data.unchecked():
            generator = self.generator or _ranks.own_stream(like.device)
            loss = self._contrast(reduced.machine, reduced.rows, generator)
        self.check_mixing(1)
        if reduced.auxiliary is not None:
            self.auxiliary_loss = reduced.auxiliary.detach()
            loss = loss - reduced.log_det + reduced.auxiliary
        # This has no gradient, so the parameters survive until the error comes.
        return loss if is_sound is None else loss.where(is_sound, torch.nan)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def descend(self, batch: Any, lengths: Any = None, *, rate: float) -> None:
        """Take a step of plain gradient descent on this loss, in place.

        It is the step of ``backward`` and ``torch.optim.SGD``, but leaves ``.grad`` alone.
        """
        learned = [x for x in self.model.parameters() if x.requires_grad]
        update = Update(torch.optim.SGD(learned, amount("rate", rate)))
        grads = [x.grad for x in learned]
        try:
            update.zero_grad()
            Step(self, update)(Batch(batch, lengths))
        finally:
            for parameter, grad in zip(learned, grads, strict=True):
                parameter.grad = grad

    def _contrast(self, model: Model, batch: Tensor, generator: torch.Generator | None) -> Tensor:
        phases, shares, state = self._draw(model, batch, generator)
        energies = model.state_energy(self._together(phases.data, phases.model)).flatten()
        n_rows, log_weights = batch.shape[0], phases.log_weights
        if shares is None:
            shares = torch.full_like(energies, 1 / n_rows)
            shares[n_rows:] = 1 / (n_rows - len(shares))
        data = batch.detach(), *phases.data[1:]
        if self.model.machine is not self.model:
            # Only here are a wrapped machine's rows and biases known together.
            with torch.no_grad():
                data = data[0], model(batch)
        self.phases, self.energies = (
            Phases(data, phases.model, log_weights, phases.hidden),
            energies.detach(),
        )
        if self.persistent and self.training:
            own = self.energies[n_rows:]
            weighing = torch.zeros_like(own) if log_weights is None else log_weights, own
            self.set_extra_state({**state, "weighing": weighing if self.reweight else None})
        elif self.jump and self.training:
            self.set_extra_state({**self.state(), "scouts": state["scouts"]})
        return energies @ shares

    def _together(self, data: Partial, samples: Partial) -> Partial:
        """One call for both phases packs the weights once, and its backward is a single product."""
        both = joined(data, samples)
        if isinstance(self.model, Recurrent):
            # Each frame and its chain share a row of the biases.
            return [cast(Tensor, both[0]).unflatten(0, (2, -1))]
        return both
