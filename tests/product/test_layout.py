import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastrbm

# Each part imports only from itself and from those before it.
ORDER = [
    "_torch",
    "_arguments",
    "_data",
    "_transfers",
    "_domains",
    "_sequences",
    "_memory",
    "_ranks",
    "units",
    "_backends",
    "ops",
    "views",
    "flows",
    "modes",
    "sampling",
    "stack",
    "partition",
    "quality",
    "models",
    "storage",
    "training",
    "io",
    "__init__",
    "sklearn",
    "plots",
    "benchmark",
    "cli",
    "__main__",
]

OF_MODULES = {x for x in dir(torch.nn.Module()) if re.match("_[^_]", x)}
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, part, *_ in (f"{prefix}{name.name}.".split(".") for name in node.names):
                if package == "fastrbm":
                    yield part if part in ORDER else "__init__"


def test_imports_follow_the_layers():
    root = Path(fastrbm.__file__).parent
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        assert set(imported_parts(path)) <= set(ORDER[: ORDER.index(own) + 1]), path


def test_importing_loads_no_optional_library():
    script = "import fastrbm.cli, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fastrbm._cpu" in loaded
    assert not {"matplotlib", "sklearn", "scipy", "pandas"} & set(loaded)


def private_names(source):
    """Yield the private names in a source that it imports from torch, or reads off any object."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *parts in (f"{prefix}{name.name}".split(".") for name in node.names):
                yield from (x for x in parts if package == "torch" and x.startswith("_"))
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            # An object's own private names are its business, unless it inherits them from torch.
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            if node.attr not in defined | OF_NAMED_TUPLES and (
                node.attr in OF_MODULES or not is_own
            ):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in OF_MODULES:
            yield node.value


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "torch._foreach_add_(x, y)",
        "forward_ad._current_level",
        "x._is_zerotensor()",
        "self._parameters",
        "vars(module)['_forward_hooks']",
    ],
)
def test_private_api_is_recognised(source):
    assert list(private_names(source))


def test_one_module_names_the_private_api_of_torch():
    root = Path(fastrbm.__file__).parent
    found = {
        x.relative_to(root).as_posix(): {*private_names(x.read_text())} for x in root.rglob("*.py")
    }
    assert found.pop("_torch.py")
    assert not {path: names for path, names in found.items() if names}


# Lists what has been patched, after it plants one patch of each kind.
PATCHES = """
import sys, torch, torch._dynamo

def attributes():
    modules = [x for name, x in sys.modules.items() if name.split(".")[0] == "torch"]
    classes = [x for module in modules for x in vars(module).values() if issubclass(type(x), type)]
    return {(id(x), name): (x, value) for x in modules + classes for name, value in vars(x).items()}

before = attributes()
import fastrbm.cli
torch.nn.functional.relu = torch.Tensor.planted = lambda x: x
fastrbm._backends.gathering._Bags._backward_cls.apply = None
after = attributes()
changed = [key for key, (_, value) in before.items() if after.get(key, [0, 0])[1] is not value]
added = [
    key for key, (_, value) in after.items()
    if key not in before and (key[0], "__doc__") in before and callable(value)
]
print(*[name for _, name in changed + added])
for function in torch.autograd.Function.__subclasses__():
    if function.__module__.startswith("fastrbm") and "apply" in vars(function._backward_cls):
        print("apply")
"""


def test_importing_patches_nothing_of_torch():
    found = subprocess.check_output([sys.executable, "-c", PATCHES], text=True).split()
    assert found == ["relu", "planted", "apply"]
