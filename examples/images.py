"""Model grey images by CD-1 and PCD-1 (Table 2 and Figure 2 of Liu, Xie and Wang)."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import comparison
import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.io import loadmat
from torch import Tensor

import fastrbm

METHODS = {"CD-1": False, "PCD-1": True}
BATCH = 125
DENSITY = "log2 density per pixel"


class Setting(NamedTuple):
    n_hidden: int
    width: int  # Of each of a MADE's three hidden layers
    most_rows: int | None
    epochs: int  # Of a flow. Those of an RBM alone cost far less, so it gets three times as many.
    ais_steps: int


def setting_for(name: str, n_rows: int, n_pixels: int) -> Setting:
    if name == "quick":
        return Setting(32, 128, 5000, 3, 200)
    # The paper has one size for MNIST and one for the rest, and trains "until convergence".
    n_hidden, width = (100, 512) if n_pixels <= 784 else (200, 1024)
    return Setting(n_hidden, width, None, min(12, math.ceil(180_000 / n_rows)), 3000)


def grey(images: np.ndarray, name: str) -> np.ndarray:
    """Return ``(n, height, width)`` levels from 0 to 255, from grey or RGB images."""
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        # Channels come first, or as in SVHN, the images are counted last.
        images = np.moveaxis(images, *((1, 3) if images.shape[1] in (1, 3) else (3, 0)))
    if not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (1, 3))):
        raise SystemExit(f"{name} must be (n, height, width), or RGB too, not {images.shape}.")
    if not (images.min() >= 0 and images.max() <= 255):
        raise SystemExit(f"{name} must lie in 0..255, not {images.min()}..{images.max()}.")
    if images.dtype.kind == "f" and images.max() <= 1:
        images = 255 * images
    if images.ndim == 4:
        images = images @ np.array([1.0] if images.shape[3] == 1 else [0.299, 0.587, 0.114])
    return images.round().astype(np.uint8)


def load(path: Path, validate: bool) -> tuple[np.ndarray, np.ndarray]:
    """Read ``x_train`` and ``x_test``, or hold out a random tenth of the file's only images."""
    file, test = loadmat(path) if path.suffix == ".mat" else np.load(path), None
    arrays = {"x_train": file} if isinstance(file, np.ndarray) else dict(file)
    names = ["x_train"] if "x_train" in arrays else [k for k, x in arrays.items() if np.ndim(x) > 2]
    if len(names) != 1:
        raise SystemExit(f"{path} must hold x_train, or one array of images: {', '.join(arrays)}.")
    train = grey(arrays[names[0]], "The images")
    if "x_test" in arrays:
        test = grey(arrays["x_test"], "x_test")
    for _ in range((test is None) + validate):
        order = np.random.default_rng(0).permutation(len(train))
        train, test = np.split(train[order], [len(train) * 9 // 10])
    assert test is not None
    return train, test


def dequantised(images: np.ndarray, seed: int) -> Tensor:
    """Return rows of ``(level + U[0, 1)) / 256``, whose density is bounded."""
    levels = images.reshape(len(images), -1)
    return torch.from_numpy(levels + np.random.default_rng(seed).random(levels.shape, "f")) / 256


def rmse(images: Tensor, truth: Tensor) -> float:
    """Clip to the pixels' range first, as the exact inverse can run away on an odd image."""
    return (images.nan_to_num(0.5).clamp(0, 1) - truth).square().mean().sqrt().item()


@torch.no_grad()
def scores(model: Any, train: Tensor, test: Tensor, ais_steps: int) -> dict[str, float]:
    estimate = fastrbm.ais(model, n_steps=ais_steps, n_chains=24, data=train[:5000])
    nats = model.log_prob(test, log_z=estimate.log_z).double().mean().item()
    bits = test.shape[1] * math.log(2)
    result = {
        DENSITY: nats / bits,
        "by reverse AIS": (nats + estimate.log_z - estimate.reverse_log_z) / bits,
        "code length, bits per pixel": 8 - nats / bits,
        "nats per image": nats,
        "AIS doubts": len(estimate.doubts),
        "RMSE": rmse(model.reconstruct(test), test),
    }
    if isinstance(model, fastrbm.PIAF):
        result["RMSE by the decoder"] = rmse(model.reconstruct(test, exact=False), test)
    return result


def draw_errors(report: comparison.Report, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, rows = figure.subplots(), [row for row in report.rows if "RMSE" in report.rows[row]]
    for offset, column in ((-0.2, "RMSE"), (0.2, "RMSE by the decoder")):
        if places := [i for i, row in enumerate(rows) if column in report.rows[row]]:
            means, spreads = zip(*(report.summary(rows[i], column) for i in places), strict=True)
            axes.barh([i + offset for i in places], means, 0.4, xerr=spreads, label=column)
    axes.set(yticks=range(len(rows)), yticklabels=rows, xlabel="Reconstruction error, of 0 to 1")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=120)


def draw_samples(samples: dict[str, Tensor], shape: tuple[int, ...], path: Path) -> None:
    figure = Figure(figsize=(10, 0.7 * len(samples)), layout="constrained")
    panels = figure.subplots(len(samples), squeeze=False)[:, 0]
    for axes, (name, rows) in zip(panels, samples.items(), strict=True):
        axes.imshow(torch.cat(list(rows.view(-1, *shape)), dim=1), cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(name.replace(", ", "\n"), rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = comparison.parser(__doc__)
    parser.add_argument("images", type=Path, help="an .npy, .npz or .mat file")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--ais-steps", type=int, help="in place of the setting's")
    options = parser.parse_args()
    images, held_out = load(options.images, options.validate)
    setting = setting_for(options.setting, len(images), images[0].size)
    train, test = dequantised(images[: setting.most_rows], 0), dequantised(held_out, 1)
    n_pixels, stem = train.shape[1], options.out / options.images.stem

    print(f"{len(train)} training and {len(test)} held-out images, dequantised to [0, 1).")
    report, samples = comparison.Report(Path(f"{stem}.json")), {"Held-out images": test[:12]}
    report.add_gaussians(train, test, DENSITY, n_pixels * math.log(2))
    runs = [(method, name) for method in options.methods for name in options.models]
    for seed in comparison.seeds(options):
        for method, name in runs:
            torch.manual_seed(seed)
            model = comparison.build(
                name, n_pixels, setting.n_hidden, [setting.width] * 3, options.activation
            )
            if isinstance(model, fastrbm.PIAF):
                # A scale of its own would magnify a pixel that is almost never lit.
                model.location.copy_(train.mean(0))
                model.scale.fill_(train.var(0).mean().sqrt())
            fastrbm.fit(
                model,
                train,
                epochs=(options.epochs or setting.epochs) * (1 if name.startswith("pIAF") else 3),
                batch_size=BATCH,
                sampler=fastrbm.Gibbs(1),
                persistent=METHODS[method],
                n_chains=BATCH,
                reweight=False,
                jump=False,
                min_std=1e-4,  # Dequantising already puts a floor under the variance.
            )
            row, ais_steps = f"{name}, {method}", options.ais_steps or setting.ais_steps
            report.add(row, scores(model, train, test, ais_steps), seed=seed)
            samples.setdefault(row, model.sample(12, steps=ais_steps // 5))
    print(report)
    draw_errors(report, Path(f"{stem}_errors.png"))
    draw_samples(samples, images.shape[1:], Path(f"{stem}_samples.png"))
    print(f"Figures: {stem}_errors.png and {stem}_samples.png")


if __name__ == "__main__":
    main()
