"""The host side of sweeps: one launch for each layer at each step."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.triton.kernels.annealing import Annealing
from fastrbm._backends.triton.kernels.packing import pack_start
from fastrbm._backends.triton.kernels.sweeps import Clamp, half_sweep
from fastrbm._backends.triton.kernels.terms import Planes, Product
from fastrbm._backends.triton.launch import Launch, as_kernel_error
from fastrbm._backends.triton.workspace import Workspace


def _cublas_fields(pairs: list[tuple[Tensor, Tensor]], fields: Tensor) -> None:
    if not fields.is_cuda:
        # Torch has no such product on the CPU, where the interpreter runs.
        fields.copy_(torch.stack([left.float() @ right.float() for left, right in pairs]).sum(0))
        return
    torch.mm(*pairs[0], torch.float32, out=fields)
    for pair in pairs[1:]:
        torch.addmm(fields, *pair, torch.float32, out=fields)


class Sweeps:
    """Gibbs sweeps, or without a key those of mean field."""

    def __init__(self, space: Workspace, key: Tensor | None, steps: int) -> None:
        problem, layers = space.problem, range(len(space.sizes))
        self.space, self.key, self.steps = space, None if key is None else key.contiguous(), steps
        self.counts = [
            1 if key is not None and operands.sends_bits(problem, i) else 3 for i in layers
        ]
        # An even layer may start from probabilities.
        self.messages = [space.message(i, self.counts[i] if i % 2 else 3) for i in layers]
        self.state = [problem.empty(shape) for shape in problem.shapes()]
        self.annealing = [Annealing() for _ in layers]

    def follow(self, betas: Tensor, slots: Tensor | None = None) -> Tensor:
        """Sweep at these β, and return the (parts, rows) sums that will hold the gains."""
        space, layers = self.space, range(len(self.space.sizes))
        sums, parts = space.row_sums([space.across(i) for i in layers])
        self.annealing = [
            Annealing(space.layer(i, base=True), betas, parts[i], slots) for i in layers
        ]
        return sums

    def run(self) -> list[Tensor]:
        space = self.space
        for i in range(0, len(space.sizes), 2):
            annealing, planes = self.annealing[i]._replace(sums=None), self.messages[i]
            start = i, space.operand(space.problem.state[i], i), space.layer(i), annealing
            space.stream(
                pack_start, (space.rows, space.sizes[i]), planes, *start, planes, space.faults
            )
        odd, even = range(1, len(space.sizes), 2), self.even_half()
        for launch in [*(self._half_sweep(i, from_start=True) for i in odd), *even]:
            launch(0)
        if self.steps > 1:
            later = [*map(self._half_sweep, odd), *even]
            for step in range(1, self.steps):
                for launch in later:
                    launch(step)
        return self.state

    def even_half(self) -> list[Callable[[int], None]]:
        """Return the launches that follow the odd layers' in each step."""
        return [self._half_sweep(i) for i in range(0, len(self.space.sizes), 2)]

    def fields(self, index: int) -> Tensor:
        return self.space.problem.empty((self.space.padded_rows, self.space.padded[index]))

    def clamp(self, index: int) -> Clamp:
        space, problem = self.space, self.space.problem
        held = space.operand(problem.clamp[index], index, torch.bool)
        return Clamp(
            held, held if held.data is None else space.operand(problem.state[index], index)
        )

    def products(self, index: int, *, from_start: bool = False) -> tuple[Product, ...]:
        sources = self.space.neighbours(index)
        return tuple(self.space.product(i, self._sent(i, from_start), index) for i in sources)

    def update(
        self,
        index: int,
        products: tuple[Product, ...] | None,
        fields: Tensor | None,
        annealing: Annealing,
    ) -> Launch:
        """Return the launch that updates a layer, from its products or else from its fields."""
        space = self.space
        return Launch(
            half_sweep,
            space.programs(index),
            space.tile,
            *(self.steps - 1, space.rows, space.sizes[index], space.across(index), index),
            *(space.problem.terms, products, fields, space.layer(index), self.clamp(index)),
            *(annealing, self.key, self.messages[index], self.state[index], space.faults),
            # Without annealing, one compiled kernel can serve both halves.
            index % 2 == 1 and annealing.betas is not None,
            *(self.counts[index], *space.tile.constants),
        )

    def _sent(self, index: int, from_start: bool) -> Planes:
        bits = self.counts[index] == 1 and not from_start
        message = self.messages[index]
        return message._replace(top=self.space.only_first) if bits else message

    def _half_sweep(self, index: int, *, from_start: bool = False) -> Callable[[int], None]:
        # Only a kernel can see that a start is binary, and so skip its lower terms.
        if from_start or not self.space.tile.cublas:
            products = self.products(index, from_start=from_start)
            return self.update(index, products, None, self.annealing[index])
        fields, sources = self.fields(index), self.space.neighbours(index)
        launch = self.update(index, None, fields, self.annealing[index])
        pairs = [pair for source in sources for pair in self._plane_pairs(source, index)]

        def through_cublas(step: int) -> None:
            with as_kernel_error():
                _cublas_fields(pairs, fields)
            launch(step)

        return through_cublas

    def _plane_pairs(self, source: int, target: int) -> list[tuple[Tensor, Tensor]]:
        weight = self.space.weight(min(source, target)).data
        weight = weight if source < target else weight.mT
        return [
            (self.messages[source].data[left], weight[right])
            for left in reversed(range(self.counts[source]))
            for right in reversed(range(len(weight)))
            if left + right < self.space.problem.terms
        ]
