"""Ways to run a workload. Each returns a call to time, or None if it has no such model."""

from dataclasses import replace

import numpy as np
import torch

from fastrbm.benchmark.workloads import TemperingWorkload, fire


def compiled(workload):
    # One sweep is compiled, as unrolling the loop only lengthens the compilation.
    sweep = torch.compile(workload.plain_sweep, fullgraph=True)
    return repeated(sweep, workload.start, workload.steps)


def in_place(workload):
    return replace(workload, draw=fire).run_plain_torch


def scikit_learn(workload):
    from sklearn.neural_network import BernoulliRBM

    if workload.variance is not None:
        return None
    model = BernoulliRBM(n_components=len(workload.hidden_bias))
    model.components_ = np.ascontiguousarray(workload.weight.T)
    model.intercept_visible_ = workload.visible_bias.numpy()
    model.intercept_hidden_ = workload.hidden_bias.numpy()
    # Its sweep returns booleans; float32 keeps the next product in single precision.
    return repeated(
        lambda visible: model.gibbs(visible).astype(np.float32),
        workload.start.numpy(),
        workload.steps,
    )


def learnergy(workload):
    from learnergy.models.bernoulli import RBM

    if workload.variance is not None:
        return None
    model = RBM(*workload.weight.shape).requires_grad_(False)
    model.W.copy_(workload.weight)
    model.a.copy_(workload.visible_bias)
    model.b.copy_(workload.hidden_bias)
    return repeated(
        lambda visible: model.visible_sampling(model.hidden_sampling(visible)[1])[1],
        workload.start,
        workload.steps,
    )


def repeated(sweep, start, steps):
    def run():
        visible = start
        for _ in range(steps):
            visible = sweep(visible)
        return torch.as_tensor(visible)

    return run


def compiled_tempering(workload):
    """Two rounds are compiled, which give each pair a turn."""

    @torch.compile(fullgraph=True)
    def two_rounds(visible):
        return TemperingWorkload(workload.model, [visible, None], 2).plain_rounds()[0]

    return repeated(two_rounds, workload.start[0], workload.steps // 2)


LIBRARIES = {
    "in place": in_place,
    "torch.compile": compiled,
    "scikit-learn": scikit_learn,
    "learnergy": learnergy,
}
