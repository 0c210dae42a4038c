"""What a sweep asks: one edit, varied over prompts, sites, positions and amounts."""

from math import prod
from typing import Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from circuit_claims.files import Frozen
from circuit_claims.spec.chat import Prompt
from circuit_claims.spec.position import refuse_a_list
from circuit_claims.spec.request import Answer, AnyEdit, Attention, Donor, Feature, Head, Position

MOST_RUNS = 20_000_000
"""With one answer, so many take about 320 MB in a record."""
_SITES = ("features", "heads", "resid", "mlp")
Site = int | tuple[int, int] | tuple[tuple[int, int], ...]
"""A layer, a feature or a head; or several features or heads that are edited together."""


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
        if sum(bool(getattr(self, name)) for name in _SITES) != 1 or () in self.sites:
            raise ValueError("give one of features, heads, resid or mlp, with no list that is empty")
        if bool(self.scales) == bool(self.values):
            raise ValueError("give either scales or values")
        if self.values and (not self.features or self.donors or self.donor_position is not None):
            raise ValueError("values are for features, with no donor: give scales")
        if self.direct and self.features:
            raise ValueError("only heads, resid and mlp can be patched directly")
        if len(self.donors) not in (0, len(self.prompts)) or () in self.donors:
            raise ValueError(
                f"donors: give a donor, or a list to average, for each of {len(self.prompts)} prompts"
            )
        if len(self.answers) != len(self.prompts) or len(set(map(len, self.answers))) > 1:
            raise ValueError("answers: give one list for all prompts, or an equally long list for each")
        if any(edit.lasting for edit in self.edits):
            raise ValueError("a sweep takes no lasting edit: use measure()")
        if (runs := prod(self.shape)) > MOST_RUNS:
            raise ValueError(
                f"its {runs:,} runs are over the limit of {MOST_RUNS:,}: split it into smaller sweeps"
            )
        return self

    @property
    def site_name(self) -> str:
        return next(name for name in _SITES if getattr(self, name))

    @property
    def sites(self) -> tuple[Site, ...]:
        return self.features or self.heads or self.resid or self.mlp

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.prompts), len(self.sites), len(self.positions), len(self.scales or self.values)

    def groups(self) -> list[tuple[tuple[int, int], ...]]:
        """Each site as the layers and indices that it holds."""
        if layers := self.resid or self.mlp:
            return [((layer, 0),) for layer in layers]
        pairs: tuple[Any, ...] = self.features or self.heads
        return [site if type(site[0]) is tuple else (site,) for site in pairs]
