import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "plugins/tutorial/opsdispatch_tutorial.py"


def test_its_own_tests_pass(python):
    assert "2 passed" in python("-m", "pytest", "-p", "no:cacheprovider", "plugins/tutorial")


def test_a_layer_trains_with_only_the_forward_product(python):
    steps = python("tests/plugins/train_a_layer.py", "cpu", OPSDISPATCH_BACKEND="tutorial,auto")
    assert sorted(steps.splitlines()) == [*["segment_matmul tutorial"] * 2, "segment_outer cpu"]


def test_the_guide_lists_the_real_files():
    guide, source = (ROOT / "docs/plugins.md").read_text(), SOURCE.read_text()
    assert len(source.splitlines()) < 60
    assert f"```python\n{source}```" in guide
    assert f"```py\n{(SOURCE.parent / 'tests/test_tutorial.py').read_text()}```" in guide
    entry_point = guide.split("```toml\n")[1].split("```")[0]
    assert entry_point in (SOURCE.parent / "pyproject.toml").read_text()


@pytest.mark.parametrize("plugin", ["tutorial", "triton"])
def test_plugins_import_only_the_public_api(plugin):
    imported = set()
    for path in (ROOT / "plugins" / plugin).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    ours = {name for name in imported if name.partition(".")[0] == "opsdispatch"}
    assert ours - {"opsdispatch", "opsdispatch.conformance"} == {"opsdispatch.plugin"}
