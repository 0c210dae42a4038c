"""The post's method, as requests: a member's prompt, clean, negated, or swapped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from circuit_claims.lab.outcome import TOP
from circuit_claims.spec.request import Edit, Feature, Request, Steer, Watch
from circuit_claims.spec.subject import Subject
from circuit_claims.swap.study import Study

SEED = 0
FEW_GROUPS = 8
"""Up to this many, every request scores each group's answer and watches each supernode."""
NEURON_RATIO = 0.5
"""Neurons are never zero: they are selective at under this share of their strength on their own group."""
Edits = tuple[Edit | Steer, ...]


def has_few_groups(job: Any) -> bool:
    """Controls that take hundreds of edits for each pair run on small studies only."""
    return len(job.study.groups) <= FEW_GROUPS


@dataclass(frozen=True)
class Protocol:
    study: Study
    subject: Subject

    def __post_init__(self) -> None:
        for group in self.study.groups:
            self.subject.supernode(group)

    @property
    def few(self) -> bool:
        return len(self.study.groups) <= FEW_GROUPS

    def donor(self, group: str) -> str:
        return self.study.donor(group, self.subject.donors.get(group))

    def negation(self, group: str, scale: float | None = None, of: Sequence[Feature] | None = None) -> Edits:
        features = tuple(self.subject.supernode(group) if of is None else of)
        scale = self.study.scales.negate if scale is None else scale
        return (Edit(features=features, scale=scale),) if features else ()

    def injection(
        self, group: str, scale: float | None = None, of: Sequence[Feature] | None = None, donor: str = ""
    ) -> Edits:
        features = tuple(self.subject.supernode(group) if of is None else of)
        scale = self.study.scales.inject if scale is None else scale
        prompt = self.study.prompt(donor or self.donor(group))
        return (Edit(features=features, scale=scale, donor=prompt),) if features else ()

    def swap(self, own: str, other: str) -> Edits:
        return self.negation(own) + self.injection(other)

    def watch(self, *groups: str) -> tuple[Watch, ...]:
        return tuple(Watch(name=group, features=self.subject.supernode(group)) for group in groups)

    def request(self, member: str, condition: str, edits: Edits, *groups: str, **options: object) -> Request:
        """A lean request, which scores the answers of `groups` and reports the top token alone."""
        answers = tuple(self.study.groups[group].answer for group in groups)
        fields = {"member": member, "condition": condition, "prompt": self.study.prompt(member)}
        return Request.model_validate(fields | {"edits": edits, "answers": answers, "top": 1} | options)

    def _full(
        self, member: str, condition: str, edits: Edits, *groups: str, more: Sequence[str] = ()
    ) -> Request:
        shown = tuple(self.study.groups) if self.few else tuple(dict.fromkeys(groups))
        answers = tuple(dict.fromkeys([*(self.study.groups[group].answer for group in shown), *more]))
        return self.request(member, condition, edits, answers=answers, watch=self.watch(*shown), top=TOP)

    def baseline(self, member: str, own: str) -> Request:
        return self._full(member, "baseline", (), own)

    def post(self, condition: str, member: str, own: str, group: str) -> Request:
        """One of the post's conditions. `group` is the one negated, or for a swap the one injected."""
        if condition == "negate":
            fallback = self.study.fallback if group == own else ()
            return self._full(member, f"negate:{group}", self.negation(group), own, group, more=fallback)
        edits = self.negation(own, 0.0 if condition == "zero-swap" else None) + self.injection(group)
        if not self.few and "swap-erases" not in (self.study.claims or ["swap-erases"]):
            return self.request(member, f"{condition}:{group}", edits, group)  # all else would go unread
        return self._full(member, f"{condition}:{group}", edits, own, group)

    def conditions(self, *kinds: str) -> list[Request]:
        """Every member under the given kinds of condition, or under all of the post's."""
        members, requests = self.study.members, []
        kinds = kinds or ("baseline", "negate-own", "negate-other", "swap", "zero-swap")
        for member, own in members.items():
            others = [group for group in self.study.groups if group != own]
            for kind in kinds:
                if kind == "baseline":
                    watch = self.watch(*self.study.groups)
                    requests.append(self.baseline(member, own).model_copy(update={"watch": watch}))
                else:
                    groups = [own] if kind == "negate-own" else others
                    condition = "negate" if kind.startswith("negate") else kind
                    requests += [self.post(condition, member, own, group) for group in groups]
        return requests
