"""Holds a measured number to one that an author printed."""

import math
import re
from decimal import Decimal
from numbers import Real

from circuit_claims.errors import ClaimsError
from circuit_claims.lab.outcome import Outcome

_FIGURE = re.compile(r"(?P<number>[-+]?(\d+|\d*\.\d+)([eE][-+]?\d{1,2})?) ?(?P<percent>%?)")


def matches_printed(
    value: float,
    printed: str | float,
    source: str,
    *,
    within: float | None = None,
    interval: tuple[float, float] | None = None,
) -> Outcome:
    """Holds when `value` rounds to `printed`, such as "3.56" or "49%", or else lies `within` so much of it.

    With the value's 95% `interval`, all of that must lie there. If only a part does, it is inconclusive.
    """
    if not isinstance(source, str) or not source.strip():
        raise ClaimsError('matches_printed: say where the figure is printed, as in "table 2 of the paper"')
    if within is None and not isinstance(printed, str):
        raise ClaimsError(
            f'matches_printed: a number has no last digit: write it as it was printed, as "{printed}", or give within='
        )
    if not (figure := _FIGURE.fullmatch(str(printed).strip().replace("\u2212", "-"))):
        raise ClaimsError(f'matches_printed: {printed!r} is not a figure such as "3.56", "49%" or "2e-3"')
    digits, shift = Decimal(figure["number"]), -2 if figure["percent"] else 0
    published, last_digit = float(digits.scaleb(shift)), int(digits.as_tuple().exponent) + shift
    allowed = 10.0**last_digit / 2 if within is None else _finite("within", within)
    if allowed <= 0:
        raise ClaimsError(f"matches_printed: within must be above zero, and is {within}")
    value = _finite("the value", value)
    ours = [value] if interval is None else [_finite("each end of the interval", end) for end in interval]
    if interval is not None and (len(ours) != 2 or ours[0] > ours[1]):
        raise ClaimsError(f"matches_printed: give the interval as (low, high), and not {interval!r:.60}")

    # As many places as were printed, or as it takes to show what is allowed.
    places = max(0, shift - min(last_digit, math.floor(math.log10(allowed))))
    form = f".{places}{'%' if shift else 'f'}"
    low, high = published - allowed, published + allowed
    inside, span = min(ours[0] - low, high - ours[-1]), f"{low:{form}} to {high:{form}}"
    observed, details = f"{value:{form}}", {"published": published, "value": value, "within": allowed}
    if interval is not None:
        observed += f" (95% interval {ours[0]:{form}} to {ours[1]:{form}})"
        details |= {"low": ours[0], "high": ours[1]}
    outcome = Outcome(
        inside >= 0,
        f"{'it' if interval is None else 'the 95% interval'} lies between {low:{form}} and {high:{form}}",
        float(f"{inside:.7g}"),
        f"{observed}; {source} has {figure[0]}",
    ).showing(source=source, **details)
    overlaps = ours[-1] >= low and ours[0] <= high
    return (
        outcome.inconclusive(f"the interval is partly outside {span}") if inside < 0 and overlaps else outcome
    )


def _finite(name: str, number: object) -> float:
    """From numpy's or torch's scalars too."""
    if getattr(number, "ndim", None) == 0:
        number = number.item()  # type: ignore[attr-defined]
    if not isinstance(number, Real) or not math.isfinite(number):
        raise ClaimsError(f"matches_printed: {name} must be one finite number, and is {number!r:.60}")
    return float(number)
