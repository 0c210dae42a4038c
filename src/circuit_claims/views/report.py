"""A record as one self-contained page."""

from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from circuit_claims.errors import ClaimsError
from circuit_claims.files import slug
from circuit_claims.record.schema import Record, Run
from circuit_claims.swap import control_figures, post_figures
from circuit_claims.views import cite, compare, drawing, words
from circuit_claims.views.drawing import Drawing


class Figures(NamedTuple):
    by_run: list[list[Drawing]]
    by_study: dict[str, Drawing | None]


def draw(record: Record) -> Figures:
    try:
        with drawing.style():
            by_run = [[*post_figures.figures(run), *control_figures.figures(run)] for run in record.runs]
            sweeps = {
                name: control_figures.checkpoints(runs) for name, runs in words.by_study(record.runs).items()
            }
    except (LookupError, TypeError, ValueError) as error:
        raise ClaimsError(
            f"the record's parts do not fit together, so it cannot be drawn ({error!r})"
        ) from None
    return Figures(by_run, sweeps)


def svg_files(record: Record, figures: Figures) -> Iterator[tuple[str, str]]:
    """A safe file name for each figure, and its text."""
    for run, drawings in zip(record.runs, figures.by_run, strict=True):
        yield from ((f"{slug(run.study)}-{slug(run.subject)}-{each.name}.svg", each.svg) for each in drawings)
    yield from (
        (f"{slug(study)}-{each.name}.svg", each.svg) for study, each in figures.by_study.items() if each
    )


def neuronpedia(run: Run, layer: int, feature: int) -> str | None:
    if not run.resolved_subject.on_neuronpedia:
        return None
    return f"https://www.neuronpedia.org/gemma-2-2b/{layer}-gemmascope-transcoder-16k/{feature}"


def render(record: Record, figures: Figures | None = None) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # As an image, an SVG can neither run a script nor clash with another's ids.
    templates.filters["image"] = lambda svg: "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()
    return templates.get_template("report.html").render(
        record=record,
        digest=record.digest(),
        figures=figures or draw(record),
        number={id(run): i for i, run in enumerate(record.runs)},
        id=id,
        words=words,
        cite=cite,
        compare=compare,
        neuronpedia=neuronpedia,
    )
