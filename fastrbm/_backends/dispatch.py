"""Choosing among GPU kernels: each is checked before its first use, and the fastest is kept."""

import math
import warnings
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from fastrbm._backends import faults, jumps, resampling, trials, values, verification, winners
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.operands import MOST_ROWS_OR_UNITS
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.precision import allowed_terms
from fastrbm._backends.problem import Backend, Exchange, Ladder, Problem, Tempered
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.resampling import Population
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.subjects import Outline, Subject, outline, signature

# What a family may have kernels for. A jump has one for its random numbers alone.
OPS = tuple(x for x in vars(Backend) if x[0] != "_" and x not in ("name", "refusal", "jump"))

# The last argument of these is a number of sweeps, or a β for each and one more.
_COUNTED = "gibbs", "tempered_gibbs", "mean_field", "spike_slab_gibbs"
_SCHEDULED = "anneal", "spike_slab_anneal"

# The last argument of these says which results are wanted.
_SELECTIVE = "free_energy", "gradients", "masked_linear_gradients"

# Plain torch can be the fastest at these, though never at sampling.
_MOSTLY_PRODUCTS = *_SELECTIVE, "energy", "masked_linear", "mean_field"

_WARM_UP = "Make the same call once before capturing it"

# A trial makes at most this many sweeps.
_TRIAL_STEPS = 16

# A dispatcher remembers this many exact shapes of call.
_MOST_SIGNATURES = 1024


class KernelError(RuntimeError):
    """A kernel did not compile or launch."""


class DeviceLostError(RuntimeError):
    """A fault such as an illegal address has ended this process's use of a GPU."""


class RefusedError(RuntimeError):
    """A forced backend has no kernel for a call."""


class Variant(Protocol):
    """One hashable configuration of a family's kernels, with a method for each op that it has."""

    @property
    def name(self) -> str: ...


class Family(Protocol):
    """The kernels that are written in one language."""

    name: str
    ops: Collection[str]  # Those that it has kernels for

    def why_off(self) -> str | None:
        """Say why none of the kernels can run in this process."""

    def refusal(self, device: torch.device) -> str | None: ...

    def variants(self, op: str, problem: Subject, forced: bool) -> Sequence[Variant]:
        """Return the variants that are worth a trial, the likeliest first.

        Unless ``forced``, leave out those that another family is sure to beat.
        """

    def is_unrivalled(self, op: str, problem: Subject) -> bool:
        """Whether a trial against the later families would be a waste."""


# Why a kernel is off, by variant, op and device.
switched_off: dict[tuple[Variant, str, torch.device], str] = {}
_passed: set[tuple[Variant, Hashable]] = set()


def reasons_off(name: str, op: str, device: torch.device) -> list[str]:
    return [
        why for (x, *where), why in switched_off.items() if (x.name, *where) == (name, op, device)
    ]


def _switch_off(variant: Variant, op: str, device: torch.device, reason: str) -> None:
    first = not reasons_off(variant.name, op, device)
    switched_off[variant, op, device] = reason = f"{variant}: {reason}"
    if first:
        message = f"fastrbm has switched off a {variant.name} {op} kernel on {device}. {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].rstrip('.')}"


def _raise_if_lost(variant: Variant, op: str, device: torch.device) -> None:
    """Tell a failure that another kernel can make good from one that every later call repeats."""
    try:
        if not faults.is_capturing(device):
            faults.wait(device)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceLostError(
            f"{device} failed during or before fastrbm's {variant.name} {op} kernel, {variant}: "
            f"{cause}. No kernel can run on it again in this process. Restart with "
            "CUDA_LAUNCH_BLOCKING=1 to find the one at fault, and if it is fastrbm's, avoid it "
            'with fastrbm.backend("reference") or another backend.'
        ) from error


def _on(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


def _seconds(variant: Variant, op: str, problem: Subject, arguments: tuple[Any, ...]) -> float:
    """Time a shortened call."""
    if op in _COUNTED:
        arguments = *arguments[:-1], min(arguments[-1], _TRIAL_STEPS)
    elif op in _SCHEDULED:
        arguments = *arguments[:-1], arguments[-1][: _TRIAL_STEPS + 1]
    call = partial(getattr(variant, op), problem, *arguments)
    return trials.seconds(call, outline(problem).device)


def _form(op: str, shape: Outline, arguments: tuple[Any, ...]) -> Hashable:
    return op, shape.device, shape.form, shape.small, arguments[-1] if op in _SELECTIVE else None


def _size(shape: Outline) -> Hashable:
    """Return what, beside their form and options, the calls that share a choice have in common."""
    return *shape.sizes, shape.rows.bit_length(), shape.rows > MOST_ROWS_OR_UNITS, shape.by_row


def passes(variant: Variant, op: str, problem: Subject, arguments: tuple[Any, ...]) -> bool:
    """Whether a variant has been found right on such a call. Outside a capture, find out."""
    shape = outline(problem)
    device, checked = shape.device, (variant, _form(op, shape, arguments))
    if (variant, op, device) in switched_off:
        return False
    if checked not in _passed and not faults.is_capturing(device):
        faults.wait(device)  # An earlier fault is not this kernel's.
        try:
            reason = verification.disagreement(getattr(variant, op), op, problem, arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _raise_if_lost(variant, op, device)
            reason = _summary(error)
        if reason is None:
            _passed.add(checked)
        else:
            _switch_off(variant, op, device, reason)
    return checked in _passed


class Dispatcher:
    """A backend over families of kernels. Without a fallback, it raises if none can run a call.

    An op that none of the families has a kernel for is plain torch, with a fallback or without.
    """

    def __init__(
        self, name: str, families: Sequence[Family], fallback: Backend | None = None
    ) -> None:
        self.name, self.families, self.fallback = name, families, fallback
        self.ops = {op for family in families for op in family.ops}
        self.choices: dict[Hashable, Variant] = {}
        self._steady: dict[Hashable, tuple[Variant, torch.device]] = {}

    def forget(self) -> None:
        """Have later calls choose their kernels anew."""
        self.choices.clear()
        self._steady.clear()

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if self.fallback:
            return None
        if dtype == torch.float64:
            return f"it computes in float32, and the weights are {dtype}"
        return self.families[0].refusal(device)

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        state: list[Tensor] = self._run("gibbs", problem, steps, key, steps)
        faults.settle(problem, values.of_sweep(problem), state)
        return state

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        state, log_weights = self._run("anneal", problem, len(betas) - 1, key, betas)
        faults.settle(problem, values.of_sweep(problem, betas), [*state, log_weights])
        return state, log_weights

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        result: Tempered = self._run("tempered_gibbs", problem, steps, key, ladder, steps)
        faults.settle(problem, values.of_tempering(problem, ladder.betas), result.state)
        return result

    def replica_exchange(self, exchange: Exchange) -> tuple[list[Tensor], Tensor]:
        state, swapped = self._run("replica_exchange", exchange, 1)
        faults.settle_exchange(exchange)
        return state, swapped

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        means: list[Tensor] = self._run("mean_field", problem, steps, steps)
        faults.settle(problem, values.of_sweep(problem), means)
        return means

    def energy(self, problem: Problem) -> Tensor:
        energy: Tensor = self._run("energy", problem, 1)
        faults.settle(problem, values.of_energy(problem), ())
        return energy

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        energy, means = self._run("free_energy", problem, 1, with_means)
        faults.settle(problem, values.of_energy(problem), ())
        return energy, means

    def gradients(
        self, problem: Problem, grad: Tensor, means: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor]:
        results: list[Tensor] = self._run("gradients", problem, 1, grad, means, tuple(needed))
        return results

    def uniforms(self, stream: Uniforms) -> Tensor:
        drawn: Tensor = self._run("uniforms", stream, 1)
        return drawn

    def bernoulli(self, coins: Coins) -> Tensor:
        bits: Tensor = self._run("bernoulli", coins, 1)
        return bits

    def resample(self, population: Population) -> list[Tensor]:
        if len(population.now) > resampling.MOST_IN_A_BLOCK:
            return resampling.resample(population, self.uniforms)
        results: list[Tensor] = self._run("resample", population, 1)
        return results

    def jump(self, job: jumps.Jump, key: Tensor) -> tuple[Tensor, Tensor]:
        return jumps.jump(job, key, self.uniforms)

    def spike_slab_gibbs(self, model: Slabs, key: Tensor, steps: int) -> list[Tensor]:
        state: list[Tensor] = self._run("spike_slab_gibbs", model, steps, key, steps)
        faults.settle_slabs(model, None, state)
        return state

    def spike_slab_anneal(self, model: Slabs, key: Tensor, betas: Tensor) -> list[Tensor]:
        results: list[Tensor] = self._run("spike_slab_anneal", model, len(betas) - 1, key, betas)
        faults.settle_slabs(model, betas, results)
        return results

    def masked_linear(self, layer: Masked) -> Tensor:
        output: Tensor = self._run("masked_linear", layer, 1)
        return output

    def masked_linear_gradients(
        self, layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool]
    ) -> list[Tensor]:
        arguments = output, grad, tuple(needed)
        results: list[Tensor] = self._run("masked_linear_gradients", layer, 1, *arguments)
        return results

    def gated_affine(self, step: Gated) -> tuple[Tensor, Tensor]:
        y, log_det = self._run("gated_affine", step, 1)
        return y, log_det

    def gated_affine_gradients(
        self, step: Gated, grad_y: Tensor, grad_log_det: Tensor
    ) -> list[Tensor]:
        results: list[Tensor] = self._run("gated_affine_gradients", step, 1, grad_y, grad_log_det)
        return results

    def made_inverse(self, network: Autoregression) -> Tensor:
        x: Tensor = self._run("made_inverse", network, 1)
        return x

    def _run(self, op: str, problem: Subject, steps: int, *arguments: Any) -> Any:
        terms, tuned = allowed_terms(), not torch.are_deterministic_algorithms_enabled()
        if isinstance(problem, Problem) and terms != problem.terms:
            problem = replace(problem, terms=terms)
        rungs = len(arguments[1].betas) if op == "tempered_gibbs" else None
        options = min(steps, _TRIAL_STEPS).bit_length(), rungs, terms, tuned
        exact = op, signature(problem), options, op in _SELECTIVE and arguments[-1]
        while True:
            variant, device = self._steady.get(exact) or self._find(
                op, problem, arguments, options, exact
            )
            if switched_off and (variant, op, device) in switched_off:
                self._steady.pop(exact, None)
                continue
            try:
                with _on(device):
                    return getattr(variant, op)(problem, *arguments)
            except KernelError as error:
                _raise_if_lost(variant, op, device)
                _switch_off(variant, op, device, _summary(error))

    def _find(
        self,
        op: str,
        problem: Subject,
        arguments: tuple[Any, ...],
        options: tuple[Any, ...],
        exact: Hashable,
    ) -> tuple[Variant, torch.device]:
        """Return the choice for a call that is new in its exact shape, and its device."""
        shape = outline(problem)
        device, empty = shape.device, min([shape.rows, *shape.sizes]) <= 0
        if empty or op not in self.ops or (self.fallback and shape.dtype == torch.float64):
            return ReferenceBackend(), device
        call = _form(op, shape, arguments), _size(shape), options
        with _on(device):
            variant = self.choices.get(call)
            if variant is None or (variant, op, device) in switched_off:
                variant = self._choose(op, problem, arguments, options[-1], call)
            if not faults.is_capturing(device):
                if len(self._steady) >= _MOST_SIGNATURES:
                    self._steady.clear()
                self.choices[call], self._steady[exact] = variant, (variant, device)
        return variant, device

    def _offered(self, op: str, problem: Subject) -> Iterator[tuple[Family, Sequence[Variant]]]:
        shape = outline(problem)
        if max([shape.rows, *shape.sizes]) <= MOST_ROWS_OR_UNITS:
            for family in self.families:
                if op in family.ops and not family.refusal(shape.device):
                    yield family, family.variants(op, problem, self.fallback is None)

    def _candidates(
        self, op: str, problem: Subject, arguments: tuple[Any, ...]
    ) -> Iterator[Variant]:
        for family, variants in self._offered(op, problem):
            found = False
            for variant in variants:
                if passes(variant, op, problem, arguments):
                    found = True
                    yield variant
            if found and family.is_unrivalled(op, problem):
                return

    def _choose(
        self, op: str, problem: Subject, arguments: tuple[Any, ...], tuned: bool, call: Hashable
    ) -> Variant:
        device = outline(problem).device
        capturing = faults.is_capturing(device)
        tuned = tuned and not capturing
        if kept := winners.place(device, (self.name, call)) if tuned else None:
            name, offered = winners.read(kept), self._offered(op, problem)
            if self.fallback and op in _MOSTLY_PRODUCTS and name == self.fallback.name:
                return self.fallback
            for variant in (x for _, variants in offered for x in variants if repr(x) == name):
                if passes(variant, op, problem, arguments):
                    return variant
        rivals = list(islice(self._candidates(op, problem, arguments), None if tuned else 1))
        if not rivals:
            if not self.fallback:
                raise RefusedError(
                    f"The {self.name} backend cannot run this call: {self._why(op, device)}."
                )
            if capturing:
                warnings.warn(
                    f"fastrbm is capturing its slow reference {op}. {_WARM_UP}.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return self.fallback
        if tuned and self.fallback and op in _MOSTLY_PRODUCTS:
            rivals.append(self.fallback)
        if len(rivals) == 1:
            return rivals[0]
        times = dict.fromkeys(rivals, math.inf)
        for variant in rivals:
            try:
                times[variant] = _seconds(variant, op, problem, arguments)
            except torch.OutOfMemoryError:
                continue  # Another may need less.
            except RuntimeError as error:
                _raise_if_lost(variant, op, device)
                if not isinstance(error, KernelError):
                    raise
                _switch_off(variant, op, device, _summary(error))
                return self._choose(op, problem, arguments, tuned, call)
        best = min(times, key=times.__getitem__)
        # A rival that lacked memory, or is off, may win another time.
        if max(times.values()) < math.inf and not any(x[1:] == (op, device) for x in switched_off):
            winners.write(kept, best.name if best is self.fallback else repr(best))
        return best

    def _why(self, op: str, device: torch.device) -> str:
        if reasons := reasons_off(self.name, op, device):
            return f"its {op} kernel is switched off ({reasons[0]})"
        if faults.is_capturing(device):
            return f"it has not been checked yet. {_WARM_UP}"
        return "the model or the batch is too large for it, or it lacks a kind of unit"
