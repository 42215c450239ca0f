"""Every op in plain torch, for any device and for float64: the specification of the kernels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fastrbm._backends import (
    faults,
    flows,
    formulas,
    gradients,
    jumps,
    philox,
    resampling,
    slabs,
    swaps,
    values,
)
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.formulas import field, unless_held
from fastrbm._backends.gathering import gather_rows
from fastrbm._backends.problem import Exchange, Ladder, Problem, Tempered
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.values import Condition, Fault
from fastrbm.units.states import categories_of, scaled, times
from fastrbm.units.unit import Unit


def _start(problem: Problem, conditions: Iterable[Condition]) -> list[Tensor]:
    if not faults.is_asynchronous(problem.device):
        values.check(conditions)
    zero, shapes = problem.weights[0].new_zeros(()), problem.shapes()
    return [
        zero.expand(shape) if x is None else x.expand(*problem.batch, x.shape[-1])
        for x, shape in zip(problem.state, shapes, strict=True)
    ]


def _finish(problem: Problem, conditions: list[Condition], drawn: Sequence[Tensor]) -> list[Tensor]:
    # Draws pass NaN on from sweep to sweep, so one look at the end is enough.
    finite = [Condition(Fault.RESULT, 0, values.is_sound(x), x, "be finite") for x in drawn]
    if faults.is_asynchronous(problem.device):
        drawn = faults.screen(problem.device, [*conditions, *finite], drawn)
        faults.settle(problem, conditions, drawn)
    elif not all(condition.good.all() for condition in finite):
        values.explain_failed_draw(problem)
    return [x.contiguous() for x in drawn]


def _checked_slabs(
    model: Slabs, betas: Tensor | None, draw: Callable[[], list[Tensor]]
) -> list[Tensor]:
    device, conditions = model.weight.device, list(slabs.conditions(model, betas))
    if not faults.is_asynchronous(device):
        values.check(conditions)
    drawn = draw()
    finite = [Condition(Fault.RESULT, 0, x.isfinite(), x, "be finite") for x in drawn]
    if faults.is_asynchronous(device):
        drawn = faults.screen(device, [*conditions, *finite], drawn)
        faults.settle_slabs(model, betas, drawn)
    elif not all(condition.good.all() for condition in finite):
        slabs.explain_failed_draw(model)
    return [x.contiguous() for x in drawn]


def _draw(layer: Unit, input: Tensor, key: Tensor, step: int, index: int) -> Tensor:
    """A site takes the word that a unit of its number would."""
    shape = *input.shape[:-1], input.shape[-1] // categories_of(layer)
    words = philox.words(key, step, index, shape)
    return layer.draw(input, philox.noise(layer.noise, words, input.dtype)[..., : shape[-1]])


class _Move:
    """A sweep that draws the odd layers at one β and the even ones at another."""

    def __init__(self, problem: Problem, key: Tensor, step: int, before: Tensor) -> None:
        self.problem, self.key, self.step, self.before = problem, key, step, before
        self.old = self._at(before)

    def _at(self, beta: Tensor) -> list[Unit]:
        ends = enumerate(zip(self.problem.layers, self.problem.base, strict=True))
        return [layer.tempered(base, beta, i % 2 == 1) for i, (layer, base) in ends]

    def _field(self, index: int, state: Sequence[Tensor]) -> Tensor:
        return field(index, state, self.problem.weights, self.old)

    def draw(self, parity: int, state: list[Tensor]) -> None:
        """Draw the odd or the even layers of ``state``."""
        for i in range(parity, len(state), 2):
            layer = self.old[i]
            input = self.before * scaled(layer, self._field(i, state))
            drawn = _draw(layer, input, self.key, self.step, i)
            state[i] = unless_held(self.problem.clamp[i], state[i], drawn)

    def gain(self, state: Sequence[Tensor], after: Tensor) -> Tensor:
        """Return the change of log-mass from this β to ``after``, without the free even units."""
        changes = []
        for i, (x, old, new) in enumerate(zip(state, self.old, self._at(after), strict=True)):
            change = old.energy(x) - new.energy(x)
            if i % 2 == 0:
                sums = self._field(i, state)
                old_input, new_input = self.before * scaled(old, sums), after * scaled(new, sums)
                summed_out = new.log_partition(new_input) - old.log_partition(old_input)
                held = change + times(old, new_input - old_input, x)
                change = unless_held(self.problem.clamp[i], held, summed_out)
            changes.append(change.sum(-1, dtype=torch.float64))
        return sum(changes[1:], changes[0])


def check_energy(problem: Problem, *energies: Tensor) -> list[Tensor]:
    """Raise for a bad variance or index; on a GPU, report it and turn the energies into NaN."""
    if not faults.is_asynchronous(problem.device):
        values.check(values.of_energy(problem))
        return list(energies)
    screened = faults.screen(problem.device, values.of_energy(problem), energies)
    faults.settle(problem, values.of_energy(problem), ())
    return screened


class ReferenceBackend:
    name = "reference"

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def gather(self, indices: Tensor, weight: Tensor) -> Tensor:
        return gather_rows(indices, weight)

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        problem, conditions = problem.widened(), list(values.of_sweep(problem))
        state, layers = _start(problem, conditions), problem.layers
        for step in range(steps):
            for i in problem.order():
                input = scaled(layers[i], field(i, state, problem.weights, layers))
                drawn = _draw(layers[i], input, key, step, i)
                state[i] = unless_held(problem.clamp[i], state[i], drawn)
        return _finish(problem, conditions, state)

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        problem, conditions = problem.widened(), list(values.of_sweep(problem))
        state = _start(problem, conditions)
        means = formulas.mean_field(state, problem.weights, problem.layers, problem.clamp, steps)
        return _finish(problem, conditions, means)

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        problem, conditions = problem.widened(), list(values.of_sweep(problem, betas))
        state = _start(problem, conditions)
        log_weights = betas.new_zeros(problem.batch, dtype=torch.float64)
        for step in range(len(betas) - 1):
            move = _Move(problem, key, step, betas[step])
            move.draw(1, state)
            log_weights += move.gain(state, betas[step + 1])
            _Move(problem, key, step, betas[step + 1]).draw(0, state)
        *state, log_weights = _finish(problem, conditions, [*state, log_weights])
        return state, log_weights

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        problem, conditions = problem.widened(), list(values.of_tempering(problem, ladder.betas))
        state, headings = _start(problem, conditions), ladder.headings
        betas = ladder.betas.view(-1, *[1] * len(problem.batch))
        accepted, round_trips = torch.zeros_like(headings[1:]), torch.zeros_like(headings[0])
        gains = betas.new_zeros(problem.batch, dtype=torch.float64)
        for step in range(steps):
            move, parity = _Move(problem, key, step, betas), ladder.parity + step
            move.draw(1, state)
            gain = move.gain(state, betas[swaps.partners(len(betas), parity)])
            swapped = swaps.decide(gain[:-1] + gain[1:], parity, key, step, len(state))
            *state, headings = swaps.exchange([*state, headings], swapped)
            move.draw(0, state)
            headings, arrived = swaps.count_round_trips(headings)
            accepted, round_trips, gains = accepted + swapped, round_trips + arrived, gains + gain
        *state, _ = _finish(problem, conditions, [*state, gains])
        return Tempered(state, accepted, headings, round_trips)

    def replica_exchange(self, exchange: Exchange) -> tuple[list[Tensor], Tensor]:
        state, log_ratio, parity, key = exchange
        swapped = swaps.decide(log_ratio, parity, key, 0, 0)
        state, conditions = swaps.exchange(state, swapped), values.of_log_ratio(log_ratio, parity)
        if faults.is_asynchronous(key.device):
            faults.screen(key.device, conditions, ())
            faults.settle_exchange(exchange)
        else:
            values.check(conditions)
        return state, swapped

    def energy(self, problem: Problem) -> Tensor:
        state = [x for x in problem.state if x is not None]
        energy = formulas.energy(state, problem.widened().weights, problem.layers, self.gather)
        # Autograd would refuse a write to a view.
        return check_energy(problem, energy.expand(problem.batch).clone().contiguous())[0]

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        visible, layers, (weight,) = problem.state[0], problem.layers, problem.widened().weights
        assert visible is not None
        input = formulas.hidden_input(visible, weight, layers, self.gather).expand(
            problem.shapes()[1]
        )
        means = layers[1].mean(input).contiguous() if with_means else input.new_empty(0)
        energy = formulas.free_energy(visible, input, layers)
        return check_energy(problem, energy.contiguous())[0], means

    def gradients(
        self, problem: Problem, grad: Tensor, means: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor]:
        return [x.contiguous() for x in gradients.of_energy(problem, grad, means, needed)]

    def uniforms(self, stream: philox.Uniforms) -> Tensor:
        return philox.uniforms(stream)

    def bernoulli(self, coins: philox.Coins) -> Tensor:
        return philox.bernoulli(coins)

    def resample(self, population: resampling.Population) -> list[Tensor]:
        return resampling.resample(population, self.uniforms)

    def jump(self, job: jumps.Jump, key: Tensor) -> tuple[Tensor, Tensor]:
        return jumps.jump(job, key, self.uniforms)

    def spike_slab_gibbs(self, model: Slabs, key: Tensor, steps: int) -> list[Tensor]:
        return _checked_slabs(model, None, lambda: slabs.gibbs(model, key, steps))

    def spike_slab_anneal(self, model: Slabs, key: Tensor, betas: Tensor) -> list[Tensor]:
        return _checked_slabs(model, betas, lambda: slabs.anneal(model, key, betas))

    def masked_linear(self, layer: Masked) -> Tensor:
        return flows.masked_linear(layer).contiguous()

    def masked_linear_gradients(
        self, layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool]
    ) -> list[Tensor]:
        return [x.contiguous() for x in flows.masked_linear_gradients(layer, output, grad, needed)]

    def gated_affine(self, step: Gated) -> tuple[Tensor, Tensor]:
        y, log_det = flows.gated_affine(step)
        return y.contiguous(), log_det

    def gated_affine_gradients(
        self, step: Gated, grad_y: Tensor, grad_log_det: Tensor
    ) -> list[Tensor]:
        return [x.contiguous() for x in flows.gated_affine_gradients(step, grad_y, grad_log_det)]

    def made_inverse(self, network: Autoregression) -> Tensor:
        return flows.made_inverse(network)
