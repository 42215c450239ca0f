"""Where and when `fit` saves its state, and whether a saved state belongs to this run."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm._arguments import amount
from fastrbm._ranks import Ranks
from fastrbm.models.scaled import Scaled
from fastrbm.storage import atomic, configuration, files
from fastrbm.storage.atomic import PathLike
from fastrbm.training import migration
from fastrbm.training.survey import are_alike, fingerprint

# Ranks agree on whether to save about this often.
_VOTE_SECONDS = 0.5

_WAYS_OUT = (
    "To resume, repeat the first call. To start afresh, choose another path or delete the file. To "
    "go on with other settings, choose another path and start from fastrbm.load or --init of it."
)


@dataclass(frozen=True)
class Labelled:
    """A checkpoint's path, with what only the caller of `fit` knows of the run."""

    path: PathLike
    settings: dict[str, Any] = field(default_factory=dict)  # A resumed run must share these.
    metadata: dict[str, Any] = field(default_factory=dict)  # As for `save`

    def __fspath__(self) -> str:
        return os.fspath(self.path)


class Checkpoints:
    """Only rank 0 touches the file, so the ranks need no common disk.

    A run holds the file while it reads, writes or trains. If another has written it in between,
    this one stops.
    """

    def __init__(self, model: nn.Module, path: PathLike, seconds: float, ranks: Ranks) -> None:
        self.model, self.path, self.ranks = model, Path(path), ranks
        self.label = path if isinstance(path, Labelled) else Labelled(path)
        self.lock: ExitStack | None = None
        self.stamp: tuple[int, ...] | None = None  # Of the file as this run last saw it
        self.seconds = amount("checkpoint_seconds", seconds, zero=True)
        self.configuration = configuration.describe(model)
        self.last, self.signal = time.monotonic(), 0
        self.interval, self.unvoted, self.voted = 1.0, 0, self.last  # In steps, steps and seconds
        self.handlers: dict[int, Any] = {}

    def of_layer(self, layer: int) -> Labelled:
        """Return the checkpoint of an RBM in pretraining."""
        return replace(self.label, path=self.path.with_name(f"{self.path.name}.layer{layer}"))

    def read(self) -> dict[str, Any] | None:
        """Return the saved state with the model's under "model", or None if there is no file."""
        self.stamp = self._stamp()
        with self._holding():
            return self.ranks.first(self._read)

    def _read(self) -> dict[str, Any] | None:
        atomic.remove_partial(self.path)
        if not self.path.exists():
            return None
        model, state, version = files.read(self.path)
        if state is None:
            raise ValueError(
                f"{self.path} is a saved model and no checkpoint, so fit neither resumes from it "
                "nor overwrites it. Choose another path."
            )
        self.check({"model": configuration.describe(model)}, {"model": self.configuration})
        if self.label.settings:
            self.check(state.get("caller", {}), self.label.settings)
        if isinstance(model, Scaled) and isinstance(self.model, Scaled):
            # Once standardised, all data has the same moments.
            scalings = (
                fingerprint(x.location, x.scale, dtype=torch.float64) for x in (model, self.model)
            )
            self.check_data("data", *scalings)
        state = migration.from_version_1(state, model) if version == 1 else state  # type: ignore[arg-type]
        return {**state, "model": dict(model.state_dict())}

    def _stamp(self) -> tuple[int, ...] | None:
        if self.ranks.rank == 0:
            with suppress(OSError):
                status = self.path.stat()
                return status.st_size, status.st_mtime_ns
        return None

    def _hold(self) -> None:
        with ExitStack() as lock:
            if not lock.enter_context(atomic.reserving(self.path)) or self.stamp != self._stamp():
                raise RuntimeError(
                    f"Another run is using the checkpoint {self.path}. Let it end or stop it, or "
                    "choose another path."
                )
            self.lock = lock.pop_all()

    def _release(self) -> None:
        if self.lock:
            self.lock.close()
        self.lock = None

    @contextmanager
    def _holding(self) -> Iterator[None]:
        outermost = self.lock is None
        try:
            self.ranks.first(lambda: self._hold() if outermost else None)
            yield
        finally:
            if outermost:
                self._release()

    def check(self, saved: dict[str, Any], given: dict[str, Any]) -> None:
        """Settings that a later release adds are not compared."""
        for name, value in saved.items():
            if given.get(name) != value:
                raise ValueError(
                    f"{self.path} is the checkpoint of another run: there {name} is {value}, and "
                    f"here {given.get(name)}. {_WAYS_OUT}"
                )

    def check_data(
        self, name: str, saved: Tensor, given: Tensor, *, repeatable: bool = True
    ) -> None:
        if are_alike(saved, given):
            return
        if repeatable:
            raise ValueError(f"{self.path} is the checkpoint of a run on other {name}. {_WAYS_OUT}")
        warnings.warn(
            f"Resuming from {self.path}, although the {name} is not as it was. Unless that is due "
            "to random transforms, this is the checkpoint of another run.",
            RuntimeWarning,
            stacklevel=5,
        )

    def is_due(self) -> bool:
        """Ask after each step. A vote makes the ranks wait for each other, so they hold fewer."""
        now = time.monotonic()
        is_due = bool(self.signal) or now - self.last >= self.seconds
        self.unvoted += 1
        if self.ranks.size == 1 or self.unvoted < self.interval:
            return is_due and self.ranks.size == 1
        steps = self.unvoted * min(self.seconds, _VOTE_SECONDS) / max(now - self.voted, 1e-9)
        votes, intervals = zip(*self.ranks.gather((is_due, steps)), strict=True)
        self.interval, self.unvoted, self.voted = min(*intervals, 2 * self.unvoted), 0, now
        return any(votes)

    def write(self, state: dict[str, Any], n_layers: int) -> None:
        """Save the state, which supersedes those of ``n_layers`` pretrained RBMs."""

        def write() -> None:
            whole = state | {"caller": self.label.settings}
            files.write(self.model, self.path, metadata=self.label.metadata, training=whole)
            self.stamp = self._stamp()
            for layer in range(n_layers):
                Path(self.of_layer(layer)).unlink(missing_ok=True)

        with self._holding():
            self.ranks.first(write)
        self.last = time.monotonic()
        if number := max(self.ranks.gather(self.signal)):
            self.signal = 0
            self._disarm()
            self._release()  # The signal may end the process, which would leave the lock's file.
            signal.raise_signal(number)
            # The program's own handler has let training go on.
            self.ranks.first(self._hold)
            self._arm()

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Hold back SIGINT and SIGTERM until after the next write. A second one acts at once."""
        try:
            with self._holding():
                self._arm()
                yield
        finally:
            self._disarm()
            if self.signal:
                signal.raise_signal(self.signal)

    def _arm(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self.handlers[number] = signal.signal(number, self._note)

    def _disarm(self) -> None:
        while self.handlers:
            signal.signal(*self.handlers.popitem())

    def _note(self, number: int, _: object) -> None:
        # torchrun passes on a signal that its workers have had already, which is no second one.
        if self.signal and self.ranks.size == 1:
            self.signal = 0
            self._disarm()
            signal.raise_signal(number)
        else:
            self.signal = number
            # A signal to the whole job ends a DataLoader's workers, and torch would raise at once.
            if (child := getattr(signal, "SIGCHLD", None)) and callable(signal.getsignal(child)):
                self.handlers.setdefault(child, signal.signal(child, lambda *_: None))
