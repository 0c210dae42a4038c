"""What can be asked of a model, and what comes back."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    Tag,
    field_validator,
    model_validator,
)

from circuit_claims.files import Frozen
from circuit_claims.spec.chat import Prompt
from circuit_claims.spec.constructed import Constructed
from circuit_claims.spec.position import Position as Position
from circuit_claims.spec.position import Positions, as_typed, each, refuse_a_list, with_donors

Feature = tuple[NonNegativeInt, NonNegativeInt]
"""A layer, and an index into that layer's dictionary."""
Head = tuple[NonNegativeInt, NonNegativeInt]
"""A layer, and the number of an attention head in it."""
_NO_DONORS = "the list of donors is empty: give at least one prompt"


def _numbers(vector: Any) -> Any:
    """From a tensor or an array too."""
    return vector.tolist() if hasattr(vector, "tolist") else vector


Donor = Annotated[Prompt, Tag("prompt")] | Annotated[tuple[Prompt, ...], Tag("list")]
"""A prompt, or several over which to take the mean."""
Attention = Literal["frozen", "free"]


def _is_placed(feature: object) -> bool:
    return isinstance(feature, list | tuple) and len(feature) == 3


class _Placed(Constructed):
    @classmethod
    def _as_typed(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for key in ("position", "donor_position", "to"):
            if key in fields:
                fields[key] = as_typed(fields[key])
        return fields


class _OfFeatures(_Placed):
    features: tuple[Feature, ...] = ()
    position: Positions = -1
    positions: tuple[int, ...] = ()
    """Each feature's own position, where they were given as (layer, position, index)."""

    @model_validator(mode="before")
    @classmethod
    def _take_positions_out(cls, fields: Any) -> Any:
        match fields:
            case {"features": [*features]} if any(map(_is_placed, features)):
                if not all(map(_is_placed, features)):
                    raise ValueError("give every feature as (layer, position, index), or none")
                pairs = [(layer, index) for layer, _, index in features]
                return {**fields, "features": pairs, "positions": [position for _, position, _ in features]}
        return fields

    def _check_positions(self) -> None:
        if self.positions and (self.position != -1 or len(self.positions) != len(self.features)):
            raise ValueError("give either a position, or each feature as (layer, position, index)")

    def by_position(self) -> list[tuple[Position, tuple[Feature, ...]]]:
        if not self.positions:
            return [(at, self.features) for at in each(self.position)]
        return [(at, (feature,)) for at, feature in zip(self.positions, self.features, strict=True)]


class Edit(_OfFeatures):
    """Sets features to `value`, or to `scale` times their clean activation on this prompt or on `donor`.

    With `add`, they gain that much over what they are when the edit is reached.
    """

    features: tuple[Feature, ...] = Field(min_length=1)
    value: float | None = None
    scale: float | None = None
    add: float | None = None
    donor: Donor | None = None
    donor_position: Positions | None = None
    """Where the clean activation is read; by default at `position`."""
    lasting: bool = False
    """Whether it is made at each token of the answer too. A donor then continues greedily, in step."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.value is None) + (self.scale is None) + (self.add is None) != 2:
            raise ValueError("give an edit either a value or a scale, or an amount to add")
        if self.scale is None and (self.donor, self.donor_position) != (None, None):
            raise ValueError("a donor needs a scale, not a value")
        if self.donor == ():
            raise ValueError(_NO_DONORS)
        if self.positions:
            self._check_positions()
        with_donors(self.position, self.donor_position)
        return self


class Patch(_Placed):
    """Sets a site to `scale` times its clean value on `donor`, or with no donor on this prompt."""

    heads: tuple[Head, ...] = ()
    resid: tuple[NonNegativeInt, ...] = ()
    """The stream entering each of these layers. The number of layers stands for the final norm."""
    mlp: tuple[NonNegativeInt, ...] = ()
    """What each of these layers' MLPs adds to the stream."""
    donor: Donor | None = None
    position: Positions = -1
    donor_position: Positions | None = None
    scale: float = 1.0
    direct: bool = False
    """Whether the change reaches only the final norm and the logits, and no later layer."""
    lasting: bool = False

    @model_validator(mode="after")
    def _one_site(self) -> Self:
        if bool(self.heads) + bool(self.resid) + bool(self.mlp) != 1:
            raise ValueError("give a patch one of heads, resid or mlp, as a list that is not empty")
        if self.donor == ():
            raise ValueError(_NO_DONORS)
        with_donors(self.position, self.donor_position)
        return self


class Steer(_Placed):
    """Adds to an MLP's output: `vector`, or that output's mean over `toward` less its mean over `away`."""

    layer: NonNegativeInt
    toward: tuple[Prompt, ...] = ()
    away: tuple[Prompt, ...] = ()
    """The means are taken at these prompts' last tokens."""
    vector: Annotated[tuple[float, ...], BeforeValidator(_numbers)] = ()
    scale: float = 1.0
    norm: float | None = None
    """If given, the vector or the difference is brought to this length before it is scaled."""
    position: Positions = -1
    lasting: bool = False

    @model_validator(mode="after")
    def _one_direction(self) -> Self:
        if not bool(self.toward) == bool(self.away) != bool(self.vector):
            raise ValueError("give a steer either a vector, or prompts for both toward and away")
        return self


AnyEdit = Edit | Steer | Patch


class Watch(_OfFeatures):
    """What to report, position by position: features, without their own edit; or heads' attention `to` tokens."""

    name: str
    heads: tuple[Head, ...] = ()
    to: Position | None = None
    """Attention to a slice is summed."""

    @field_validator("to", mode="before")
    @classmethod
    def _not_a_list(cls, to: object) -> object:
        return refuse_a_list(to, "make a watch for each")

    @model_validator(mode="after")
    def _features_or_heads(self) -> Self:
        unnamed = not self.heads and "features" not in self.model_fields_set
        if unnamed or (not self.heads) != (self.to is None) or (self.heads and self.features):
            raise ValueError("give a watch either features, or heads and the position `to` which they attend")
        if self.positions:
            self._check_positions()
        return self


def default_attention(fields: Mapping[str, Any]) -> Attention:
    """Frozen for feature edits, as in circuit-tracer, and free once there is a patch."""
    return "free" if Patch in map(type, fields.get("edits", ())) else "frozen"


class Setting(Frozen):
    """The identity of a measurement: what was run, and the labels under which a record files it."""

    member: str | None = None
    condition: str = "custom"
    prompt: str
    edits: tuple[AnyEdit, ...] = ()
    attention: Attention = "frozen"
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


Answer = Annotated[str, AfterValidator(_answer)]


class Request(Setting, Constructed):
    prompt: Prompt
    attention: Attention = Field(default_factory=default_attention)
    answers: tuple[Answer, ...] = ()
    """Each is scored whole, with and without a leading space. One that has the space is scored only so."""
    top: int = Field(5, ge=1, le=1000)

    @field_validator("edits", mode="before")
    @classmethod
    def _only_edits(cls, edits: object) -> object:
        if isinstance(edits, AnyEdit):
            raise ValueError("write a list of edits, in square brackets")
        for edit in edits if isinstance(edits, list | tuple) else ():
            if not isinstance(edit, AnyEdit | Mapping):
                raise ValueError(
                    f"each edit must be an Edit, Patch or Steer, and one is a {type(edit).__name__}"
                )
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
        setting = vars(self).copy()
        del setting["answers"], setting["top"]
        return Measurement(**setting, **results)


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
    patterns: Mapping[str, tuple[float, ...]] = {}
    """The attention of watched heads, by the name of the watch."""
    idle_edits: tuple[int, ...] = ()
    """The places in `edits` of those known to have changed nothing, as when a zero is scaled."""
    zeroed: tuple[str, ...] = ()
    """The watches that are wholly at positions where the dictionary reads as zero by convention."""
    alone: Mapping[str, str] = {}
    """By answer, the prediction as it is read when no other answer is asked for, where that differs."""

    @field_validator("watch", mode="before")
    @classmethod
    def _with_empty_watches(cls, watches: Any) -> Any:
        """A record leaves out what is empty, such as the features of a supernode that has none."""
        if not isinstance(watches, list):
            return watches
        return [{"features": ()} | watch if isinstance(watch, dict) else watch for watch in watches]
