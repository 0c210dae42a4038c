"""A study says what is claimed: a template, groups of members, and each group's answer."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from circuit_claims.files import Name, Typed, find, read_toml, suggest

MAX_GROUPS = 500
MAX_SWAPS = 250_000
MAX_TEMPLATE = 50_000
_BRACES = re.compile(r"\{\{|\}\}|\{\s*[\w -]*\}|[{}]")


def fill(template: str, member: str) -> str:
    return _BRACES.sub(lambda m: m[0][0] if m[0] in ("{{", "}}") else member, template)


def _one_placeholder(template: str) -> str:
    found = [brace for brace in _BRACES.findall(template) if brace not in ("{{", "}}")]
    if len(found) != 1 or len(found[0]) == 1:
        raise ValueError(
            f"needs exactly one placeholder, such as {{city}}, but has {' '.join(found) or 'none'}. "
            "Write a literal brace twice: {{ or }}"
        )
    return unicodedata.normalize("NFC", template)


Template = Annotated[str, Field(max_length=MAX_TEMPLATE), AfterValidator(_one_placeholder)]


class Group(Typed):
    answer: Name
    members: tuple[Name, ...] = Field(min_length=1)
    discovery: tuple[Name, ...] = ()
    """What `discover` may look at."""
    held_out: tuple[Name, ...] = ()
    """More members, tested by our controls alone."""
    neighbours: tuple[Name, ...] = ()
    """Similar members of no group, on which the supernode should be silent."""
    development: bool = False
    """Methods were tuned on this group, so it is left out of the headline rate."""
    representation: float | None = Field(None, gt=0)
    """A proxy for how much a model has read about the group."""


class Scales(Typed):
    negate: float = -2.0
    inject: float = 2.0


class Attribute(Typed):
    """Another question about the same members, which a feature for the group itself would also steer."""

    template: Template
    answers: dict[Name, tuple[Name, ...]]
    """For each group, every answer that counts."""


class Variation(Typed):
    """The parts from which Hypothesis builds other prompts."""

    examples: dict[Name, Name] = Field(min_length=1)
    links: tuple[str, ...] = Field(min_length=1)
    separators: tuple[str, ...] = Field(min_length=1)


class Outsider(Typed):
    answer: Name
    discovery: tuple[Name, ...] = Field(min_length=1)


class Study(Typed):
    name: Name
    template: Template
    groups: dict[Name, Group] = Field(min_length=2, max_length=MAX_GROUPS)
    source: Name | None = None
    """The publication that makes the claims."""
    claims: tuple[Name, ...] | None = None
    """The suite's claims to run; by default, all for which the study has what is needed."""
    fallback: tuple[Name, ...] = ()
    headline: Name | None = None
    scales: Scales = Scales()
    donors: dict[Name, Name] = {}
    choose_donors: bool = False
    """Donors that are not named are discovery members: the one that `discover` chose, else the first."""
    templates: dict[Name, Template] = {}
    attributes: dict[Name, Attribute] = {}
    variation: Variation | None = None
    contrasts: tuple[Name, ...] = ()
    """Members of no group, on which `discover` prefers features to be silent."""
    outsiders: dict[Name, Outsider] = {}
    """Third groups, whose supernodes should not reach this study's answers."""
    representation: Name | None = None
    """What the groups' `representation` measures."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lists: dict[str, Iterable[str]] = {"contrasts": self.contrasts}
        for name, group in self.groups.items():
            for key in ("members", "discovery", "held_out", "neighbours"):
                lists[f"groups.{name}.{key}"] = getattr(group, key)
        lists |= {f"outsiders.{name}.discovery": o.discovery for name, o in self.outsiders.items()}
        _no_repeats(lists, "list each once")
        answers = {f"groups.{name}.answer": [group.answer] for name, group in self.groups.items()}
        _no_repeats(answers, "a swap between them would show nothing, so give each group its own")
        members = self.members
        if (swaps := len(members) * (len(self.groups) - 1)) > MAX_SWAPS:
            raise ValueError(f"groups: {swaps:,} swaps are over the limit of {MAX_SWAPS:,}: split the study")
        if self.representation:
            for name in (name for name, group in self.groups.items() if group.representation is None):
                raise ValueError(f"groups.{name}.representation: is missing: give its {self.representation}")
        if self.headline:
            _among("headline", self.headline, members)
        for name, donor in self.donors.items():
            _among("donors", name, self.groups)
            _among(f"donors.{name}", donor, self.groups[name].members + self.groups[name].discovery)
        for name, attribute in self.attributes.items():
            key = f"attributes.{name}.answers"
            if set(attribute.answers) != set(self.groups):
                raise ValueError(f"{key}: give one for each of {', '.join(self.groups)}")
            _no_repeats({f"{key}.{g}": a for g, a in attribute.answers.items()}, "they must differ")
        return self

    @property
    def members(self) -> dict[str, str]:
        """The group of each tested member."""
        return {member: name for name, group in self.groups.items() for member in group.members}

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each tested member, with each group other than its own."""
        return [(m, other) for m, own in self.members.items() for other in self.groups if other != own]

    @property
    def headline_pairs(self) -> list[tuple[str, str]]:
        """The headline member with the first group that is not its own, if there is a headline."""
        return [pair for pair in self.pairs if pair[0] == self.headline][:1]

    def prompt(self, member: str) -> str:
        return fill(self.template, member)

    def donor(self, group: str, chosen: str | None = None) -> str:
        """`chosen` is the subject's choice, which counts only where the study leaves one."""
        members, discovery = self.groups[group].members, self.groups[group].discovery
        if group not in self.donors and self.choose_donors and discovery:
            return chosen if chosen and chosen in discovery else discovery[0]
        return self.donors.get(group, members[0])

    def varied(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def _no_repeats(lists: dict[str, Any], fix: str) -> None:
    first: dict[str, str] = {}
    for key, items in lists.items():
        for item in items:
            if item in first:
                raise ValueError(f"{key}: {item!r} is also in {first[item]}: {fix}")
            first[item] = key


def _among(key: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise ValueError(f"{key}: {name!r} is not in the study: {suggest(name, known)}")


def load_study(name: str) -> Study:
    return read_toml(find(name, "claims", "study"), Study)
