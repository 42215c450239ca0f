"""What `fit` reports."""

from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor

from fastrbm.partition.trajectory import Trajectory


@dataclass(frozen=True)
class Trial:
    """A run that `fit` tried, and its held-out score.

    ``error`` is the standard error of the gap between that score and the best before it.
    """

    epochs: int
    weight_decay: float
    score: float
    error: float

    def __str__(self) -> str:
        return f"{_settings(self.epochs, self.weight_decay)}: held out {self.score:.3f}"


@dataclass
class History:
    """One entry for each epoch, unless said otherwise.

    If `fit` chose the epochs, they are those of the run that the model ends with.

    Attributes:
        loss: The mean contrastive loss in nats per row. It is no likelihood: it hovers near zero
            while the chains keep up with the model, unless a flow adds its own terms.
        learning_rate: The rate of the epoch's last step, before any shortening.
        seconds: The time spent in training so far, pretraining included.
        betas: With parallel tempering, the ladder of the epoch's last step.
        swap_rates: With parallel tempering, the epoch's mean swap rate for each pair of rungs.
        auxiliary_loss: With a flow, the part of ``loss`` that trains its decoders.
        pretraining: The history of each RBM that a deep model started from.
        validation: The score of each validation; for held-out data, nats per row or frame.
        validation_epochs: The epochs that had ended at each of those, so counted from 1.
        best_epoch: The one of them with the highest score, or None.
        log_z: With trajectory tempering, the running estimate at the epoch's end.
        trials: If `fit` chose the epochs, each run that it tried. Else the next three are None.
        weight_decay: That of the run.
        held_out: The score of what was chosen, before any training on the held-out rows.
        independent: That of independent units, on the same rows.
        trajectory: With trajectory tempering, the ladder to the model that `fit` ends with, and
            else None. It is no field of the dataclass, so ``asdict`` gives plain data.
    """

    loss: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    betas: list[list[float]] = field(default_factory=list)
    swap_rates: list[list[float]] = field(default_factory=list)
    auxiliary_loss: list[float] = field(default_factory=list)
    pretraining: list["History"] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    validation_epochs: list[int] = field(default_factory=list)
    best_epoch: int | None = None
    log_z: list[float] = field(default_factory=list)
    trials: tuple[Trial, ...] = ()
    weight_decay: float | None = None
    held_out: float | None = None
    independent: float | None = None
    trajectory = cast(Trajectory | None, None)


def restored(fields: dict[str, Any]) -> History:
    """Undo `dataclasses.asdict`."""
    history = History(**fields)
    history.pretraining = [restored(x) for x in fields["pretraining"]]
    history.trials = tuple(Trial(**x) for x in fields.get("trials", ()))
    return history


def summary(history: History) -> str:
    """Say what a search chose, and how that scored."""
    choice = "no run did better, so none was kept (give epochs to train regardless)"
    if history.loss:
        choice = f"chose {_settings(len(history.loss), history.weight_decay or 0)}"
    scores = f"{history.held_out:.3f}, and independent units {history.independent:.3f}"
    return f"held out: {scores}; {choice}"


def _settings(epochs: int, weight_decay: float) -> str:
    return f"{epochs:,} epoch{'s' * (epochs != 1)} with weight decay {weight_decay:.2g}"


@dataclass
class Tally:
    """An epoch so far, by the names of `History`: what is averaged, and what counts as it ends."""

    sums: dict[str, Any] = field(default_factory=dict)
    latest: dict[str, Any] = field(default_factory=dict)

    def add(self, info: Any, **amounts: Tensor | None) -> None:
        """Count a step, without reading the device."""
        if hasattr(info, "swap_rates"):
            self.latest["betas"], amounts["swap_rates"] = info.betas, info.swap_rates
        for name, amount in amounts.items():
            if amount is not None:
                self.sums[name] = self.sums.get(name, 0.0) + amount.double()

    def entries(self, n_steps: int) -> dict[str, Any]:
        values = {name: total / n_steps for name, total in self.sums.items()} | self.latest
        return {name: x.tolist() if isinstance(x, Tensor) else x for name, x in values.items()}
