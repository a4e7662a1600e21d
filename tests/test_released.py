"""Released Python names keep their import paths, and accept the calls that they accepted.

released.json is what `python tests/test_released.py` prints with the released code on PYTHONPATH. In a list of
parameters, `=` marks one with a default, and those after `*` are given by keyword only.
"""

import importlib
import inspect
import json
import pkgutil
from enum import Enum
from inspect import Parameter
from pathlib import Path

import pytest
from pydantic import BaseModel

RELEASED = Path(__file__).with_name("released.json")


def parameters(thing):
    """None for what is not called, such as a constant or a property."""
    if inspect.isclass(thing) and issubclass(thing, BaseModel):
        return ["*", *(name + "=" * (not field.is_required()) for name, field in thing.model_fields.items())]
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)) or is_enum(thing):
        return None
    try:
        signature = inspect.signature(thing)
    except ValueError:  # it has a built-in's constructor
        return None
    written = []
    for name, parameter in signature.parameters.items():
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            continue
        if parameter.kind is Parameter.KEYWORD_ONLY and "*" not in written:
            written.append("*")
        written.append(name + "=" * (parameter.default is not Parameter.empty))
    return written


def is_enum(thing):
    return inspect.isclass(thing) and issubclass(thing, Enum)


def members(thing):
    ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("proxy")]
    names = {name for base in ours for name in vars(base)} | set(thing.__members__ if is_enum(thing) else ())
    return sorted(name for name in names if not name.startswith("_") and hasattr(thing, name))


def offered():
    usage = importlib.import_module("proxy.usage")
    paths = ["proxy.cli:main", "proxy.app:App", "proxy.usage:PICOS", "proxy.usage:UNLIMITED"]
    paths += [f"proxy.usage:{name}" for name, thing in vars(usage).items() if inspect.getmodule(thing) is usage]
    for package in pkgutil.walk_packages(importlib.import_module("proxy").__path__, "proxy."):
        if package.ispkg:
            paths += [
                f"{package.name}:{name}" for name in vars(importlib.import_module(package.name)).get("__all__", ())
            ]
    paths += [f"{path}.{member}" for path in list(paths) for member in members(pkgutil.resolve_name(path))]
    return {path: parameters(pkgutil.resolve_name(path)) for path in sorted(paths)}


def breaks(old, new):
    """How a call that `old` accepted would fail on `new`."""

    def positional(written):
        return [name.rstrip("=") for name in written[: written.index("*") if "*" in written else None]]

    faults = [f"{name} is gone, or now required" for name in old if name != "*" and not {name, f"{name}="} & set(new)]
    faults += [f"{name} is new and required" for name in new if name != "*" and name[-1] != "=" and name not in old]
    if positional(new)[: len(positional(old))] != positional(old):
        faults.append("the positions have changed")
    return faults


def test_released_names_accept_the_same_calls():
    released = json.loads(RELEASED.read_text())
    now = {path: parameters(pkgutil.resolve_name(path)) for path in released}

    faults = {path: breaks(old, now[path] or []) for path, old in released.items() if old is not None}

    assert {path: found for path, found in faults.items() if found} == {}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (["a", "b=", "d=", "*", "c", "e="], False),
        (["a=", "b=", "c="], False),
        (["a", "b", "*", "c"], True),
        (["a", "d=", "b=", "*", "c"], True),
        (["a", "*", "b=", "c"], True),
        (["a", "b=", "*", "c", "d"], True),
        (["a", "b="], True),
    ],
)
def test_a_break_is_told_from_an_addition(new, broken):
    assert bool(breaks(["a", "b=", "*", "c"], new)) is broken


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(path)}: {json.dumps(it)}" for path, it in offered().items()) + "\n}")
