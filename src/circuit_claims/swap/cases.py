"""The cases of a swap study's claims, as `each=` takes them."""

from collections.abc import Callable, Sized
from typing import Any, NamedTuple

from circuit_claims.swap.study import SwapStudy


class OneMember(NamedTuple):
    member: str


class MemberAndGroup(NamedTuple):
    member: str
    other: str


def members(study: SwapStudy) -> list[OneMember]:
    return [OneMember(member) for member in study.members]


def pairs(study: SwapStudy) -> list[MemberAndGroup]:
    return [MemberAndGroup(*pair) for pair in study.pairs]


def in_a_small_study(each: Callable[[SwapStudy], Sized]) -> dict[str, Any]:
    """The marker's keywords for a control that is left out where the study gives it no cases."""
    return {"each": each, "needs": lambda job: job.study.is_small and len(each(job.study))}


def headline(study: SwapStudy) -> list[MemberAndGroup]:
    """The headline member, if there is one, with the first group that is not its own."""
    return [MemberAndGroup(study.headline, study.others(study.headline)[0])] if study.headline else []


def held_out(study: SwapStudy) -> list[MemberAndGroup]:
    return [
        MemberAndGroup(member, other)
        for own, group in study.groups.items()
        for member in group.held_out
        for other in study.groups
        if other != own
    ]


def neighbours(study: SwapStudy) -> list[MemberAndGroup]:
    """Each neighbour, with the group that it borders on."""
    return [MemberAndGroup(each, name) for name, group in study.groups.items() for each in group.neighbours]
