"""Model motion capture or music (Tables 4 and 5 and Figure 3 of Liu, Xie and Wang)."""

from pathlib import Path
from typing import NamedTuple

import comparison
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from torch import Tensor

import fastrbm

SEGMENT = 250
NATS = "nats per frame"


class Setting(NamedTuple):
    n_hidden: int
    gru: int
    width: int  # Of each of a MADE's three hidden layers
    window: int  # The frames of a training sequence
    batch: int
    epochs: int
    weight_decay: float = 0.0
    min_std: float = 0.01
    activation: str = "relu"


# Held-out motions are often unlike any in training, so those models are kept broad.
SETTINGS = {
    ("mocap", "quick"): Setting(8, 64, 64, SEGMENT, 4, 5, 0.03, 0.15, "tanh"),
    ("mocap", "paper"): Setting(200, 500, 250, SEGMENT, 6, 12, 0.03, 0.15, "tanh"),
    ("gtzan", "quick"): Setting(5, 32, 50, 68, 16, 2),
    ("gtzan", "paper"): Setting(5, 100, 50, 68, 16, 12),
}


class Data(NamedTuple):
    sequences: Tensor
    train: np.ndarray
    test: np.ndarray
    genres: np.ndarray | None = None


def split(order: np.ndarray, validate: bool) -> list[np.ndarray]:
    """Hold out the last fifth of the last axis, and to validate, a fifth of the rest instead."""
    for _ in range(1 + validate):
        order, held_out = np.split(order, [round(0.8 * order.shape[-1])], axis=-1)
    return [order.flatten(), held_out.flatten()]


def load_mocap(folder: Path, validate: bool) -> Data:
    """Return standardised segments, without the channels that never move."""
    with np.load(folder / "cmu_mocap.npz") as file:
        trials = np.split(file["frames"], np.cumsum(file["lengths"])[:-1])
    pieces = [x[i : i + SEGMENT] for x in trials for i in range(0, len(x) - SEGMENT + 1, SEGMENT)]
    segments = torch.from_numpy(np.stack(pieces))
    train, test = split(np.random.default_rng(0).permutation(len(segments)), validate)
    std, mean = torch.std_mean(segments[train].double(), (0, 1))
    moves = std > 1e-3
    print(f"{int((~moves).sum())} constant channels are left out, as they have no density.")
    return Data(((segments - mean) / std)[..., moves].float(), train, test)


def load_gtzan(folder: Path, validate: bool) -> Data:
    """Return songs with each coefficient scaled to [0, 1], split within each genre."""
    with np.load(folder / "gtzan_mfcc_100songs.npz") as file:
        songs, genres = torch.from_numpy(file["mfcc"]).float(), file["genre_names"][file["genre"]]
    by_genre = np.stack([np.flatnonzero(genres == genre) for genre in np.unique(genres)])
    train, test = split(np.random.default_rng(0).permuted(by_genre, axis=1), validate)
    low, high = songs[train].flatten(0, 1).aminmax(dim=0)
    return Data((songs - low) / (high - low), train, test, genres)


def autoregression(train: Tensor, test: Tensor) -> float:
    """Return the nats per frame of a Gaussian whose mean is linear in the frame before."""

    def inputs(x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x[:, :-1].flatten(0, 1).double(), (0, 1), value=1)

    weights = torch.linalg.lstsq(inputs(train), train[:, 1:].flatten(0, 1).double()).solution
    errors = [x[:, 1:].flatten(0, 1) - inputs(x) @ weights for x in (train, test)]
    later = comparison.gaussian_log_density(*errors, diagonal=False)
    first = comparison.gaussian_log_density(train.flatten(0, 1), test[:, 0], diagonal=False)
    return later + (first - later) / test.shape[1]


@torch.no_grad()
def scores(model: fastrbm.Recurrent, test: Tensor, ais_steps: int) -> dict[str, float]:
    if model.n_hidden <= 12:
        result = {NATS: model.log_prob(test, log_z=model.exact_log_z(test)).mean().item()}
    else:
        estimate = model.ais(test, n_steps=ais_steps, n_chains=3)
        both = {NATS: estimate.log_z, "by reverse AIS": estimate.reverse_log_z}
        result = {k: model.log_prob(test, log_z=log_z).mean().item() for k, log_z in both.items()}
    # The paper's RMSE per frame is taken to be the root of a frame's summed squares.
    result["error"] = (model.reconstruct(test) - test).norm(dim=-1).mean().item()
    if isinstance(model.base, fastrbm.PIAF):
        error = model.reconstruct(test, exact=False) - test
        result["error by the decoder"] = error.norm(dim=-1).mean().item()
    return result


def accuracies(features: np.ndarray, data: Data) -> dict[str, float]:
    assert data.genres is not None
    train, test = features[data.train], features[data.test]
    classifiers = {
        "SVM %": SVC(),
        "k-NN %": KNeighborsClassifier(),
        "GPC %": GaussianProcessClassifier(RBF(np.sqrt(train.var(0).sum())), optimizer=None),
        "RF %": RandomForestClassifier(random_state=0),
    }
    return {
        name: 100
        * classifier.fit(train, data.genres[data.train]).score(test, data.genres[data.test])
        for name, classifier in classifiers.items()
    }


def draw_features(features: dict[str, np.ndarray], genres: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(3.2 * len(features) + 1.5, 3.4), layout="constrained")
    panels = figure.subplots(1, len(features), squeeze=False)[0]
    for axes, (name, rows) in zip(panels, features.items(), strict=True):
        points = PCA(2, random_state=0).fit_transform(rows)
        for genre in np.unique(genres):
            axes.scatter(*points[genres == genre].T, s=14, label=genre)
        axes.set(title=name, xlabel="First component", ylabel="Second component")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = comparison.parser(__doc__)
    parser.add_argument("name", choices=("mocap", "gtzan"))
    parser.add_argument("data", type=Path, help="has cmu_mocap.npz or gtzan_mfcc_100songs.npz")
    parser.add_argument("--ais-steps", type=int, default=200)
    options = parser.parse_args()
    data = (load_mocap if options.name == "mocap" else load_gtzan)(options.data, options.validate)
    setting = SETTINGS[options.name, options.setting]
    train, test = data.sequences[data.train], data.sequences[data.test]
    windows = [window for sequence in train for window in sequence.split(setting.window)]

    print(f"{len(train)} training and {len(test)} held-out sequences. Scores are in scaled units.")
    report, features = comparison.Report(options.out / f"{options.name}.json"), {}
    report.add_gaussians(train.flatten(0, 1), test.flatten(0, 1), NATS)
    report.add("Gaussian, linear in the last frame", {NATS: autoregression(train, test)})
    if data.genres is not None:
        report.add("Raw features", accuracies(data.sequences.flatten(1).numpy(), data))
    for seed in comparison.seeds(options):
        for name in options.models:
            torch.manual_seed(seed)
            hidden, activation = [setting.width] * 3, options.activation or setting.activation
            base = comparison.build(name, train.shape[2], setting.n_hidden, hidden, activation)
            model = fastrbm.Recurrent(base, hidden_size=setting.gru)
            epochs = options.epochs or setting.epochs
            fastrbm.fit(
                model,
                windows,
                epochs=epochs,
                batch_size=setting.batch,
                weight_decay=setting.weight_decay,
                min_std=setting.min_std,
            )
            row = "-".join([*name.split("-")[:-1], "RNN", name.split("-")[-1]])
            result = scores(model, test, options.ais_steps)
            if data.genres is not None:
                with torch.no_grad():
                    flat = model(data.sequences).flatten(1).numpy()
                result |= accuracies(flat, data)
                features.setdefault(row, flat)
            report.add(row, result, seed=seed)
    print(report)
    if data.genres is not None:
        draw_features(features, data.genres, options.out / "gtzan_features.png")
        print(f"Figure: {options.out / 'gtzan_features.png'}")


if __name__ == "__main__":
    main()
