"""The chains with which `fit` draws the negative phase, unless it is told otherwise."""

import math
from typing import cast

from fastrbm import _memory
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.sampling.sampler import Sampler
from fastrbm.training import jumps
from fastrbm.training.batches import Batches
from fastrbm.training.chains import can_jump, is_persistent_gibbs, resolve_persistent
from fastrbm.training.loss import ContrastiveLoss


def default_loss(
    model: Model | Recurrent,
    batches: Batches,
    sampler: Sampler,
    persistent: bool | None,
    n_chains: int | None,
    reweight: bool | None,
    jump: bool | None,
    saving: bool,
) -> ContrastiveLoss:
    """Return the loss, with a default for each option that is None."""
    persistent, machine = resolve_persistent(model, persistent), model.machine
    applies, view = is_persistent_gibbs(sampler, persistent), cast(jumps.Jumpable, machine.view())
    if jump is None:
        jump = can_jump(model, sampler, persistent) and jumps.are_worthwhile(
            view, batches.pooled_sample, tempered=not applies
        )
    if n_chains is None and applies:
        # More chains weigh the modes better, and in a small model they cost next to nothing.
        # Chains that jump share a pool of proposals, so they gain little by outnumbering it.
        most, n_weights = jumps.POOL if jump else 1024, view.n_weights
        n_chains = max(batches.size // batches.ranks.size, 128, min(most, 2**22 // n_weights))
    loss = ContrastiveLoss(
        model,
        sampler,
        persistent,
        n_chains=n_chains,
        reweight=reweight,
        jump=jump,
        generator=batches.generator,
    )
    _require_memory(loss, batches, saving=saving)
    return loss


def _require_memory(loss: ContrastiveLoss, batches: Batches, *, saving: bool) -> None:
    """The factors are a little below measured peaks, so that what would fit is not refused."""
    n_rows = math.ceil(batches.survey.n_rows / len(batches) / batches.ranks.size)
    n_chains, like = loss.n_chains or n_rows, batches.like
    each_unit = 4 * (n_rows + n_chains) * like.element_size()
    each_unit += 4 * (n_chains + jumps.POOL) * 8 * bool(loss.jump)
    view = cast(jumps.Jumpable, loss.model.machine.view())
    n_bytes = (12 if saving and like.is_cpu else 5) * sum(x.nbytes for x in loss.parameters())
    advice = "Use a smaller model, batch_size or n_chains."
    _memory.require(n_bytes + each_unit * view.n_units, like.device, "Training", advice)
