"""The optional packages, each of which comes with one of the extras."""

from importlib.util import find_spec

from circuit_claims.errors import Unsupported

_MODULES = {"circuit-tracer": ["circuit_tracer"], "train": ["sparsify"], "lora": ["peft"]}


def installed(extra: str) -> bool:
    return all(find_spec(module) for module in _MODULES[extra])


def require_extra(extra: str, purpose: str) -> None:
    if not installed(extra):
        raise Unsupported(f"{purpose} needs the {extra} extra: in a clone, run pip install '.[{extra}]'")
