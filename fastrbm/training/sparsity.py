"""The penalties that act on a machine's weights as its stack has them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm.models.categorical import common_part
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.training.phases import Phases
from fastrbm.training.transforms import Trained, Transform


@dataclass(eq=False)
class PenaliseStack(Transform):
    """Adds ``l1 Σ |w| + l1_squared Σ_m (Σ_i |w_im|)² / 2n`` for each matrix of n rows to the loss.

    The weights of categorical visibles count in the zero-sum gauge, and those of Gaussian ones in
    ``spread``. ``decay`` reaches the weights that are computed, which `Penalise` cannot.
    """

    model: BoltzmannMachine
    spread: Tensor | None
    l1: float
    l1_squared: float
    decay: float

    def value(self) -> Tensor:
        stack, terms = self.model.view(), []
        roles, masks = self.model.tensors().weights, self.model.weight_masks()
        for i, (weight, role) in enumerate(zip(stack.weights, roles, strict=True)):
            if not role.is_leaf:
                terms.append(self.decay / 2 * weight.square().sum())
            if i == 0 and self.spread is not None:
                weight = weight / self.spread[:, None]
            elif i == 0 and (categories := stack.domain.categories):
                by_site = weight.unflatten(0, (-1, categories))
                weight = (by_site - common_part(by_site, masks.get(role))).flatten(0, 1)
            sums = weight.abs().sum(0)
            terms.append(sums @ (self.l1 + self.l1_squared / (2 * len(weight)) * sums))
        return sum(terms[1:], terms[0])

    def enter(self, phases: Phases, trained: Trained) -> None:
        with torch.enable_grad():
            if (value := self.value()).requires_grad:
                value.backward(inputs=[*trained])
