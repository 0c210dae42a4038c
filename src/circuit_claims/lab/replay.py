"""A recorded run as a source of measurements."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from circuit_claims.record.schema import Run
from circuit_claims.spec.request import Measurement, Request


class Replay:
    def __init__(self, run: Run) -> None:
        self._stored: dict[Any, list[Measurement]] = defaultdict(list)
        for measurement in run.measurements:
            self._stored[measurement.key].append(measurement)

    def measure(self, requests: Sequence[Request]) -> list[Measurement | None]:
        return [min(self._answering(r), key=lambda m: _misfit(m, r), default=None) for r in requests]

    def _answering(self, request: Request) -> list[Measurement]:
        return [m for m in self._stored.get(request.key, ()) if m.answers.keys() >= set(request.answers)]


def _misfit(measurement: Measurement, request: Request) -> tuple[int, int]:
    """Where one setting was read more than once, the reading that this request made comes first."""
    return len(measurement.answers) - len(request.answers), abs(len(measurement.top_tokens) - request.top)
