"""A record as one self-contained page."""

from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from circuit_claims.files import slug
from circuit_claims.record.schema import Record, Run
from circuit_claims.spec.hosted import hosted_as
from circuit_claims.views import cite, compare, words
from circuit_claims.views.figures import Figures, Image, draw


def svg_files(record: Record, figures: Figures) -> Iterator[tuple[str, str]]:
    """A safe file name for each figure, and its text."""
    for run, drawn in zip(record.runs, figures.by_run, strict=True):
        for image in drawn:
            if isinstance(image, Image):
                yield f"{slug(run.study)}-{slug(run.subject)}-{slug(image.name)}.svg", image.svg
    for study, image in figures.by_study.items():
        yield f"{slug(study)}-{image.name}.svg", image.svg


def neuronpedia(run: Run, layer: int, feature: int) -> str | None:
    hosted = hosted_as(run.resolved_subject.transcoders or "")
    return hosted.page(layer, feature) if hosted else None


@cache
def _template() -> Template:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # As an image, an SVG can neither run a script nor clash with another's ids.
    templates.filters["image"] = lambda svg: "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()
    templates.tests["image"] = lambda figure: isinstance(figure, Image)
    return templates.get_template("report.html")


def render(record: Record, figures: Figures | None = None) -> str:
    return _template().render(
        record=record,
        figures=figures or draw(record),
        number={id(run): i for i, run in enumerate(record.runs)},
        id=id,
        words=words,
        cite=cite,
        compare=compare,
        neuronpedia=neuronpedia,
    )
