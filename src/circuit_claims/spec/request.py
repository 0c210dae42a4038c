"""What can be asked of a model, and what comes back."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from circuit_claims.files import Frozen

Feature = tuple[NonNegativeInt, NonNegativeInt]
"""A layer, and an index into that layer's dictionary."""


def _span(position: Any) -> Any:
    if isinstance(position, slice | range):
        if position.step not in (None, 1):
            raise ValueError("a range of positions takes no step")
        return position.start, position.stop
    return position


Position = Annotated[int | tuple[int | None, int | None], BeforeValidator(_span)]
"""An index into the prompt's tokens, where 0 is the BOS and -1 the last; or a slice of them."""


class Edit(Frozen):
    """Sets features to `value`, or to `scale` times their clean activation on this prompt or on `donor`."""

    features: tuple[Feature, ...] = Field(min_length=1)
    position: Position = -1
    value: float | None = None
    scale: float | None = None
    donor: str | None = None
    donor_position: Position | None = None
    """Where the clean activation is read; by default at `position`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.value is None) == (self.scale is None):
            raise ValueError("give an edit either a value or a scale")
        if self.scale is None and (self.donor, self.donor_position) != (None, None):
            raise ValueError("a donor needs a scale, not a value")
        return self


class Steer(Frozen):
    """Adds to an MLP's output at the last position: its mean over `toward`, less its mean over `away`."""

    layer: NonNegativeInt
    toward: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = Field(min_length=1)
    scale: float = 1.0
    norm: float | None = None
    """If given, the difference is brought to this length before it is scaled."""


class Watch(Frozen):
    """Features whose activations to report, position by position. A feature's own edit is left out."""

    name: str
    features: tuple[Feature, ...]
    position: Position = -1


class Setting(Frozen):
    """The identity of a measurement: what was run, and the labels under which a record files it."""

    member: str | None = None
    condition: str = "custom"
    prompt: str
    edits: tuple[Edit | Steer, ...] = ()
    attention: Literal["frozen", "free"] = "frozen"
    watch: tuple[Watch, ...] = ()

    @property
    def key(self) -> tuple[Any, ...]:
        return self.member, self.condition, self.prompt, self.edits, self.attention, self.watch


def _answer(answer: str) -> str:
    text = answer.removeprefix(" ")
    if not text.strip():
        raise ValueError(f"the answer {answer!r} is blank: give the text that the model should produce")
    if text != text.strip() or "\n" in text:
        raise ValueError(
            f"the answer {answer!r} has stray white space: write {' '.join(text.split())!r}, "
            "or put one space before it to ask for exactly that spelling"
        )
    return answer


class Request(Setting):
    answers: tuple[Annotated[str, AfterValidator(_answer)], ...] = ()
    """Each is scored whole, with and without a leading space. One that has the space is scored only so."""
    top: int = Field(5, ge=1, le=1000)

    @field_validator("edits", mode="before")
    @classmethod
    def _only_edits(cls, edits: object) -> object:
        if isinstance(edits, Edit | Steer):
            raise ValueError("write a list of edits, in square brackets")
        for edit in edits if isinstance(edits, list | tuple) else ():
            if not isinstance(edit, Edit | Steer | Mapping):
                raise ValueError(f"each edit must be an Edit or a Steer, and one is a {type(edit).__name__}")
        return edits

    @field_validator("watch")
    @classmethod
    def _one_watch_a_name(cls, watches: tuple[Watch, ...]) -> tuple[Watch, ...]:
        """Activations are reported by name, so the second would hide the first."""
        by_name: dict[str, Watch] = {}
        for watch in watches:
            first = by_name.setdefault(watch.name, watch)
            if first is not watch and first != watch:
                raise ValueError(f"two different watches are named {watch.name!r}: give each its own name")
        return watches

    def answered(self, **results: Any) -> "Measurement":
        return Measurement(**{name: getattr(self, name) for name in Setting.model_fields}, **results)


class Token(Frozen):
    id: int | None
    text: str
    p: float | None
    spells: str | None = None
    """The request's answer that this token leads to when continued greedily, if any."""


class Measurement(Setting):
    """In every field, null means unknown: published figures leave much out."""

    prediction: str
    """The greedy continuation up to the answer's boundary, without spaces around it."""
    lead: float | None
    """The smallest lead in log-probability over the runner-up along the prediction; 0 is a tie."""
    top_tokens: tuple[Token, ...]
    answers: Mapping[str, float | None]
    """The probability of each answer, in its likeliest spelling."""
    margins: Mapping[str, float | None]
    """Each answer's smallest lead in log-probability, along the tokens of that spelling."""
    activations: Mapping[str, tuple[float, ...]]
    idle_edits: tuple[int, ...] = ()
    """The places in `edits` of those known to have changed nothing, as when a zero is scaled."""


class Source(Protocol):
    def measure(self, requests: Sequence[Request]) -> Sequence[Measurement | None]:
        """One measurement a request, or None where this source has none."""
