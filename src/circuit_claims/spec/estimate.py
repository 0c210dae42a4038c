"""A number with its uncertainty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Estimate:
    """As `mean`, `share` and `ratio` give it. `low` and `high` are the ends of its 95% interval."""

    value: float
    low: float
    high: float
    size: int
    """How many items it rests on."""
    method: str
    spread: float | None = None
    """The standard deviation of one item. It gives the error of another sample, such as an author's."""
    is_share: bool = False

    def written(self, number: float) -> str:
        """A number of the same kind."""
        return format(number, "z.1%" if self.is_share else "z.4g")

    def shown(self, write: Callable[[float], str]) -> str:
        return (
            f"{write(self.value)} (95% interval {write(self.low)} to {write(self.high)}, n = {self.size:,})"
        )

    def __str__(self) -> str:
        return self.shown(self.written)

    def details(self) -> dict[str, Any]:
        """For the record."""
        return {
            "value": self.value,
            "low": self.low,
            "high": self.high,
            "size": self.size,
            "method": self.method,
        }
