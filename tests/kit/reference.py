"""docs/api.md, made from the docstrings. `python -m tests.kit.renew` writes it."""

import ast
import inspect
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from textwrap import indent

from pydantic import BaseModel

import circuit_claims

_OPENING = """# API reference

Made from the docstrings by `python -m tests.kit.renew`. [The Python API](python.md) is the guide.
Import from `circuit_claims`, except for what a method returns and the keys of markers and files."""

SECTIONS = {
    "The lab": "load Lab",
    "Edits and places": "Edit Patch Steer Circuit Watch Site Edge Position Tokens Request AnyEdit Feature Head",
    "Results": "Result Results lab.sweep.Sweep lab.activations.Lens lab.attribution.Attribution lab.data.Data "
    "lab.dictionary.Dictionary TOP",
    "Outcomes": "Outcome exceeds matches_printed every require",
    "Estimates": "Estimate mean share ratio rank_correlation",
    "Charts": "Heatmap Lines Wiring Table Drawing drawing",
    "Errors": "ClaimsError Refuted NotTested Untrusted Unavailable",
    "The claim marker": "plugin.declaration.Declaration Job",
    "Study files": "Study swap.study.SwapStudy swap.study.Group load_study",
    "Subject files": "Subject swap.found.Found swap.found.Placement",
    "Files of printed figures": "lab.published.PrintedFigures lab.published.Printed lab.published.Precision",
    "Records": "Run Case Measurement Token",
    "Findings": "Finding Fixture register SubjectKeys Doubt Typed Name suggest SEED",
}
"""A name with dots is not exported: users meet it as a result, or as a table in a file."""
_INTERNAL = {
    "Lab": "authors keep forget as_text engine opened describe measured results is_recorded setup evidence remembers_failures",
    "Declaration": "fixtures worded labels cases",
    "Edit": "positions",
    "Watch": "positions",
    "Estimate": "written details",
    "Job": "stored gaps has_circuit_tracer",
    "Study": "stored varied",
    "Subject": "base for_study known with_model located",
}
"""Members that have a docstring, but only for the package's own use."""
_NOT_CALLED = {"The claim marker", "Study files", "Subject files", "Files of printed figures", "Records"}
"""Sections whose classes nobody calls, so that no signature is shown."""
_LAST = ("once", "batch", "derive")
"""The lab inherits these first, and a reader needs them last."""
_NONE, _PLAIN = inspect.Parameter.empty, int | float | str | tuple | None


@cache
def _tree(module):
    return ast.parse(Path(import_module(module).__file__).read_bytes())


def _documented(body):
    """The name, docstring and node of each function, class and attribute in it."""
    for node, after in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from _documented(node.body)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, ast.get_docstring(node), node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(after, ast.Expr):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(after.value, ast.Constant):
                yield ast.unparse(target).removeprefix("self."), inspect.cleandoc(after.value.value), node


def _find(module, name):
    return {found: (doc, node) for found, doc, node in _documented(_tree(module).body)}.get(
        name, (None, None)
    )


def _arguments(node):
    """Without annotations. Empty for an attribute or a property."""
    if not isinstance(node, ast.FunctionDef) or any(
        "property" in ast.unparse(d) for d in node.decorator_list
    ):
        return ""
    bare = ast.parse(ast.unparse(node)).body[0].args
    bare.args = [each for each in bare.args if each.arg not in ("self", "cls")]
    for each in ast.walk(bare):
        if isinstance(each, ast.arg):
            each.annotation = None
    return f"({ast.unparse(bare)})"


def _fields(cls):
    """A class's arguments, with each default that is a plain value."""
    is_model, hidden = issubclass(cls, BaseModel), _INTERNAL.get(cls.__name__, "").split()
    if is_model:
        defaults = {name: _NONE if f.is_required() else f.default for name, f in cls.model_fields.items()}
    else:
        defaults = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
    shown = [
        name if value is _NONE else f"{name}={repr(value) if isinstance(value, _PLAIN) else '...'}"
        for name, value in defaults.items()
        if name not in hidden
    ]
    return f"({', '.join(['*'] * is_model + shown)})"


def _members(cls, inherited):
    found = {}
    for base in reversed(cls.__mro__) if inherited else [cls]:
        if base.__module__.startswith("circuit_claims") and (
            node := _find(base.__module__, base.__name__)[1]
        ):
            found |= {name: (doc, each) for name, doc, each in _documented(node.body) if doc}
    for name, (doc, node) in sorted(found.items(), key=lambda member: member[0] in _LAST):
        is_a_method_of_a_file = not inherited and issubclass(cls, BaseModel) and hasattr(node, "args")
        if not (name[0] == "_" or name in _INTERNAL.get(cls.__name__, "").split() or is_a_method_of_a_file):
            called = "lab." * (cls is circuit_claims.Lab) + name + _arguments(node)
            yield "-" + indent(f"`{called}`: {doc}", "  ")[1:]


def _entry(path, section):
    module, _, name = path.rpartition(".")
    is_exported = not module
    if name == "drawing":
        return ["### `drawing`", inspect.getdoc(circuit_claims.drawing)]
    if is_exported:
        [module] = [home for home, names in circuit_claims._MODULES.items() if name in names.split()]
    doc, node = _find(module := f"circuit_claims.{module}", name)
    assert doc, f"{name} has no docstring"
    found, arguments, members = getattr(import_module(module), name), _arguments(node), ""
    if isinstance(node, ast.ClassDef):
        members = "\n".join(_members(found, inherited=is_exported))
        is_given = section in _NOT_CALLED | {"The lab", "Results", "Errors"} or name in (
            "Typed",
            "SubjectKeys",
        )
        arguments = "" if is_given else _fields(found)
    return [f"### `{name}`", f"`{name}{arguments}`" * bool(arguments), doc, members]


def page():
    parts = [_OPENING, " · ".join(f"[{each}](#{each.lower().replace(' ', '-')})" for each in SECTIONS)]
    for section, names in SECTIONS.items():
        parts += [f"## {section}", *(part for name in names.split() for part in _entry(name, section))]
    return "\n\n".join(filter(None, parts)) + "\n"
