"""Compress frog calls to five features, and classify those (Table 3 of Liu, Xie and Wang)."""

import csv
from pathlib import Path

import comparison
import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from torch import Tensor

import fastrbm

RANKS = ("Family", "Genus", "Species")
N_FEATURES, HIDDEN = 5, (128, 128, 128)
EPOCHS = {"quick": 15, "paper": 40}


def load(path: Path) -> tuple[Tensor, dict[str, np.ndarray]]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    values = [[float(x) for name, x in row.items() if name.startswith("MFCC")] for row in rows]
    return torch.tensor(values), {rank: np.array([row[rank] for row in rows]) for rank in RANKS}


def main() -> None:
    parser = comparison.parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds Frogs_MFCCs.csv")
    options = parser.parse_args()
    calls, labels = load(options.data / "Frogs_MFCCs.csv")
    train = np.random.default_rng(0).permutation(len(calls))
    for _ in range(1 + options.validate):
        train, test = np.split(train, [len(train) * 4 // 5])
    calls = (calls - calls[train].mean(0)) / calls[train].std(0)

    def accuracies(features: np.ndarray) -> dict[str, float]:
        svm = make_pipeline(StandardScaler(), LinearSVC())
        return {
            f"{rank} %": 100 * svm.fit(features[train], y[train]).score(features[test], y[test])
            for rank, y in labels.items()
        }

    print(f"{len(train)} training and {len(test)} held-out calls. Nats are per standardised call.")
    report = comparison.Report(options.out / "anuran.json")
    report.add_gaussians(calls[train], calls[test], "nats")
    report.add("Raw features", accuracies(calls.numpy()))
    report.add("PCA", accuracies(PCA(N_FEATURES).fit(calls[train]).transform(calls)))
    for seed in comparison.seeds(options):
        for name in options.models:
            torch.manual_seed(seed)
            model = comparison.build(name, calls.shape[1], N_FEATURES, HIDDEN, options.activation)
            fastrbm.fit(model, calls[train], epochs=options.epochs or EPOCHS[options.setting])
            with torch.no_grad():
                nats = model.log_prob(calls[test], log_z=fastrbm.exact_log_z(model)).mean().item()
                report.add(name, {"nats": nats, **accuracies(model(calls).numpy())}, seed=seed)
    print(report)


if __name__ == "__main__":
    main()
