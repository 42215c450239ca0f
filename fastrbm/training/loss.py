"""Contrastive divergence, plain and persistent."""

from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from fastrbm import _ranks
from fastrbm._arguments import amount
from fastrbm._backends.choice import without_autocast
from fastrbm.models.layered import LayeredModel
from fastrbm.models.model import Model, first_parameter
from fastrbm.models.rbm import RBM, GaussianRBM
from fastrbm.models.recurrent import Recurrent
from fastrbm.ops._contrast import contrast, descend, equal_shares, swept
from fastrbm.ops._shortcut import ON_CPU, is_open
from fastrbm.ops._stack_contrast import can_descend, descend_gaussian, descend_stack, is_unbatched
from fastrbm.sampling.gibbs import Gibbs, GibbsInfo
from fastrbm.sampling.sampler import Sampler
from fastrbm.training.chains import Chains
from fastrbm.training.phases import Phases, joined
from fastrbm.views.stack import Partial

_RBM_PARAMETERS = itemgetter("weight", "visible_bias", "hidden_bias")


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
            can fail badly on clustered data without it.
        jump: Let persistent chains jump between modes, both those of the batch and those far from
            any data. Without it, well-separated clusters can defeat reweighting and tempering.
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
        reweight: bool = False,
        jump: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(model, sampler, persistent, n_chains, reweight, jump, generator)
        self.auxiliary_loss: Tensor | None = None

    def forward(self, batch: Any, lengths: Any = None) -> Tensor:
        """Return the loss in nats per row, for ``(..., n_visible)`` rows or for sequences."""
        if lengths is None and (loss := self._contrast_directly(batch)) is not None:
            return loss
        if isinstance(self.model, Recurrent):
            reduced = self.model.reduce(batch, lengths)
        elif lengths is not None:
            raise ValueError("lengths applies only to a Recurrent model.")
        else:
            rows, like = self.model.checked_rows("batch", batch), first_parameter(self.model)
            reduced = self.model.reduce(self.model.domain.typed(rows, like))
        device = reduced.rows.device
        with without_autocast(device):
            generator = self.generator or _ranks.own_stream(device)
            loss = self._contrast(reduced.machine, reduced.rows, generator)
        if reduced.auxiliary is None:
            return loss
        self.auxiliary_loss = reduced.auxiliary.detach()
        return loss - reduced.log_det + reduced.auxiliary

    def descend(self, batch: Any, lengths: Any = None, *, rate: float) -> None:
        """Take a step of plain gradient descent on this loss, in place.

        It is the step of ``backward`` and ``torch.optim.SGD``, but leaves ``.grad`` alone. For an
        `RBM` under `Gibbs` on the CPU it needs neither, which saves most of a small step's time,
        and then runs no hooks. A `GaussianRBM`, `DBM` or `GaussianDBM` there goes around them too,
        unless it has hooks or is reweighted.
        """
        rate, model = amount("rate", rate), self.model
        if (
            lengths is None
            and getattr(self.forward, "__func__", None) is ContrastiveLoss.forward
            and (self._descend_directly(batch, rate) or self._descend_stack(batch, rate))
        ):
            return
        learned: list[Tensor] = [x for x in model.parameters() if x.requires_grad]
        with torch.inference_mode(False), torch.enable_grad():
            grads = torch.autograd.grad(self(batch, lengths), learned, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_add_(learned, grads, alpha=-rate)

    def _direct_operands(
        self, batch: Any, *, gaussian: bool = False
    ) -> tuple[Any, tuple[Tensor, ...], int, Any] | None:
        """Return the chains, parameters, sweeps and generator, if this is CD or PCD on an RBM."""
        if not is_open():
            return None
        # A module finds its parts by `__getattr__`, which is slow beside a small step.
        model, sampler, chains = self._modules["model"], self.sampler, self.chains
        if not self.persistent:
            chains = None if self.n_chains else (batch,)
        if type(sampler) is not Gibbs or self.reweight or self.jump or not self.training:
            return None
        if chains is None or type(model) is not (GaussianRBM if gaussian else RBM):
            return None
        if not (model.is_plain_stack if gaussian else model.has_own_energy):
            return None
        try:
            parameters = _RBM_PARAMETERS(model._parameters)
        except KeyError:
            return None
        if not parameters[0].is_cpu:
            return None
        generator = self.generator or _ranks.own_stream(ON_CPU.device)
        return chains[0], parameters, sampler.steps, generator

    def _keep(self, batch: Tensor, state: tuple[Tensor, ...], sweeps: int) -> None:
        # Setting a module's attributes one by one would take a tenth of a small step.
        vars(self).update(
            chains=state if self.persistent else None,
            phases=Phases((batch.detach(),), state[:1]),
            info=GibbsInfo(sweeps),
        )

    def _descend_directly(self, batch: Any, rate: float) -> bool:
        gaussian = type(model := self._modules["model"]) is GaussianRBM
        if not (operands := self._direct_operands(batch, gaussian=gaussian)):
            return False
        chains, parameters, sweeps, generator = operands
        if not all(x.requires_grad and x.is_leaf for x in parameters):
            return False
        if gaussian:
            parameters = *parameters, cast(GaussianRBM, model).log_variance
            if self._forward_hooks or self._forward_pre_hooks or not can_descend(parameters):
                return False
        step = descend_gaussian if gaussian else descend
        if state := step(batch, chains, parameters, sweeps, rate, generator):
            self._keep(batch, state, sweeps)
        return state is not None

    def _descend_stack(self, batch: Any, rate: float) -> bool:
        model = self._modules["model"]
        if not (is_open() and isinstance(model, LayeredModel) and model.is_plain_stack):
            return False
        if self.reweight or self._forward_hooks or self._forward_pre_hooks:
            return False
        weights, biases, log_variance = tensors = model.tensors()
        parameters = [*weights, *biases, *([] if log_variance is None else [log_variance])]
        if not (can_descend(parameters) and is_unbatched(weights, parameters[len(weights) :])):
            return False
        rows = model.domain.typed(model.checked_rows("batch", batch), weights[0])
        with torch.no_grad(), without_autocast(rows.device):
            generator = self.generator or _ranks.own_stream(rows.device)
            drawn = self._draw(model, rows, generator, tensors.view())
            descend_stack(drawn.data, drawn.samples[::2], drawn.shares, parameters, rate)
        self._continue(drawn, None)
        return True

    def _contrast_directly(self, batch: Any) -> Tensor | None:
        if not ((operands := self._direct_operands(batch)) and (state := swept(batch, *operands))):
            return None
        _, parameters, sweeps, _ = operands
        shares = equal_shares(batch.shape[0], state[0].shape[0])
        if fused := contrast(batch, state[0], shares, parameters):
            loss = fused[0]
        else:
            model = cast(RBM, self.model)
            rows = torch.cat([model.checked_rows("batch", batch), state[0]])
            with without_autocast(rows.device):
                loss = model.free_energy(rows).dot(shares)
        self._keep(batch, state, sweeps)
        return loss

    def _contrast(self, model: Model, batch: Tensor, generator: torch.Generator | None) -> Tensor:
        drawn = self._draw(model, batch, generator)
        data, samples, shares = drawn[:3]
        means: list[Tensor] = []
        if fused := model.fused_contrast(data, samples, shares):
            loss, energies, *means = fused
        else:
            energies = model.state_energy(self._together(data, samples)).flatten()
            loss = energies @ shares.to(energies)
        if (whole := self.model).machine is not whole:
            # Only here are a wrapped machine's rows and biases known together.
            with torch.no_grad():
                features = means[0].clone() if means and len(data) == 1 else model(batch)
            vars(self)["phases"] = Phases((batch.detach(), features), samples, drawn.log_weights)
        self._continue(drawn, energies.detach()[len(batch) :] if self.reweight else None)
        return loss

    def _together(self, data: Partial, samples: Partial) -> Partial:
        """One call for both phases packs the weights once, and its backward is a single product."""
        both = joined(data, samples)
        if isinstance(self.model, Recurrent):
            # Each frame and its chain share a row of the biases.
            return [cast(Tensor, both[0]).unflatten(0, (2, -1))]
        return both
