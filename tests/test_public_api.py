"""Holds the public names and signatures to `public_api.txt`.

After a compatible change, record it with `python tests/test_public_api.py`. That refuses to record
a break: if one is meant, delete its line first.
"""

import argparse
import ast
import enum
import importlib
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import opsdispatch
from opsdispatch import cli
from opsdispatch.bench import SUITES

RECORD = Path(__file__).with_name("public_api.txt")
MODULES = ("opsdispatch", "opsdispatch.nn", "opsdispatch.plugin", "opsdispatch.conformance")
ENTRY_FIELDS = ("op", "backend", "kernel", "rejected")


class Unprintable:
    def __repr__(self):
        return "..."


def signature(function):
    """Without annotations and private parameters."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        plain = each.default is each.empty or type(each.default) in (bool, int, float, str, tuple)
        default = each.default if plain or each.default is None else Unprintable()
        if not each.name.startswith("_"):
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def describe(name, value):
    if inspect.isclass(value):
        yield from describe_class(name, value)
    elif inspect.isfunction(value):
        yield name + signature(value)
    elif isinstance(value, tuple):
        yield from (f"{name} has {item}" for item in value)
    else:
        yield f"{name} = {value}" if isinstance(value, int) else name


def describe_class(name, kind):
    yield name
    for base in kind.__bases__:
        if base.__module__.startswith("torch_geometric"):
            yield f"{name} is PyG's {base.__name__}"
            return  # its signatures are those of the PyG that is installed
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        return
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__bases__)
    if "__init__" in vars(kind) and signature(kind.__init__) != "(self)":
        yield f"{name}.__init__{signature(kind.__init__)}"
    for member in {*vars(kind), *inspect.get_annotations(kind)}:
        if not member.startswith("_"):
            is_method = inspect.isfunction(getattr(kind, member, None))
            is_field = member in inspect.get_annotations(kind)
            call = signature(getattr(kind, member)) if is_method and not is_field else ""
            yield f"{name}.{member}{call}"


def describe_command(parser):
    yield f"$ {parser.prog}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from describe_command(command)
        elif action.dest != "help":
            for flag in action.option_strings or [f"<{action.dest}>"]:
                takes_value = action.option_strings and action.nargs != 0
                yield f"$ {parser.prog} {flag}{' VALUE' if takes_value else ''}"


def command_parser():
    spy = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True)
    with spy as parse_args:
        cli.main([])
    return parse_args.call_args.args[0]


def describe_operators():
    """Scripted, traced and exported models hold their names and arguments."""
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("opsdispatch::"):
            yield str(schema).translate(str.maketrans("()", "<>"))


def present():
    lines = set(describe_command(command_parser()))
    lines.update(f"$ opsdispatch bench {suite}" for suite in SUITES)
    (entry,) = opsdispatch.explain(opsdispatch.scan, torch.ones(1))
    lines.update(
        f"opsdispatch.explain gives .{name}" for name in ENTRY_FIELDS if hasattr(entry, name)
    )
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    for package in opsdispatch, importlib.import_module("opsdispatch.backends"):
        for path in Path(package.__file__).parent.rglob("*.py"):
            lines.update(re.findall(r'"(OPSDISPATCH_[A-Z_]+)"', path.read_text(encoding="utf-8")))
    return sorted({*lines, *describe_operators()})


def parameters(line):
    """Each parameter's place (None if it has none), whether it may be named, and its default."""
    given = ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    found = {
        each.arg: (
            ordered.index(each) if each in ordered else None,
            each not in given.posonlyargs,
            default and ast.unparse(default),
        )
        for each, default in zip(ordered + given.kwonlyargs, defaults, strict=True)
    }
    rest = {"*": given.vararg, "**": given.kwarg}
    return found | {stars: (None, False, "()") for stars, there in rest.items() if there}


def takes_every_call_of(old, new):
    before, after = parameters(old), parameters(new)
    for name, (place, named, default) in before.items():
        if name not in after:
            return False
        new_place, new_named, new_default = after.pop(name)
        if (
            place not in (None, new_place)
            or named > new_named
            or default not in (None, new_default)
        ):
            return False
    return all(default is not None for _, _, default in after.values())


def breaks(recorded, lines):
    calls = {line.partition("(")[0]: line for line in lines if "(" in line}
    found = []
    for old in sorted(set(recorded) - set(lines)):
        new = calls.get(old.partition("(")[0]) if "(" in old else None
        if new is None or not takes_every_call_of(old, new):
            found.append(f"{old} is now {new or 'gone'}")
    return found


def test_public_api_is_as_recorded():
    recorded, lines = RECORD.read_text().splitlines(), present()
    assert not breaks(recorded, lines), "this would break programs"
    assert lines == recorded, "a compatible change: record it with python tests/test_public_api.py"


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("f(a, b=1, d=0, *, c=2, e=3)", True),
        ("f(a=0, b=1, c=2)", True),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_breaks_are_told_from_additions(new, compatible):
    assert (not breaks(["f(a, b=1, *, c=2)"], [new])) == compatible


if __name__ == "__main__":
    if broken := breaks(RECORD.read_text().splitlines(), present()):
        sys.exit("\n".join(broken))
    RECORD.write_text("\n".join(present()) + "\n")
