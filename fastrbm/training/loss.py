"""Contrastive divergence, plain and persistent."""

from operator import itemgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastrbm import _ranks
from fastrbm._arguments import amount, count
from fastrbm._backends.choice import without_autocast
from fastrbm.models.dbm import DBM, DeepModel, GaussianDBM
from fastrbm.models.layered import LayeredModel
from fastrbm.models.model import Model
from fastrbm.models.rbm import RBM, GaussianRBM
from fastrbm.models.recurrent import Recurrent
from fastrbm.ops._contrast import contrast, descend, equal_shares, swept
from fastrbm.ops._shortcut import ON_CPU, is_open
from fastrbm.ops._stack_contrast import can_descend, descend_stack, is_unbatched, stack_contrast
from fastrbm.sampling.gibbs import Gibbs, GibbsInfo
from fastrbm.sampling.sampler import Sampler, check_sampler
from fastrbm.sampling.tempering import ParallelTempering
from fastrbm.training import jumps, population
from fastrbm.training.phases import Phases, joined
from fastrbm.views.stack import Partial

_RBM_PARAMETERS = itemgetter("weight", "visible_bias", "hidden_bias")
_STACKS, _ENERGIES = (GaussianRBM, DBM, GaussianDBM), {"free_energy", "state_energy"}
_HINTS = {
    "DistributedDataParallel": " Wrap the loss in DistributedDataParallel, and not the model.",
    "Scaled": " Pass model.base, and call the loss on model.encode(batch).",
}


def is_persistent_gibbs(sampler: Sampler, persistent: bool) -> bool:
    return persistent and isinstance(sampler, Gibbs)


def resolve_persistent(model: Model | Recurrent, persistent: bool | None) -> bool:
    if persistent and isinstance(model, Recurrent):
        raise ValueError(
            "A Recurrent model cannot keep persistent chains, as every frame has a distribution of "
            "its own. Leave persistent out, or pass False."
        )
    return not isinstance(model, Recurrent) if persistent is None else bool(persistent)


def can_jump(sampler: Sampler, persistent: bool) -> bool:
    return persistent and isinstance(sampler, Gibbs | ParallelTempering)


def _moved(chains: Any, visible: Tensor, like: Tensor) -> Any:
    """Follow a model that has changed its device or dtype."""
    if not visible.is_floating_point():
        tensors = (
            x for x in tree_leaves(chains) if isinstance(x, Tensor) and x.is_floating_point()
        )
        visible = next(tensors, like)
    if (visible.device, visible.dtype) == (like.device, like.dtype):
        return chains
    # A sampler's tallies and temperatures keep their own dtypes.
    return tree_map_only(
        Tensor, lambda x: x.to(like if x.dtype == visible.dtype else like.device), chains
    )


def _is_stack(model: Any) -> bool:
    """Whether `stack_contrast` knows the model's energy, and nothing must see its ops."""
    return is_open() and type(model) in _STACKS and _ENERGIES.isdisjoint(vars(model))


class _Drawn(NamedTuple):
    """The states of both phases and each row's share of the loss, then the chains' own state."""

    data: Any
    samples: Any
    shares: Tensor
    state: Any
    scouts: Tensor | None
    log_weights: Tensor | None


class ContrastiveLoss(nn.Module):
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
        super().__init__()
        if not isinstance(model, Model | Recurrent):
            name = type(model).__name__
            raise TypeError(f"model must be a fastrbm model, not {name}.{_HINTS.get(name, '')}")
        self.model, self.sampler = model, check_sampler(sampler)
        if isinstance(model, DeepModel) and not hasattr(sampler, "joint"):
            raise TypeError("The sampler of a deep model needs a method joint(state).")
        persistent = resolve_persistent(model, persistent)
        if n_chains is not None and isinstance(model, Recurrent):
            raise ValueError("A Recurrent model takes no n_chains: it has one for each frame.")
        self.persistent, self.generator = persistent, generator
        self.n_chains = None if n_chains is None else count("n_chains", n_chains)
        if self.n_chains:
            model.view().require_chains(self.n_chains * getattr(sampler, "n_temperatures", 1))
        if reweight and not is_persistent_gibbs(sampler, persistent):
            raise ValueError("reweight needs persistent chains and the Gibbs sampler.")
        if jump and not can_jump(sampler, persistent):
            raise ValueError("jump needs persistent chains of Gibbs or ParallelTempering.")
        self.reweight, self.jump = reweight, jump
        # Not buffers: DistributedDataParallel would overwrite every rank's chains with rank 0's.
        self.chains: Any = None
        self._weighing: tuple[Tensor, Tensor] | None = None  # log-weights, last free energies
        self._scouts: Tensor | None = None
        self.phases: Phases | None = None
        self.info: Any = None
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
            rows, like = self.model.checked_rows("batch", batch), next(self.model.parameters())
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

    def _direct_operands(self, batch: Any) -> tuple[Any, tuple[Tensor, ...], int, Any] | None:
        """Return the chains, parameters, sweeps and generator, if this is CD or PCD on an RBM."""
        if not is_open():
            return None
        # A module finds its parts by `__getattr__`, which is slow beside a small step.
        model, sampler, chains = self._modules["model"], self.sampler, self.chains
        if not self.persistent:
            chains = None if self.n_chains else (batch,)
        if type(sampler) is not Gibbs or self.reweight or self.jump or not self.training:
            return None
        if chains is None or type(model) is not RBM or not model.has_own_energy:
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
        if not (operands := self._direct_operands(batch)):
            return False
        chains, parameters, sweeps, generator = operands
        if not all(x.requires_grad and x.is_leaf for x in parameters):
            return False
        if state := descend(batch, chains, parameters, sweeps, rate, generator):
            self._keep(batch, state, sweeps)
        return state is not None

    def _descend_stack(self, batch: Any, rate: float) -> bool:
        model: Any = self._modules["model"]
        if not _is_stack(model) or self.reweight or self._forward_hooks or self._forward_pre_hooks:
            return False
        weights, biases, log_variance = model.tensors()
        parameters = [*weights, *biases, *([] if log_variance is None else [log_variance])]
        if not (can_descend(parameters) and is_unbatched(weights, parameters[len(weights) :])):
            return False
        rows = model.domain.typed(model.checked_rows("batch", batch), weights[0])
        with torch.no_grad(), without_autocast(rows.device):
            generator = self.generator or _ranks.own_stream(rows.device)
            drawn = self._draw(model, rows, weights[0], generator)
            descend_stack(drawn.data[::2], drawn.samples[::2], drawn.shares, parameters, rate)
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
        drawn = self._draw(model, batch, next(model.parameters()), generator)
        data, samples, shares = drawn[:3]
        fused = model.fused_contrast(batch, samples[0], shares)
        if not fused and _is_stack(model):
            fused = stack_contrast(data[::2], samples[::2], shares, *cast(DBM, model).tensors())
        if fused:
            loss, energies = fused
        else:
            energies = model.state_energy(self._together(data, samples)).flatten()
            loss = energies @ shares.to(energies)
        self._continue(drawn, energies.detach()[len(batch) :] if self.reweight else None)
        return loss

    def _continue(self, drawn: _Drawn, energies: Tensor | None) -> None:
        """Keep the chains for the next call, with their ``energies`` if they are weighed."""
        if not (self.persistent and self.training):
            return
        log_weights, weighing = drawn.log_weights, None
        if energies is not None:
            weighing = torch.zeros_like(energies) if log_weights is None else log_weights, energies
        vars(self).update(chains=drawn.state, _scouts=drawn.scouts, _weighing=weighing)

    def _draw(
        self, model: Model, batch: Tensor, like: Tensor, generator: torch.Generator | None
    ) -> _Drawn:
        sampler = self.sampler

        def fresh(n_chains: int) -> Any:
            if (
                type(sampler) is Gibbs
                and n_chains == len(batch)
                and isinstance(model, LayeredModel)
            ):
                return model.view().start(batch)  # Its rows are checked already.
            return sampler.init(model, n_chains, data=batch, generator=generator)

        if self.persistent and self.chains is not None:
            state = _moved(self.chains, sampler.visible(self.chains), like)
        else:
            state = fresh(self.n_chains or len(batch))
        n_chains = len(sampler.visible(state))
        log_weights = None
        if self.reweight and self._weighing is not None:
            with torch.no_grad():
                now = model.state_energy(state)
            log_weights, before = (x.to(now) for x in self._weighing)
            state, log_weights = population.follow(
                state, log_weights, before - now, lambda: fresh(n_chains), generator
            )
        data, scouts = model.data_state(batch), None
        if self.jump:
            state, scouts = self._jump(model, state, data, generator)
        state, info = sampler.step(model, state, generator=generator)

        samples = sampler.joint(state) if len(data) > 1 else (sampler.visible(state),)  # type: ignore[attr-defined]
        hidden, whole = data[1:], self.model
        if whole.machine is not whole:
            # Only here are a wrapped machine's rows and biases known together.
            with torch.no_grad():
                hidden = (model(batch),)
        vars(self).update(info=info, phases=Phases((batch.detach(), *hidden), samples, log_weights))
        n_rows, dtype = len(batch), torch.promote_types(like.dtype, torch.float32)
        if log_weights is None and dtype == torch.float32 and batch.is_cpu and is_open():
            shares = equal_shares(n_rows, n_chains)
        else:
            shares = batch.new_full((n_rows + n_chains,), 1 / n_rows, dtype=dtype)
            shares[n_rows:] = -1 / n_chains if log_weights is None else -log_weights.softmax(0)
        return _Drawn(data, samples, shares, state, scouts, log_weights)

    def _together(self, data: Partial, samples: Partial) -> Partial:
        """One call for both phases packs the weights once, and its backward is a single product."""
        both = joined(data, samples)
        if isinstance(self.model, Recurrent):
            # Each frame and its chain share a row of the biases.
            return [cast(Tensor, both[0]).unflatten(0, (2, -1))]
        return both

    def _jump(
        self, model: Model, state: Any, data: Partial, generator: torch.Generator | None
    ) -> tuple[Any, Tensor]:
        view = cast(jumps.Jumpable, model.view())
        if not isinstance(self.sampler, ParallelTempering):
            return jumps.jump(view, state, data, self._scouts, generator)
        # Only the coldest rung has the model's law.
        cold, scouts = jumps.jump(view, self.sampler.joint(state), data, self._scouts, generator)
        rungs = zip(state["chains"], cold, strict=True)
        return {**state, "chains": tuple(torch.cat([x[:-1], y[None]]) for x, y in rungs)}, scouts

    def get_extra_state(self) -> dict[str, Any]:
        return {"chains": self.chains, "weighing": self._weighing, "scouts": self._scouts}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.chains, self._weighing = state["chains"], state["weighing"]
        self._scouts = state["scouts"]
