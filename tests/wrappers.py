"""Tiny models of every kind that Liu, Xie and Wang describe, named by their parts."""

import torch

import fastrbm

CONTINUOUS = ["gaussian", "slab", "flow-gaussian", "flow-slab"]
FLOWS = CONTINUOUS[2:]
BASES = ["binary", *CONTINUOUS]
_MACHINES = {"binary": fastrbm.RBM, "gaussian": fastrbm.GaussianRBM, "slab": fastrbm.SpikeSlabRBM}


def fresh(kind, n_visible=3, n_hidden=2, *, steps=2, hidden=(8, 7), activation="tanh", **options):
    *wrappers, machine = kind.split("-")
    model = _MACHINES[machine](n_visible, n_hidden, **options)
    if "flow" in wrappers:
        model = fastrbm.PIAF(model, steps=steps, hidden=hidden, activation=activation)
    return fastrbm.Recurrent(model, hidden_size=8) if "rnn" in wrappers else model


@torch.no_grad()
def scrambled(*arguments, spread=0.3, **options):
    """Return a model in which no parameter or buffer has a telling value."""
    model = fresh(*arguments, **options)
    for parameter in model.parameters():
        parameter.add_(spread * torch.randn_like(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith(("location", "scale")):
            buffer.add_(0.5 * torch.rand_like(buffer))
    return model


def rows_for(kind, *shape):
    return torch.rand(shape).round() if "binary" in kind else torch.randn(shape)


def banana(*batch):
    first = torch.randn(batch)
    return torch.stack([first, 0.5 * first.square() + 0.4 * torch.randn(batch)], -1)


def wandering(n, time, width=2):
    """Return sequences in which a frame says much about the mean and the spread of the next."""
    frames = [torch.randn(n, width)]
    for _ in range(time - 1):
        frames.append(0.8 * frames[-1] + 0.6 * frames[-1].sigmoid() * torch.randn(n, width))
    return torch.stack(frames, 1)


@torch.no_grad()
def likelihood(model, data):
    recurrent = isinstance(model, fastrbm.Recurrent)
    log_z = model.exact_log_z(data) if recurrent else fastrbm.exact_log_z(model)
    return model.log_prob(data, log_z=log_z).mean().item()
