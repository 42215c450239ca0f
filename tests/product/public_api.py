"""Describes the package's names and signatures, a line for each.

At a release, ``python tests/product/public_api.py`` lists those that the docs show, to be frozen.
"""

import argparse
import dataclasses
import inspect
import re
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

import fastrbm
from fastrbm import cli

LIST = Path(__file__).with_suffix(".txt")

# The docs name these only on the pages for contributors, or in another sense.
_NOT_PUBLIC = {"view", "machine"}


def _examples():
    """Return an object of each class that sets attributes as it is built or used."""
    rbm, real, rows = fastrbm.RBM(3, 2), fastrbm.GaussianRBM(3, 2), torch.eye(3)
    loss = fastrbm.ContrastiveLoss(rbm, fastrbm.Gibbs())
    loss(rows)
    return [
        rbm,
        real,
        loss,
        fastrbm.SpinRBM(3, 2),
        fastrbm.SpikeSlabRBM(3, 2),
        fastrbm.CategoricalRBM(3, 2, n_categories=3),
        fastrbm.CategoricalDBM([3, 2, 2], n_categories=3),
        *(kind([3, 2, 2]) for kind in (fastrbm.DBM, fastrbm.GaussianDBM, fastrbm.SpinDBM)),
        fastrbm.PIAF(real, hidden=[4]),
        fastrbm.Recurrent(real, hidden_size=2),
        fastrbm.Scaled(real),
        fastrbm.Trajectory([rbm, rbm]),
        fastrbm.sklearn.RBMTransformer(2, n_iter=0).fit(rows.numpy()),
    ]


def _signature(function, skip=0):
    """Leave out annotations, and spaces within a default, so that ", " parts the parameters."""
    words = []
    for x in [*inspect.signature(function).parameters.values()][skip:]:
        if x.kind is x.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(str(x.replace(annotation=x.empty)).replace(", ", ","))
    return f"({', '.join(words)})"


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return [x.name for x in dataclasses.fields(kind)]
    return getattr(kind, "_fields", ())


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "fastrbm"


def _members(name, kind, example, docs):
    for base in kind.__mro__:
        if base.__name__ in ("Module", "RuntimeWarning", "TransformerMixin", "tuple"):
            yield f"{name} is a {base.__name__}"
    own = {x for base in filter(_is_ours, kind.__mro__) for x in vars(base)} | {*_fields(kind)}
    held = set() if example is None else {*dir(example)} - {*dir(kind), *dir(torch.nn.Module())}
    for member in sorted(x for x in own | held if not x.startswith("_")):
        if docs and member not in _fields(kind) and not docs.show(kind, member, example):
            continue
        value = getattr(kind, member, None)
        if inspect.isroutine(value) and callable(value):
            yield f"{name}.{member}{_signature(value, skip=inspect.isfunction(value))}"
        else:
            yield f"{name}.{member}"


def _sampler_results():
    """A sampler's state and its report are of classes that have no public name."""
    model = fastrbm.RBM(3, 2)
    for sampler, keys in [
        (fastrbm.Gibbs(), []),
        (fastrbm.ParallelTempering(2), ["chains", "betas"]),
        (fastrbm.TrajectoryTempering(fastrbm.Trajectory([model, model])), ["chains"]),
    ]:
        state, info = sampler.step(model, sampler.init(model, 2))
        gives = f"fastrbm.{type(sampler).__name__}.step gives"
        yield from (f'{gives} state["{key}"]' for key in keys if key in state)
        yield from (f"{gives} info.{x}" for x in dir(info) if not x.startswith("_"))


def _parser():
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        suppress(SystemExit),
    ):
        cli.main([])
    return parse.call_args.args[0]


def _command_line(name, parser):
    needed = [x for x in parser._actions if x.required or not x.option_strings]
    words = [
        x.option_strings[-1] if x.option_strings else x.dest.upper() + (x.nargs == "?") * "?"
        for x in needed
    ]
    yield " ".join([name, "needs", *(words or ["nothing"])])
    for action in parser._actions:
        for flag in action.option_strings:
            takes = "" if action.nargs == 0 else f" VALUE, by default {action.default!r}"
            yield f"{name} {flag}{takes}"
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())
        if isinstance(action.choices, dict) and not action.option_strings:
            for command, inner in action.choices.items():
                yield from _command_line(f"{name} {command}", inner)


def describe(docs=None):
    """Yield a line for all that looks public, or with ``docs`` only for the members they show."""
    examples = {type(x): x for x in _examples()}
    yield from ["fastrbm.__version__"] * hasattr(fastrbm, "__version__")
    for module in (fastrbm, fastrbm.ops, fastrbm.plots, fastrbm.sklearn):
        for short in sorted(x for x in module.__all__ if hasattr(module, x)):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            is_class = inspect.isclass(value)
            is_bare = not callable(value) or (is_class and issubclass(value, Warning))
            yield name if is_bare else name + _signature(value)
            if is_class:
                yield from _members(name, value, examples.get(value), docs)
    yield from _sampler_results()
    yield from _command_line("$ fastrbm", _parser())


class Docs:
    """The code blocks and the inline code of the README and the manual."""

    def __init__(self, root):
        pages = (x.read_text() for x in [root / "README.md", *root.glob("docs/*.md")])
        self.code = " ".join(re.findall(r"```.*?```|`[^`]+`", "\n".join(pages), re.DOTALL))

    def show(self, kind, member, example):
        if member in _NOT_PUBLIC:
            return False
        value = None if hasattr(kind, member) else getattr(example, member)
        is_learned = isinstance(value, torch.Tensor | torch.nn.ParameterList) or member[-1] == "_"
        # A plain attribute may only share its name with an argument, so it must follow a dot.
        before = r"\b" if hasattr(kind, member) or is_learned else r"\."
        in_docstring = re.search(rf"``\.?{member}``", kind.__doc__ or "")
        return bool(in_docstring or re.search(rf"{before}{member}\b", self.code))


if __name__ == "__main__":
    lines = describe(Docs(Path(fastrbm.__file__).parents[1]))
    LIST.write_text("".join(f"{line}\n" for line in lines))
