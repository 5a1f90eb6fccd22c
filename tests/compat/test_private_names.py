"""The private names of torch and PyG are all in `_compat`, and any one of them may go."""

import ast
import json
import sys
from pathlib import Path

import pytest

import opsdispatch._compat.layers
from opsdispatch import _compat

ROOT = Path(__file__).parents[2]
LIBRARIES = "torch", "torch_geometric"
PUBLIC = {"__version__", "__file__", "__name__", "__init__"}
OF_PYTHON = {"_replace", "_fields", "_asdict", "_make", "_getframe", "_data"}


def test_the_installed_releases_lack_nothing():
    assert opsdispatch._compat.layers.CAN_INSPECT
    assert _compat.USED and not _compat.MISSING


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_each_name_may_go(run_python):
    script = Path(__file__).with_name("without_each_name.py")
    finished = run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")
    faults = json.loads(finished.stdout)
    assert {name: found for name, found in faults.items() if found} == {}, finished.stderr
    assert faults.keys() == _compat.USED.keys()


def is_private(name):
    return name.startswith("_") and name not in PUBLIC


def imported_paths(node):
    """Pairs of a local name and the dotted path that it stands for."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, f"{node.module}.{alias.name}"
        else:
            yield alias.asname or alias.name.partition(".")[0], alias.name


def private_uses(tree, own):
    """Private paths into the libraries, and private attributes that are not among our `own`."""
    roots = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for name, path in imported_paths(node):
                if path.partition(".")[0] in LIBRARIES:
                    roots.add(name)
                    yield from [path] * any(map(is_private, path.split(".")))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[0], getattr(node.args[1], "value", None)
        elif isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        else:
            continue
        if isinstance(name, str) and is_private(name):
            is_foreign = not name.startswith("__") and name not in own
            if is_foreign or ast.unparse(owner).partition(".")[0] in roots:
                yield f"{ast.unparse(owner)}.{name}"


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch_geometric.utils._scatter import scatter",
        "import torch; torch._own()",
        "from torch.autograd import forward_ad as ad; getattr(ad, '_own')",
        "tensor._version",
    ],
)
def test_the_search_finds(source):
    assert list(private_uses(ast.parse(source), {"_own"}))


def test_no_private_name_is_used_outside_compat():
    paths = {
        path.resolve() for top in ("opsdispatch", "backends") for path in (ROOT / top).rglob("*.py")
    }
    trees = {
        path.relative_to(ROOT.resolve()).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
        for path in paths
        if path.parent.name != "_compat"
    }
    own = OF_PYTHON.union(*map(defined_names, trees.values()))
    uses = {path: sorted(set(private_uses(tree, own))) for path, tree in trees.items()}
    assert len(uses) > 100
    assert {path: found for path, found in uses.items() if found} == {}
