"""An author's printed figures as measurements. Nothing is filled in: what was not printed is null."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from circuit_claims.files import explained, read_text
from circuit_claims.spec.request import Measurement, Request, Setting, Token
from circuit_claims.spec.subject import Subject
from circuit_claims.swap.protocol import Protocol
from circuit_claims.swap.study import Group, Study

Ranking = list[tuple[str, float]]


class _Country(BaseModel):
    ticker: str
    cities: tuple[str, ...]
    donor: str
    features: list[str]


class _City(BaseModel):
    baseline_top: tuple[str, float]
    baseline_runners_up: Ranking = []
    activations: dict[str, float]
    top_after_negating: dict[str, str]
    top5_after_swap: Ranking


class Figures(BaseModel):
    source: dict[str, str]
    template: str
    countries: dict[str, _Country]
    cities: dict[str, _City]
    transcoder_sha256: dict[int, str] = {}

    def protocol(self) -> Protocol:
        """What the author ran. A study that differs from it finds no figures."""
        groups = {name: Group(answer=c.ticker, members=c.cities) for name, c in self.countries.items()}
        donors = {name: country.donor for name, country in self.countries.items()}
        supernodes: Any = {
            name: [tuple(map(int, feature.split("/"))) for feature in country.features]
            for name, country in self.countries.items()
        }
        study = Study(name="published", template=self.template, groups=groups, donors=donors)
        return Protocol(study, Subject(name="published", model=self.source["setup"], supernodes=supernodes))


class Published:
    def __init__(self, path: Path) -> None:
        with explained(path):
            self.figures = Figures.model_validate_json(read_text(path))
            self._printed = {r.key for r in self.figures.protocol().conditions("baseline", "negate-own")}
            self._printed |= {r.key for r in self.figures.protocol().conditions("negate-other", "swap")}

    def measure(self, requests: Sequence[Request]) -> list[Measurement | None]:
        return [self._measurement(r) if r.key in self._printed else None for r in requests]

    def find(self, live: Measurement) -> Measurement | None:
        """The author's counterpart of a live measurement."""
        setting = {name: getattr(live, name) for name in Setting.model_fields}
        return self.measure([Request(**setting, answers=tuple(live.answers))])[0]

    def _measurement(self, request: Request) -> Measurement:
        city = self.figures.cities[request.member or ""]
        condition, _, group = request.condition.partition(":")
        activations = {}
        top: Sequence[tuple[str, float | None]]
        if condition == "baseline":
            top = [city.baseline_top, *city.baseline_runners_up]
            for watch in request.watch:
                activations[watch.name] = [city.activations[f"{layer}/{i}"] for layer, i in watch.features]
        else:
            top = city.top5_after_swap if condition == "swap" else [(city.top_after_negating[group], None)]
        # The notebook strips spaces, so a text may be listed twice: the first is its likeliest spelling.
        likeliest = {text.strip(): p for text, p in reversed(top)}
        prediction, best = top[0][0].strip(), top[0][1]
        lead = _log_ratio(best, top[1][1] if len(top) > 1 else None)
        return request.answered(
            prediction=prediction,
            lead=lead,
            top_tokens=[
                Token(
                    id=None, text=text, p=p, spells=text.strip() if text.strip() in request.answers else None
                )
                for text, p in top
            ],
            answers={answer: likeliest.get(answer) for answer in request.answers},
            margins={
                a: lead if a == prediction else _log_ratio(likeliest.get(a), best) for a in request.answers
            },
            activations=activations,
        )


def _log_ratio(p: float | None, q: float | None) -> float | None:
    return round(math.log(p / q), 3) if p and q else None
