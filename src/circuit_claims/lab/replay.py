"""What a run measured, as a source of measurements."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from pydantic import JsonValue

from circuit_claims.spec.request import Measurement, Request


class Replay:
    def __init__(self, measurements: Sequence[Measurement], derived: Mapping[str, JsonValue]) -> None:
        self.measurements, self.derived = measurements, derived
        self._by_setting: dict[Hashable, list[Measurement]] = defaultdict(list)
        for measurement in measurements:
            self._by_setting[measurement.key].append(measurement)

    def measure(self, requests: Sequence[Request]) -> list[Measurement | None]:
        return [self._closest(request) for request in requests]

    def _closest(self, request: Request) -> Measurement | None:
        """Where one setting was read more than once, the reading that this request made comes first."""

        def surplus(stored: Measurement) -> tuple[int, int]:
            return len(stored.answers) - len(request.answers), abs(len(stored.top_tokens) - request.top)

        alike = self._by_setting.get(request.key, ())
        return min((m for m in alike if m.answers.keys() >= set(request.answers)), key=surplus, default=None)
