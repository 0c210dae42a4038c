"""What a sweep asks: one edit, varied over prompts, sites, positions and amounts."""

from math import prod
from typing import Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from circuit_claims.files import Frozen
from circuit_claims.spec.chat import Prompt
from circuit_claims.spec.edits import (
    FROZEN_HIDES,
    LOGITS,
    AnyEdit,
    Attention,
    Circuit,
    Donor,
    Edges,
    Feature,
    Head,
    check_edges,
    check_together,
    is_along_edges,
    moves_attention,
)
from circuit_claims.spec.position import Position, refuse_a_list
from circuit_claims.spec.request import Answer
from circuit_claims.spec.sites import Site, shorthand

MOST_RUNS = 20_000_000
"""With one answer, so many take about 320 MB in a record."""
_EDITED = ("sites", "features", "heads", "resid", "mlp", "circuits")
Sites = tuple[Site, ...]


class Grid(Frozen):
    prompts: tuple[Prompt, ...] = Field(min_length=1)
    edits: tuple[AnyEdit, ...] = ()
    """Made in every run, before the one that varies."""
    features: tuple[Feature | tuple[Feature, ...], ...] = ()
    heads: tuple[Head | tuple[Head, ...], ...] = ()
    resid: tuple[NonNegativeInt, ...] = ()
    mlp: tuple[NonNegativeInt, ...] = ()
    positions: tuple[Position, ...] = Field((-1,), min_length=1)
    scales: tuple[float, ...] = ()
    values: tuple[float, ...] = ()
    donors: tuple[Donor, ...] = ()
    """One for each prompt."""
    donor_position: Position | None = None
    direct: bool = False
    answers: tuple[tuple[Answer, ...], ...]
    """As many for each prompt."""
    attention: Attention
    sites: tuple[Site | Sites, ...] = ()
    into: Sites | None = Field(None, min_length=1)
    receivers: tuple[Site | Sites, ...] = ()
    """If there are any, these vary, and all the senders are patched in every run."""
    through_mlps: bool = False
    circuits: tuple[Edges, ...] = ()
    complement: bool = False
    loss: bool = False
    logprobs: bool = True
    """If not, only the answers' own logits are computed."""

    @field_validator(
        "prompts", "features", "heads", "resid", "mlp", "positions", "scales", "values", mode="before"
    )
    @classmethod
    def _from_an_array(cls, axis: Any) -> Any:
        return axis.tolist() if hasattr(axis, "tolist") else axis

    @field_validator("positions", "donor_position", mode="before")
    @classmethod
    def _one_place_a_run(cls, given: Any) -> Any:
        for position in given if isinstance(given, list) else [given]:
            refuse_a_list(position, "for several at once, use measure()")
        return given

    @model_validator(mode="after")
    def _is_a_grid(self) -> Self:
        if sum(bool(getattr(self, name)) for name in _EDITED) != 1 or () in (
            *self.sites,
            *self.features,
            *self.heads,
            *self.receivers,
        ):
            raise ValueError(
                "give one of sites, features, heads, resid, mlp or circuits, with no list that is empty"
            )
        if bool(self.scales) == bool(self.values):
            raise ValueError("give either scales or values")
        if self.values and (not self.features or self.donors or self.donor_position is not None):
            raise ValueError("values are for features, with no donor: give scales")
        if (
            len(self.donors) not in (0, len(self.prompts))
            or () in self.donors
            or (self.circuits and not self.donors)
        ):
            raise ValueError(
                f"donors: give a donor, or a list to average, for each of {len(self.prompts)} prompts"
            )
        check_answers(self.answers, len(self.prompts))
        if not self.logprobs and len(self.answers[0]) < 2:
            raise ValueError("logprobs=False gives only a logit difference: give two answers")
        if any(edit.lasting for edit in self.edits):
            raise ValueError("a sweep takes no lasting edit: use measure()")
        if (runs := prod(self.shape)) > MOST_RUNS:
            raise ValueError(
                f"its {runs:,} runs are over the limit of {MOST_RUNS:,}: split it into smaller sweeps"
            )
        return self

    @model_validator(mode="after")
    def _has_edges_that_fit(self) -> Self:
        ways = bool(self.into) + bool(self.receivers) + self.direct
        if ways and (self.features or self.circuits):
            raise ValueError("only sites, heads, resid and mlp can be patched directly, or into receivers")
        if ways > 1:
            raise ValueError("give only one of into, receivers and direct")
        senders = [site for some in self.edited() for site in some]
        receivers = self.into or tuple(site for some in _lists(self.receivers) for site in some)
        check_edges(senders, receivers, self.direct, self.through_mlps)
        check_together(self.edits, self.attention)
        if self.complement and not (self.circuits and all(self.circuits)):
            raise ValueError("complement is for circuits, each with at least one edge")
        if self.circuits and self.scales != (1,):
            raise ValueError("a circuit takes the donor's values as they are: leave out scales")
        has_circuit = Circuit in map(type, self.edits)
        if (self.circuits and any(map(is_along_edges, self.edits))) or (has_circuit and ways):
            raise ValueError("a circuit says what every edge carries: give no other edit along edges with it")
        if self.attention == "frozen" and (self.circuits or moves_attention(receivers or senders)):
            raise ValueError(FROZEN_HIDES)
        return self

    @property
    def axis(self) -> str:
        """The name of what varies."""
        return next(name for name in ("receivers", *_EDITED) if getattr(self, name))

    @property
    def varied(self) -> tuple[Any, ...]:
        """As it was given."""
        return tuple(getattr(self, self.axis))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.prompts), len(self.varied), len(self.positions), len(self.scales or self.values)

    def feature_lists(self) -> list[tuple[Feature, ...]]:
        return _lists(self.features)

    def edited(self) -> list[Sites]:
        """Each list of sites that was named, in whichever way."""
        layers: list[Sites] = [(site,) for site in shorthand(resid=self.resid, mlp=self.mlp)]
        return layers or [shorthand(heads) for heads in _lists(self.heads)] or _lists(self.sites)

    def patches(self) -> list[tuple[Sites, Sites]]:
        """Along the axis that varies: the sites that are patched, and their receivers if they have any."""
        if self.receivers:
            senders = tuple(site for some in self.edited() for site in some)
            return [(senders, into) for into in _lists(self.receivers)]
        return [(sites, LOGITS if self.direct else self.into or ()) for sites in self.edited()]


def _lists(axis: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """A feature, head or site that stands alone is a list of one."""
    return [each if isinstance(each[0], tuple) else (each,) for each in axis]


def check_answers(answers: tuple[tuple[str, ...], ...], prompts: int) -> None:
    if len(answers) != prompts or len(set(map(len, answers))) > 1:
        raise ValueError("answers: give one list for all prompts, or an equally long list for each")
