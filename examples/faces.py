"""Complete the left halves of faces with a Gaussian DBM, after Cho, Raiko and Ilin.

The faces are the Olivetti set, from AT&T Laboratories Cambridge.
"""

import argparse
import copy
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import face_figures
import numpy as np
import torch
from torch import Tensor

import fastrbm

N_TRAINING, N_FOLDS, N_COMPONENTS = 350, 5, 100


@dataclass(frozen=True)
class Settings:
    """The options of `fit` for each stage. Without a variance, it is learned."""

    variance: float | None
    lowest: dict[str, Any]
    upper: dict[str, Any]
    joint: dict[str, Any]
    finish: dict[str, Any] | None  # What differs in a last stretch of joint training.
    impute_steps: int


_CD = {"sampler": fastrbm.Gibbs(steps=5), "persistent": False}
_PAPER = {
    "adaptive_rate": True,
    "weight_decay": 0.005,
    "sampler": fastrbm.ParallelTempering(6, base="cho", rule="cho"),
}
_PAPER_RBM = {**_PAPER, "epochs": 100, "learning_rate": 0.001}

SETTINGS = {
    # Chosen on held-out people, as with --fold, and never on the test faces.
    "tuned": Settings(
        variance=12.0,
        lowest={**_CD, "epochs": 100, "learning_rate": 0.01, "weight_decay": 0.05},
        upper={**_CD, "epochs": 5, "learning_rate": 0.002, "weight_decay": 0.005},
        joint={
            "epochs": 60,
            "adaptive_rate": True,
            "learning_rate": 0.003,
            "weight_decay": 0.01,
            "sampler": fastrbm.ParallelTempering(8, steps=2),
            "n_chains": 32,
        },
        finish={"epochs": 15, "learning_rate": 0.001},
        impute_steps=8,
    ),
    # The paper gives neither the ladder's length nor the epochs of pretraining.
    "paper": Settings(
        variance=None,
        lowest=_PAPER_RBM,
        upper=_PAPER_RBM,
        joint={**_PAPER, "epochs": 215, "learning_rate": 0.0005},
        finish=None,
        impute_steps=100,
    ),
}


class Faces:
    """Standardised training and test faces, and the mask of their right halves."""

    def __init__(self, folder: Path, fold: int | None) -> None:
        file = np.load(folder / "olivetti.npz")
        images, person = torch.from_numpy(file["images"]).float(), torch.from_numpy(file["person"])
        train = torch.arange(len(images)) < N_TRAINING
        test = ~train if fold is None else train & (person % N_FOLDS == fold)
        rows, side = images.flatten(1), images.shape[2]
        self.std, self.mean = torch.std_mean(rows[train & ~test], dim=0)
        self.train, self.test = ((rows[x] - self.mean) / self.std for x in (train & ~test, test))
        self.observed = torch.arange(rows.shape[1]) % side >= side // 2

    def grey(self, rows: Tensor) -> Tensor:
        return self.mean + self.std * rows

    def error(self, completed: Tensor) -> float:
        """Return the mean squared error of the left halves, in grey levels."""
        return (
            (self.grey(completed) - self.grey(self.test))[:, ~self.observed].square().mean().item()
        )

    def by_pca(self) -> Tensor:
        """Project the faces, with their left halves at the mean, on the first components."""
        axes = torch.linalg.svd(self.train, full_matrices=False).Vh[:N_COMPONENTS]
        return self.test.where(self.observed, (self.test * self.observed) @ axes.T @ axes)

    def by_ridge(self, penalty: float = 2000) -> Tensor:
        known = self.train * self.observed
        kernel = known @ known.T + penalty * torch.eye(len(known))
        guess = self.test @ known.T @ torch.linalg.solve(kernel, self.train)
        return self.test.where(self.observed, guess)


class Experiment:
    def __init__(self, faces: Faces, settings: Settings, n_hidden: int, length: float) -> None:
        self.faces, self.settings, self.n_hidden, self.length = faces, settings, n_hidden, length

    def fresh(self) -> fastrbm.GaussianDBM:
        sizes, variance = [len(self.faces.mean), *[self.n_hidden] * 3], self.settings.variance
        model = fastrbm.GaussianDBM(sizes, learn_variance=variance is None)
        model.log_variance.detach().fill_(math.log(variance or 1))
        return model

    def _fit(self, model: Any, rows: Tensor, options: dict[str, Any]) -> fastrbm.History:
        options = {"gradient": "enhanced", "batch_size": 64, **options}
        epochs = math.ceil(self.length * options.pop("epochs"))
        return fastrbm.fit(model, rows, epochs=epochs, **options)

    def pretrain(
        self, model: fastrbm.GaussianDBM, *, compared: bool = False, **changes: Any
    ) -> Any:
        """Return the lowest RBM. If ``compared``, the upper ones train as long as it does."""
        settings = self.settings
        upper = settings.upper | ({"epochs": settings.lowest["epochs"]} if compared else {})

        def train(machine: Any, rows: Tensor) -> None:
            lowest = isinstance(machine, fastrbm.GaussianRBM)
            self._fit(machine, rows, (settings.lowest if lowest else upper) | changes)

        return fastrbm.pretrain(model, self.faces.train, train)[0]

    def train(self, model: fastrbm.GaussianDBM, **changes: Any) -> fastrbm.History:
        """Train all layers together, and return the history before the finish."""
        options = {**self.settings.joint, "pretrain_epochs": 0, **changes}
        history = self._fit(model, self.faces.train, options)
        if self.settings.finish:
            self._fit(model, self.faces.train, options | self.settings.finish)
        return history

    def complete(self, model: Any, steps: int | None = None) -> Tensor:
        steps = steps or self.settings.impute_steps
        completed: Tensor = model.impute(
            self.faces.test, self.faces.observed, steps=steps, mean_field=True
        )
        return completed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds olivetti.npz")
    parser.add_argument("--settings", choices=SETTINGS, default="tuned")
    parser.add_argument(
        "--fold",
        type=int,
        choices=range(N_FOLDS),
        help="score a fifth of the training people, and leave the test faces out",
    )
    parser.add_argument("--hidden", type=int, default=500, help="the units in each hidden layer")
    parser.add_argument("--length", type=float, default=1.0, help="multiplies all the epochs")
    parser.add_argument("--no-figures", action="store_true", help="skip the runs for comparison")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/faces"), help="the figures' folder")
    options = parser.parse_args()
    if not (options.data / "olivetti.npz").is_file():
        parser.error(f"{options.data} holds no olivetti.npz.")
    torch.manual_seed(options.seed)

    began, faces = time.perf_counter(), Faces(options.data, options.fold)
    experiment = Experiment(faces, SETTINGS[options.settings], options.hidden, options.length)
    model = experiment.fresh()
    rbm = experiment.pretrain(model)
    pretrained = copy.deepcopy(model)
    history = experiment.train(model)

    models = {"Gaussian RBM": rbm, "Pretrained GDBM": pretrained, "Jointly trained GDBM": model}
    completions = {
        "Mean face": faces.test * faces.observed,
        "Ridge regression": faces.by_ridge(),
        "PCA": faces.by_pca(),
        **{name: experiment.complete(x) for name, x in models.items()},
    }
    print("Mean squared error of the left halves, in grey levels:")
    for name, completed in completions.items():
        settled = faces.error(experiment.complete(models[name], 300)) if name in models else None
        note = "" if settled is None else f" (after 300 sweeps of mean field, {settled:.1f})"
        print(f"  {name}: {faces.error(completed):.1f}{note}")
    print(f"The main run took {time.perf_counter() - began:.0f} s", flush=True)
    if options.no_figures:
        return

    compared = {"No pretraining, enhanced": experiment.fresh()}
    for gradient in ("plain", "enhanced"):
        compared[f"Long pretraining, {gradient}"] = other = experiment.fresh()
        experiment.pretrain(other, compared=True, gradient=gradient)
    for name, other in compared.items():
        experiment.train(other, gradient=name.split()[-1])
    compared["The main model"] = model
    sampler = replace(experiment.settings.joint["sampler"], rule="fixed")
    fixed = experiment.train(pretrained, sampler=sampler)
    with torch.no_grad():
        activities = {name: x.mean_field(faces.test)[1:] for name, x in compared.items()}
    print("Error, and each hidden layer's standard deviation over the faces:")
    for name, x in compared.items():
        spreads = ", ".join(f"{means.std(0).mean():.3f}" for means in activities[name])
        print(f"  {name}: {faces.error(experiment.complete(x)):.1f}; {spreads}")

    options.out.mkdir(parents=True, exist_ok=True)
    shown = {"Original": faces.test, **completions}
    figures = {
        "ladder": face_figures.ladder(history, fixed),
        "activities": face_figures.activities(activities),
        "learning_rate": face_figures.learning_rate(history),
        "completions": face_figures.completions({k: faces.grey(x) for k, x in shown.items()}),
    }
    for name, figure in figures.items():
        figure.savefig(options.out / f"{name}.png", dpi=110)
    print(f"Figures: {options.out}. In all it took {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
