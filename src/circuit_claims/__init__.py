"""State an interpretability finding as a test, and rerun it.

Names load on first use: pytest imports this package in every run of its environment. PYTEST_DONT_REWRITE
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from circuit_claims.errors import ClaimsError, NotTested, Refuted
    from circuit_claims.lab.lab import Lab, load
    from circuit_claims.lab.outcome import Outcome, Result, every, exceeds, require
    from circuit_claims.spec.request import Edit, Request, Steer, Watch

__all__ = [
    "ClaimsError",
    "Edit",
    "Lab",
    "NotTested",
    "Outcome",
    "Refuted",
    "Request",
    "Result",
    "Steer",
    "Watch",
    "every",
    "exceeds",
    "load",
    "require",
]


def __getattr__(name: str) -> Any:
    for module in ("errors", "spec.request", "lab.outcome", "lab.lab") if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
