"""JSON as a record holds it."""

import json
from typing import Any

from circuit_claims.errors import ClaimsError


def parse(text: str) -> Any:
    """JSON, in which 2.0 and 2 are one number: tools disagree on how to write it."""

    def number(literal: str) -> float:
        return int(value) if (value := float(literal)).is_integer() and abs(value) < 2**53 else value

    return json.loads(text, parse_float=number)


def serialise(data: object) -> str:
    """The one way in which a record is written and hashed: sorted keys, no spaces, a final newline."""
    return json.dumps(data, sort_keys=True, separators=(",", ":"), ensure_ascii=False) + "\n"


def plain(value: Any) -> Any:
    """With Python's own numbers and lists in place of numpy's and torch's, however deep they lie."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def as_stored(value: object, what: str) -> Any:
    """As a replay will read it: lists for tuples and arrays, and text for keys, in their sorted order."""

    def refuse(part: Any) -> Any:
        if hasattr(part, "tolist"):
            return part.tolist()
        raise TypeError(f"it holds a {type(part).__name__}")

    try:
        text = json.dumps(plain(value), allow_nan=False, ensure_ascii=False, default=refuse)
        return parse(serialise(parse(text.encode().decode())))
    except (TypeError, ValueError, RecursionError) as error:
        raise ClaimsError(
            f"{what} cannot go in a record ({error}): use finite numbers, text, lists, arrays and dicts"
        ) from None
