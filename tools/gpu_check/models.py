"""Each kind of model on the device, against the CPU: training, scores, samples and files."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import fastrbm
from gpu_check.findings import EAGER, FALLBACKS, finding, needs_gpu

# Few enough hidden units for an exact log Z.
_VISIBLE, _HIDDEN, _EPOCHS, _CHAINS = 12, 6, 8, 2000
_SHAPE, _SIZES = (_VISIBLE, _HIDDEN), [_VISIBLE, _HIDDEN, 3]

_UNITS: dict[str, Callable[[Tensor], Tensor]] = {
    "reals": lambda x: x,
    "bits": lambda x: (x > 0).float(),
    "spins": lambda x: x.sign(),
    "categories": lambda x: (x > -0.5).long() + (x > 0.5),
}


@dataclass(frozen=True)
class Kind:
    """``options`` go to `fit`. Only without any must its step be captured."""

    make: Callable[[], Any]
    units: str
    options: Mapping[str, Any] = field(default_factory=dict)
    evaluating: bool = False
    data_on_host: bool = False


def _flow(base: Any) -> fastrbm.PIAF:
    return fastrbm.PIAF(base(*_SHAPE), hidden=(32, 32))


def _recurrent(base: Any) -> fastrbm.Recurrent:
    return fastrbm.Recurrent(base, hidden_size=16)


_RBM = Kind(lambda: fastrbm.RBM(*_SHAPE), "bits")
_GDBM = Kind(lambda: fastrbm.GaussianDBM(_SIZES), "reals")
_RNN_RBM = Kind(lambda: _recurrent(_RBM.make()), "bits")
_RNN_FLOW = Kind(lambda: _recurrent(_flow(fastrbm.GaussianRBM)), "reals")
_TEMPERED = {"sampler": fastrbm.ParallelTempering(4)}

KINDS = {
    "rbm": _RBM,
    "gaussian-rbm": Kind(lambda: fastrbm.GaussianRBM(*_SHAPE), "reals"),
    "categorical-rbm": Kind(lambda: fastrbm.CategoricalRBM(*_SHAPE, n_categories=3), "categories"),
    "spin-rbm": Kind(lambda: fastrbm.SpinRBM(*_SHAPE), "spins"),
    "relu-rbm": Kind(lambda: fastrbm.RBM(*_SHAPE, hidden_units="relu"), "bits"),
    "drelu-rbm": Kind(lambda: fastrbm.RBM(*_SHAPE, hidden_units="drelu"), "bits"),
    "dbm": Kind(lambda: fastrbm.DBM(_SIZES), "bits"),
    "gaussian-dbm": _GDBM,
    "categorical-dbm": Kind(lambda: fastrbm.CategoricalDBM(_SIZES, n_categories=3), "categories"),
    "spin-dbm": Kind(lambda: fastrbm.SpinDBM(_SIZES), "spins"),
    "ssrbm": Kind(lambda: fastrbm.SpikeSlabRBM(*_SHAPE), "reals"),
    "piaf-grbm": Kind(lambda: _flow(fastrbm.GaussianRBM), "reals"),
    "piaf-ssrbm": Kind(lambda: _flow(fastrbm.SpikeSlabRBM), "reals"),
    "rnn-rbm": _RNN_RBM,
    "rnn-grbm": Kind(lambda: _recurrent(fastrbm.GaussianRBM(*_SHAPE)), "reals"),
    "rnn-ssrbm": Kind(lambda: _recurrent(fastrbm.SpikeSlabRBM(*_SHAPE)), "reals"),
    "piaf-rnn-grbm": _RNN_FLOW,
    "piaf-rnn-ssrbm": Kind(lambda: _recurrent(_flow(fastrbm.SpikeSlabRBM)), "reals"),
    "scaled": Kind(
        lambda: fastrbm.Scaled(fastrbm.GaussianRBM(*_SHAPE), location=1, scale=2), "reals"
    ),
    "rbm-from-host": Kind(_RBM.make, "bits", data_on_host=True),
    "rbm-by-cd": Kind(_RBM.make, "bits", {"persistent": False}),
    "rbm-tempered": Kind(_RBM.make, "bits", _TEMPERED),
    "rbm-by-trajectory": Kind(_RBM.make, "bits", {"sampler": fastrbm.TrajectoryTempering(steps=5)}),
    "gaussian-dbm-by-recipe": Kind(
        _GDBM.make, "reals", _TEMPERED | {"gradient": "enhanced", "adaptive_rate": True}
    ),
    "rnn-rbm-in-eval": Kind(_RNN_RBM.make, "bits", evaluating=True),
    "piaf-rnn-grbm-autocast": Kind(_RNN_FLOW.make, "reals", {"autocast": torch.bfloat16}),
}


def _log_z(model: Any, data: Tensor) -> Any:
    if isinstance(model, fastrbm.Recurrent):
        return model.exact_log_z(data)
    return fastrbm.exact_log_z(model)


@torch.no_grad()
def _nats(model: Any, data: Tensor) -> Tensor:
    deep = isinstance(
        model, fastrbm.DBM | fastrbm.GaussianDBM | fastrbm.SpinDBM | fastrbm.CategoricalDBM
    )
    nats: Tensor = (model.elbo if deep else model.log_prob)(data, log_z=_log_z(model, data))
    return nats


def _parameters(model: Any) -> Tensor:
    return parameters_to_vector(model.parameters()).detach()


class Trial:
    """The data is two clusters; a sequence stays in one."""

    def __init__(self, device: str, kind: Kind) -> None:
        self.device, self.kind, self.fresh = device, kind, kind.make()
        self.sequential = isinstance(self.fresh, fastrbm.Recurrent)
        centres = torch.randn(256, 1, 1).sign() * torch.randn(_VISIBLE).sign()
        data = _UNITS[kind.units](centres + 0.7 * torch.randn(256, 4, _VISIBLE))
        self.data = data if self.sequential else data.flatten(0, 1)
        self.rows = self.data[:32]
        self.on_cpu = self._fitted("cpu", _EPOCHS, seed=1)
        # The later checks all use these parameters, so they run even if training fails.
        self.model = copy.deepcopy(self.on_cpu).to(device)

    def _fitted(self, device: str, epochs: int, seed: int, **options: Any) -> Any:
        model = copy.deepcopy(self.fresh).to(device).train(not self.kind.evaluating)
        data = self.data if self.kind.data_on_host else self.data.to(device)
        torch.manual_seed(seed)
        fastrbm.fit(model, data, epochs=epochs, progress=False, **self.kind.options, **options)
        return model

    def _on_device(self, x: Tensor) -> Tensor:
        assert x.device.type == self.device, f"a result is on {x.device}"
        return x.detach().cpu().double()

    def fit(self) -> dict[str, float]:
        """The random streams differ, so the device must make most of the CPU's gain."""
        models = self._fitted("cpu", 0, seed=1), self.on_cpu, self._fitted(self.device, _EPOCHS, 2)
        start, cpu, found = (_nats(x.cpu(), self.data).mean().item() for x in models)
        figures = {"nats_at_start": start, "nats_on_cpu": cpu, "nats": found}
        assert cpu - start > 0.5 and found - start > 0.9 * (cpu - start), figures
        return figures

    def graph(self) -> None:
        replayed, eager, again = (
            _parameters(self._fitted(self.device, 2, seed=3, graph=x)) for x in (True, False, False)
        )
        needs_gpu(self.device)
        noise = f"Two eager runs differ by up to {(eager - again).abs().max():.2g}."
        assert_close(replayed, eager, rtol=1e-4, atol=1e-5, msg=lambda text: f"{noise} {text}")

    def score(self) -> None:
        exact, rows = copy.deepcopy(self.on_cpu).double(), self.rows.to(self.device)
        for method in (_nats, lambda model, x: model(x), lambda model, x: model.reconstruct(x)):
            found, expected = self._on_device(method(self.model, rows)), method(exact, self.rows)
            assert_close(found, expected.detach().double(), rtol=1e-4, atol=1e-4)

    def ais(self) -> None:
        rows = self.rows[:1] if self.sequential else self.data
        options: dict[str, Any] = {"n_steps": 500, "n_chains": 256}
        if self.sequential:
            estimate = self.model.ais(rows.to(self.device), **options)
        else:
            estimate = fastrbm.ais(self.model, data=rows.to(self.device), **options)
        found, error, exact = (
            torch.as_tensor(x).cpu()
            for x in (estimate.log_z, estimate.stderr, _log_z(self.on_cpu, rows))
        )
        assert ((found - exact).abs() < 6 * error + 1e-3).all(), (found, error, exact)
        assert (error < 0.1).all(), error

    def sample(self) -> None:
        """Compare the means of the units, and of the products of neighbours."""
        frames = {"n_frames": 2} if self.sequential else {}
        for sampler in (fastrbm.Gibbs(), fastrbm.ParallelTempering(3, adapt=False)):
            draws = [
                x.sample(_CHAINS, steps=5, sampler=sampler, **frames)
                for x in (self.model, self.on_cpu)
            ]
            found, expected = (
                torch.cat([x, x * x.roll(1, -1)], -1)
                for x in (self._on_device(draws[0]), draws[1].double())
            )
            errors = ((found.var(0) + expected.var(0)) / _CHAINS).sqrt()
            gaps = (found.mean(0) - expected.mean(0)).abs()
            assert (gaps <= 6 * errors).all(), (
                f"{sampler} is {(gaps / errors).max():.1f} errors off"
            )

    def impute(self) -> None:
        rows, observed = self.rows.to(self.device), torch.arange(_VISIBLE) < 9
        found = self._on_device(self.model.impute(rows, observed.to(self.device)))
        assert found.isfinite().all()
        assert_close(found[..., observed], self.rows[..., observed].double())
        # A flow fills in by random steps.
        if not any(isinstance(x, fastrbm.PIAF) for x in self.model.modules()):
            assert_close(
                found, self.on_cpu.impute(self.rows, observed).double(), rtol=1e-3, atol=1e-3
            )

    def files(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            fastrbm.save(self.model, path := Path(folder, "model.safetensors"))
            for device, model in (("cpu", self.on_cpu), (self.device, self.model)):
                loaded = fastrbm.load(path, device=device)
                assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    def resume(self) -> None:
        """A run that is interrupted in its second epoch goes on from its checkpoint."""
        epochs: list[int] = []

        def interrupt(model: Any, history: fastrbm.History) -> None:
            epochs.append(len(history.loss))
            if epochs == [1, 2]:
                raise KeyboardInterrupt

        with tempfile.TemporaryDirectory() as folder:
            saving = {"checkpoint": Path(folder, "run"), "checkpoint_seconds": 1e-9}
            with suppress(KeyboardInterrupt):
                self._fitted(self.device, 3, seed=4, callbacks=[interrupt], **saving)
            model = self._fitted(self.device, 3, seed=5, callbacks=[interrupt], **saving)
        assert epochs.count(1) == 1 and epochs[-1] == 3, f"the epochs ran as {epochs}"
        assert _nats(model.cpu(), self.rows).isfinite().all()


def check(device: str, name: str) -> None:
    trial = Trial(device, kind := KINDS[name])
    aspects: list[Callable[[], dict[str, float] | None]] = [trial.fit, trial.graph]
    if not (kind.options or kind.evaluating or kind.data_on_host):
        # A failed capture can spoil the stream, so training comes last.
        aspects[:0] = trial.score, trial.sample, trial.ais, trial.impute, trial.files
    if name == "rbm":
        aspects.append(trial.resume)
    for aspect in aspects:
        with finding(
            aspect.__name__, FALLBACKS if kind.options else (*FALLBACKS, EAGER)
        ) as figures:
            figures |= aspect() or {}
