"""The headline jobs. Each is made by a function of the data's folder and of a `Scale`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise

import annealing
import floors
import rivals
import sites
import torch
import training
from floors import DRAW, EXPONENTIAL, TABLES, Product
from mnist_files import load_mnist, load_rbm
from torch.nn import functional

import fastrbm
from fastrbm import ops
from fastrbm.benchmark.workloads import Stack, TemperingWorkload, Workload

OWN_LOOP = "fastrbm with autograd"


@dataclass(frozen=True)
class Scale:
    """Factors on a job's chains or rows, and on its steps."""

    chains: int = 1
    steps: int = 1


@dataclass(frozen=True)
class Job:
    fused: Callable
    plain: Callable
    products: list[Product]
    other_operations: float
    # Each makes a call, or returns None.
    others: dict[str, Callable] = field(default_factory=dict)

    @property
    def operations(self):
        return self.other_operations + sum(product.operations for product in self.products)


class NeedsData(Exception):
    pass


@functools.cache
def mnist(folder):
    if folder is None:
        raise NeedsData
    train, test = load_mnist(folder)
    return torch.bernoulli(train[:12_800], generator=torch.Generator().manual_seed(0)), test


def trained(folder, chains, steps):
    start = mnist(folder)[1][:chains]
    model = load_rbm(folder / "rbm_mnist_cd25_500.npz").requires_grad_(False)
    return Workload(model.weight, model.visible_bias, model.hidden_bias, start, steps)


def gibbs_workload(folder, scale, shape, chains, steps, gaussian=False):
    sizes = chains * scale.chains, steps * scale.steps
    return Workload.random(*shape, *sizes, gaussian=gaussian) if shape else trained(folder, *sizes)


def gibbs(folder, scale, *arguments):
    workload = gibbs_workload(folder, scale, *arguments)
    others = {name: functools.partial(make, workload) for name, make in rivals.LIBRARIES.items()}
    runs = workload.run_fastrbm, workload.run_plain_torch
    return Job(*runs, floors.sweeps(workload), floors.draws(workload), others)


def categorical(folder, scale, n_sites, categories=21, n_hidden=100):
    chains, steps, units = 256 * scale.chains, 20 * scale.steps, n_sites * categories
    model = sites.OneHot(n_sites, categories, n_hidden, chains, steps)
    products = [
        Product(chains, units, n_hidden, steps, 1 / categories),
        Product(chains, n_hidden, units, steps, TABLES),
    ]
    draws = chains * steps * ((n_sites + n_hidden) * DRAW + units * EXPONENTIAL)
    sweeps = {
        "multinomial": lambda: model.by_multinomial,
        "torch.compile": lambda: torch.compile(model.by_running_sums, fullgraph=True),
    }
    others = {
        name: lambda make=make: functools.partial(model.run_plain_torch, make())
        for name, make in sweeps.items()
    }
    return Job(model.run_fastrbm, model.run_plain_torch, products, draws, others)


def ais(folder, scale):
    workload = trained(folder, 100 * scale.chains, 1000 * scale.steps)
    products = floors.sweeps(replace(workload, steps=20), beta=2 / 3)  # The schedule's mean
    given = workload, mnist(folder)[0][:2000]
    return Job(
        *annealing.whole_estimates(*given),
        [replace(product, times=workload.steps) for product in products],
        floors.draws(workload, 1),
        {
            "torch.compile": lambda: annealing.whole_estimates(
                *given, annealing.compiled_log_weights()
            )[1]
        },
    )


def tempering(folder, scale):
    rungs, chains = 16, 32 * scale.chains
    rbm = trained(folder, rungs * chains, 20 * scale.steps)
    stack = Stack([rbm.weight], [rbm.visible_bias, rbm.hidden_bias])
    # Chains that have settled flip fewer units than those that start from coins.
    settled = TemperingWorkload(stack, stack.random_state(rungs, 32), 100).run_fastrbm()
    workload = TemperingWorkload(stack, [settled.repeat(1, scale.chains, 1), None], rbm.steps)
    betas = torch.linspace(0, 1, rungs).repeat_interleave(32)[:, None]
    products = floors.sweeps(replace(rbm, start=settled.flatten(0, 1), steps=20), betas)
    products = [replace(x, rows=rungs * chains, times=rbm.steps) for x in products]
    others = {"torch.compile": lambda: rivals.compiled_tempering(workload)}
    return Job(
        workload.run_fastrbm, workload.run_plain_torch, products, floors.draws(rbm, 1), others
    )


@functools.cache
def partly_trained(folder):
    """Return an RBM after 500 steps. A fresh one's units are half on, which lasts a few steps."""
    torch.manual_seed(0)
    model = fastrbm.RBM(784, 500)
    options = {"sampler": fastrbm.Gibbs(), "batch_size": 128, "progress": False}
    fastrbm.fit(model, mnist(folder)[0], epochs=5, **options)
    return model


def pcd(folder, scale, sweeps):
    model, rows, sweeps = partly_trained(folder), 128 * scale.chains, sweeps * scale.steps
    batches = mnist(folder)[0].split(rows)
    given = model, batches, 0.01
    workload = Workload(*(x.detach() for x in model.parameters()), batches[0], sweeps)
    gradient = Product(2 * rows, 784, 500, 2, floors.share_of(batches[0]))
    others = {
        "torch.compile": lambda: training.PlainRBMStep(*given, sweeps, compiled=True),
        OWN_LOOP: lambda: training.FusedStep(*given, fastrbm.Gibbs(sweeps)),
    }
    if sweeps == 1:
        others["scikit-learn"] = lambda: training.scikit_learn_step(*given)
    return Job(
        training.DescentStep(*given, fastrbm.Gibbs(sweeps)),
        training.PlainRBMStep(*given, sweeps),
        [*floors.sweeps(workload), gradient],
        floors.draws(workload) + 2 * rows * 500 * EXPONENTIAL,
        others,
    )


def gdbm(folder, scale):
    sizes, rungs, rows = (4096, 500, 500, 500), 6, 64 * scale.chains
    stack, model = Stack.random(sizes, gaussian=True), fastrbm.GaussianDBM(sizes)
    with torch.no_grad():
        for own, given in zip(
            [*model.weights, *model.biases], [*stack.weights, *stack.biases], strict=True
        ):
            own.copy_(given)
    given = model, torch.randn(4, rows, sizes[0]).unbind(), 1e-5
    sampler, sweeps = fastrbm.ParallelTempering(rungs, rule="fixed"), model.mean_field_steps
    products = [
        *(Product(rungs * rows, 4096, 500), Product(rungs * rows, 500, 4096, share=TABLES)),
        Product(rungs * rows, 500, 500, 4, TABLES),
        *(Product(rows, 4096, 500, 2), Product(rows, 500, 500, 4 * sweeps + 2)),
        *(
            Product(4096, 2 * rows, 500),
            Product(500, 2 * rows, 500, 2),
            Product(2 * rows, 500, 4096),
        ),
    ]
    draws = rows * (rungs * sum(sizes) * DRAW + sweeps * 1500 * EXPONENTIAL)
    others = {
        "torch.compile": lambda: training.PlainDeepStep(*given, rungs, compiled=True),
        OWN_LOOP: lambda: training.FusedStep(*given, sampler),
    }
    steps = training.DescentStep(*given, sampler), training.PlainDeepStep(*given, rungs)
    return Job(*steps, products, draws, others)


def masked_linear(folder, scale, rows=125, shape=(1024, 1024), shuffled=False):
    rows, (n_in, n_out) = rows * scale.chains, shape
    x, weight = (torch.randn(n, n_in, requires_grad=True) for n in (rows, n_out))
    ins, outs = torch.arange(n_in), torch.arange(n_out) * n_in // n_out
    if shuffled:
        ins, outs = ins[torch.randperm(n_in)], outs[torch.randperm(n_out)]
    mask, grad = (outs[:, None] >= ins).float(), torch.randn(rows, n_out)

    def fused(x, weight):
        return ops.masked_linear(x, weight, in_degrees=ins, out_degrees=outs)

    def plain(x, weight):
        return functional.linear(x, weight * mask)

    def both_ways(forward):
        return lambda: torch.autograd.grad(forward(x, weight), (x, weight), grad)[0]

    products = [Product(rows, n_in, n_out, 2, 0.5), Product(n_out, rows, n_in, 1, 0.5)]
    others = {"torch.compile": lambda: both_ways(torch.compile(plain, fullgraph=True))}
    return Job(both_ways(fused), both_ways(plain), products, 0, others)


def piaf(folder, scale):
    rows, model = 125 * scale.chains, fastrbm.PIAF(fastrbm.GaussianRBM(784, 100), activation="relu")
    given = model, torch.rand(4, rows, 784).unbind(), 1e-5
    products = [Product(rows, 784, 100, 2), Product(2 * rows, 784, 100, 3)]
    for i, (below, above) in enumerate(pairwise((784, 512, 512, 512, 1568))):
        products += [
            Product(rows, below, above, 4 if i else 2, 0.5),
            Product(above, rows, below, 2, 0.5),
        ]

    def compiled():
        step = training.PlainFlowStep(*given)
        step.loss = torch.compile(step.loss, fullgraph=True)
        return step

    return Job(
        training.FusedStep(*given, fastrbm.Gibbs(), torch.optim.Adam, persistent=False),
        training.PlainFlowStep(*given),
        products,
        rows * 884 * DRAW,
        {"torch.compile": compiled},
    )


@dataclass(frozen=True)
class Row:
    title: str
    target: float
    function: Callable
    arguments: tuple = ()
    has_steps: bool = True
    against: tuple[str, float] | None = None  # Another rival, and the target against that

    def scales(self):
        scales = {"as it is": Scale(), "10 × chains": Scale(10)}
        return scales | {"10 × steps": Scale(1, 10)} if self.has_steps else scales

    def make(self, folder, scale=Scale()):
        torch.manual_seed(0)
        torch.compiler.reset()
        return self.function(folder, scale, *self.arguments)


ROWS = {
    "trained": Row("Gibbs, trained, 256 chains, 20 steps", 8, gibbs, (None, 256, 20)),
    "one-step": Row("Gibbs, trained, 256 chains, 1 step", 4, gibbs, (None, 256, 1)),
    "random": Row("Gibbs, 784 × 500, 256 chains, 20 steps", 10, gibbs, ((784, 500), 256, 20)),
    "small": Row("Gibbs, 64 × 32, 64 chains, 100 steps", 10, gibbs, ((64, 32), 64, 100)),
    "large": Row("Gibbs, 4096 × 4096, 256 chains, 10 steps", 4.5, gibbs, ((4096, 4096), 256, 10)),
    "one-chain": Row("Gibbs, trained, 1 chain, 1,000 steps", 4, gibbs, (None, 1, 1000)),
    "gaussian": Row(
        "Gaussian Gibbs, 4096 × 500, 64 chains, 20 steps", 2, gibbs, ((4096, 500), 64, 20, True)
    ),
    **{
        f"{n}-sites": Row(
            f"Categorical Gibbs, {n} sites of 21 × 100, 256 chains, 20 steps", 5, categorical, (n,)
        )
        for n in (31, 200)
    },
    "ais": Row("AIS, trained, 100 chains, 1,000 steps", 6, ais),
    "tempering": Row("Tempering, trained, 16 × 32 chains, 20 rounds", 6, tempering),
    "pcd-10": Row("PCD-10 step by `descend` on MNIST, 784 × 500, batch 128", 4, pcd, (10,)),
    "pcd-1": Row(
        "PCD-1 step by `descend` on MNIST, 784 × 500, batch 128",
        2,
        pcd,
        (1,),
        against=("scikit-learn", 3),
    ),
    "gdbm": Row("GDBM step by `descend`, 4096-500-500-500, batch 64", 2, gdbm, has_steps=False),
    "masked": Row(
        "`masked_linear` and its backward, 125 × 1024 × 1024", 1.6, masked_linear, has_steps=False
    ),
    "piaf": Row("pIAF-GRBM step, 784 × 100, batch 125", 1.4, piaf, has_steps=False),
}
