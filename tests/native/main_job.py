"""Trains, scores and samples a small RBM. test_install.py runs this against each install.

The argument, if any, names the backend to force. Prints what happened as JSON.
"""

import contextlib
import json
import sys
import warnings

import torch

import fastrbm


def main():
    torch.manual_seed(0)
    patterns = torch.rand(3, 12) < 0.5
    data = (patterns[torch.randint(3, (512,))] ^ (torch.rand(512, 12) < 0.05)).float()
    chosen = fastrbm.backend(sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext()
    with chosen, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fastrbm.RBM(12, 6)
        fastrbm.fit(model, data, epochs=20, batch_size=64, n_chains=64, progress=False)
        estimate = fastrbm.ais(model, n_steps=500, n_chains=200, data=data)
        with torch.no_grad():
            log_z = fastrbm.exact_log_z(model)
            log_likelihood = (-model.free_energy(data) - log_z).mean()
        samples = model.sample(4, steps=10)
    means = data.mean(0)
    report = {
        "package": fastrbm.__file__,
        "module": getattr(sys.modules.get("fastrbm._cpu"), "__file__", None),
        "warnings": [str(warning.message) for warning in caught],
        "estimate": float(estimate.log_z),
        "stderr": float(estimate.stderr),
        "exact": float(log_z),
        "log_likelihood": float(log_likelihood),
        "independent": float(torch.distributions.Bernoulli(means).log_prob(data).sum(-1).mean()),
        "samples": samples.tolist(),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
