"""The chains of a contrastive loss: how they start, advance, jump and are saved."""

import math
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastrbm._arguments import count
from fastrbm._torch import are_transforms_active, tree_leaves, tree_map_only
from fastrbm.models.model import Model, first_parameter
from fastrbm.models.recurrent import Recurrent
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.sampler import Sampler, check_sampler
from fastrbm.sampling.tempering import ParallelTempering
from fastrbm.training import jumps, masks, population, states
from fastrbm.training.phases import Phases
from fastrbm.views.protocol import Partial

# A jump weighs every chain against every row that it proposes around.
_MOST_CENTRES = 1024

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


def can_jump(model: Model | Recurrent, sampler: Sampler, persistent: bool) -> bool:
    has_chains = persistent or isinstance(model, Recurrent)
    return has_chains and isinstance(sampler, Gibbs | ParallelTempering)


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


class Chains(nn.Module):
    """The part of `ContrastiveLoss` that draws both phases. It describes the arguments."""

    # Of the last call: the free energies of its data and then of its samples, and a flow's term.
    energies: Tensor | None = None
    auxiliary_loss: Tensor | None = None

    def __init__(
        self,
        model: Model | Recurrent,
        sampler: Sampler,
        persistent: bool | None,
        n_chains: int | None,
        reweight: bool | None,
        jump: bool | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__()
        if not isinstance(model, Model | Recurrent):
            name = type(model).__name__
            raise TypeError(f"model must be a fastrbm model, not {name}.{_HINTS.get(name, '')}")
        masks.refuse_pruned(model)
        self.model, self.sampler = model, check_sampler(sampler)
        if model.machine.is_deep and not hasattr(sampler, "joint"):
            raise TypeError("The sampler of a deep model needs a method joint(state).")
        persistent = resolve_persistent(model, persistent)
        if n_chains is not None and isinstance(model, Recurrent):
            raise ValueError("A Recurrent model takes no n_chains: it has one for each frame.")
        self.persistent, self.generator = persistent, generator
        self.n_chains = None if n_chains is None else count("n_chains", n_chains)
        model.machine.view().require_chains(
            (self.n_chains or 0) * getattr(sampler, "n_temperatures", 1)
        )
        if reweight and not is_persistent_gibbs(sampler, persistent):
            raise ValueError("reweight needs persistent chains and the Gibbs sampler.")
        if jump and not can_jump(model, sampler, persistent):
            raise ValueError(
                "jump needs persistent chains or a Recurrent model, and Gibbs or ParallelTempering."
            )
        self.reweight = is_persistent_gibbs(sampler, persistent) if reweight is None else reweight
        self._reweights_by_default = reweight is None
        # A jump that stays None is settled by the first batch.
        may_jump = can_jump(model, sampler, persistent) and reweight is not False
        self.jump = jump if may_jump else bool(jump)
        # Not buffers: DistributedDataParallel would overwrite every rank's chains with rank 0's.
        self.chains: Any = None
        self._weighing: tuple[Tensor, Tensor] | None = None  # log-weights, last free energies
        self._scouts: Tensor | None = None
        self.phases: Phases | None = None
        self.info: Any = None

    @property
    def is_in_place(self) -> bool:
        """Whether the chains stay in the same tensors. Another sampler's state may be anything."""
        return type(self.sampler) in (Gibbs, ParallelTempering)

    def _draw(
        self, model: Model, batch: Tensor, generator: torch.Generator | None
    ) -> tuple[Phases, Tensor | None, dict[str, Any]]:
        """Return both phases, any unequal shares of the loss, and the `state` that would go on."""
        sampler, data = self.sampler, model.data_state(batch, generator)
        if self.persistent and self.chains is not None:
            chains = _moved(self.chains, sampler.visible(self.chains), first_parameter(model))
        else:
            n_chains = self.n_chains or batch.shape[0]
            chains = sampler.init(model, n_chains, data=batch, generator=generator)
        log_weights = shares = scouts = None
        if self.reweight and self._weighing is not None:
            with torch.no_grad():
                now = model.state_energy(chains)
                chains, log_weights, shares = population.follow(
                    chains, self._weighing, now, data, generator
                )
        if self.jump is None:
            tempered = not is_persistent_gibbs(sampler, self.persistent)
            view = cast(jumps.Jumpable, model.view())
            self.jump = jumps.are_worthwhile(view, batch.detach(), tempered=tempered)
        if self.jump:
            chains, scouts = self._jump(model.view(), chains, data, generator)
        chains, self.info = sampler.step(model, chains, generator=generator)
        samples = sampler.joint(chains) if len(data) > 1 else (sampler.visible(chains),)  # type: ignore[attr-defined]
        hidden = cast(Gibbs, sampler).joint(chains)[1] if self.is_in_place else None
        return (
            Phases(data, samples, log_weights, hidden),
            shares,
            {"chains": chains, "scouts": scouts},
        )

    def _jump(
        self, view: Any, state: Any, data: Partial, generator: torch.Generator | None
    ) -> tuple[Any, Tensor]:
        jump = partial(jumps.jump, view, frames=isinstance(self.model, Recurrent))
        stride = math.ceil(len(cast(Tensor, data[0])) / _MOST_CENTRES)
        data = [x if x is None else x[::stride] for x in data]
        if not isinstance(self.sampler, ParallelTempering):
            return jump(state, data, self._scouts, generator)
        # Only the coldest rung has the model's law.
        cold, scouts = jump(self.sampler.joint(state), data, self._scouts, generator)
        rungs = zip(state["chains"], cold, strict=True)
        return {**state, "chains": tuple(torch.cat([x[:-1], y[None]]) for x, y in rungs)}, scouts

    def check_mixing(self, steps: int) -> None:
        """Give the warnings that a tempered sampler has held back for this many steps."""
        if isinstance(self.sampler, ParallelTempering) and self.chains is not None:
            self.sampler.check_swaps(self.chains, steps)

    def state(self) -> dict[str, Any]:
        """Return the chains as they lie in memory. This is no part of the public API."""
        return {"chains": self.chains, "weighing": self._weighing, "scouts": self._scouts}

    def get_extra_state(self) -> dict[str, Any]:
        return states.copied(self.state()) if self.is_in_place else self.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if self.chains is None and state["chains"] is not None:
            # Saved chains go on as they began, whatever the defaults would be.
            if self._reweights_by_default and state["weighing"] is None:
                self.reweight = False
            if self.jump is None:
                self.jump = state["scouts"] is not None
        if self.is_in_place and not are_transforms_active():
            if states.overwrite(self.state(), state):
                return
            state = states.copied(state)
        self.chains, self._weighing = state["chains"], state["weighing"]
        self._scouts = state["scouts"]
