"""The host side of mean field: sweeps with means in place of draws."""

from fastrbm._backends import operands
from fastrbm._backends.operands import ABSENT
from fastrbm._backends.triton.kernels.annealing import Annealing
from fastrbm._backends.triton.kernels.fields import Ends, Part, Sources
from fastrbm._backends.triton.kernels.sites import average_sites
from fastrbm._backends.triton.kernels.sweeps import Clamp
from fastrbm._backends.triton.sweeps import Launches, Sweeps
from fastrbm._backends.triton.workspace import Workspace
from fastrbm.units.states import categories_of


class MeanField(Sweeps):
    """What is held sends the same at each step, so its share of the fields is settled once.

    That is the rows of all sites that are held at an index, and else the products with the tiles
    that every row holds at either end of a layer. A step multiplies only what lies between those.
    """

    def __init__(self, space: Workspace, steps: int) -> None:
        super().__init__(space, None, steps)
        for index in self.sites:
            self.messages[index].data.zero_()  # No kernel for sites writes the padding.
        layers = range(len(space.sizes))
        self.ends = {
            i: self._ends(i)
            for i in layers
            if space.problem.clamp[i] is not None and (steps > 1 or self.has_indices(i))
        }
        self.settled = {
            i: space.fields(i) for i in layers if self.ends.keys() & space.neighbours(i)
        }

    def has_indices(self, index: int) -> bool:
        given, held = self.space.problem.state[index], self.space.problem.clamp[index]
        is_read = index % 2 == 0 or held is not None
        return is_read and given is not None and not given.is_floating_point()

    def first_step(self, even: Launches) -> Launches:
        # An odd layer has sent nothing until its first update.
        return [*self._settle(1), *self.half(1, from_start=True), *self._settle(0), *even]

    def sources(self, index: int, *, from_start: bool = False) -> Sources:
        neighbours = self.space.neighbours(index)
        indexed = [i for i in neighbours if from_start and self.has_indices(i)]
        return self._from(neighbours, indexed, index)._replace(fields=self.settled.get(index))

    def update(self, index: int, sources: Sources, annealing: Annealing) -> Launches:
        if index not in self.sites:
            return super().update(index, sources, annealing)
        space, sites = self.space, self.sites[index]
        forming, logits = self.logits(index, sources, sites.held)
        clamp, indices = Clamp(sites.held, ABSENT), None
        if sites.held.data is not None:
            indices = sites.indices
            if indices is None:
                clamp = Clamp(sites.held, space.operand(space.problem.state[index], index))
        arguments = logits, clamp, indices, self.messages[index], self.state[index], space.faults
        return [*forming, sites.update(average_sites, self.steps, *arguments)]

    def _ends(self, index: int) -> Ends:
        problem = self.space.problem
        categories = categories_of(problem.layers[index])
        columns = problem.columns()[index]
        return Ends(operands.held_ends(problem.clamp[index], columns), columns, categories)

    def _from(self, neighbours: list[int], indexed: list[int], target: int) -> Sources:
        parts = tuple(
            Part(self.space.product(i, self.messages[i], target), self.ends.get(i, Ends()))
            for i in neighbours
            if i not in indexed
        )
        gathers = tuple(self.sites[i].gather(target, self.sites[i].held) for i in indexed)
        return Sources(None, parts, gathers)

    def _settle(self, parity: int) -> Launches:
        launches: Launches = []
        for index, out in self.settled.items():
            if index % 2 == parity:
                held = [i for i in self.space.neighbours(index) if i in self.ends]
                sources = self._from(held, list(filter(self.has_indices, held)), index)
                launches.append(self.form(index, sources, out, ABSENT, held=True))
        return launches
