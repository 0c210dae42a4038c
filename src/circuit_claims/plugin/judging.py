"""Turns how a claim test ended into a case of the record."""

from dataclasses import dataclass
from pathlib import Path

from circuit_claims.errors import ClaimsError, NoData, NotTested, Unavailable, Untrusted
from circuit_claims.files import explained
from circuit_claims.lab.drift import within_rounding
from circuit_claims.lab.evidence import Evidence, edited_features, edits_acted
from circuit_claims.lab.fit import require_fit
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.marks import Mark
from circuit_claims.lab.outcome import Outcome
from circuit_claims.lab.rounding import Precision
from circuit_claims.plugin.planned import Planned
from circuit_claims.record.provenance import same_rules
from circuit_claims.record.schema import Case, Run
from circuit_claims.spec.finding import doubts_about
from circuit_claims.spec.ids import Tokens
from circuit_claims.views import words

_PROBE = Tokens(range(8))
"""Arbitrary tokens, after which the size of the logits is read."""
_LARGEST_LOGITS = 1000.0
"""Pythia's, which are the largest that we know. They are assumed of a record that does not have its model's."""


class Taken(Unavailable):
    """A snapshot was taken in this run, so there was nothing to hold it against."""


@dataclass
class Attempt:
    """What has happened in one claim test so far."""

    outcome: Outcome | None = None
    checked: bool = False
    idle_edit: bool = False
    untested: NotTested | None = None
    error: str | None = None
    skipped: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None or self.untested is not None or self.error is not None

    def check(self, outcome: Outcome, planned: Planned, lab: Lab) -> None:
        """Keeps the outcome, unless something shows that it says nothing about the claim."""
        if self.checked:
            raise ClaimsError("a claim test ends in one check(): combine outcomes with every()")
        self.checked = True
        if not isinstance(outcome, Outcome):
            raise ClaimsError(
                f"check() takes an Outcome, such as result.predicts(...), and got {outcome!r:.60}"
            )
        if planned.claim.origin != "setup":
            if planned.claim.features:
                require_fit(lab, lab.subject.layers if planned.claim.finding else ())
            doubts = lab.once(doubts_about, lambda: doubts_about(lab.subject))
            if outcome.holds and doubts and _edits_a_supernode(lab, outcome):
                raise Untrusted(doubts[0].reason)
            judged = Evidence(asked=list(outcome.evidence)) if outcome.evidence else lab.evidence
            acted = () if "implied" in outcome.marks else judged.gather(edits_acted)
            self.idle_edit = not all(every_one for _, every_one in acted)
            if outcome.holds and acted and not any(some for some, _ in acted):
                raise NotTested(
                    "no edit was made, since what it scales is zero or what it sets has that value already: "
                    "is a donor missing, or the position 0?"
                )
        self.outcome = outcome
        if why := outcome.undecided or outcome.unjudged:
            raise NotTested(why)

    def case(self, planned: Planned) -> Case:
        """A refutation stands whatever followed it. A pass needs the whole test to have gone well."""
        subject, outcome = planned.job.subject, self.outcome
        listing = subject.known(planned.job.study.name, planned.claim.id, planned.case_id)
        case = Case(
            id=planned.case_id, member=planned.member, holds=None, margin=None, known=listing and listing.kind
        )
        applying: dict[Mark, bool] = {"seen": planned.member in subject.seen, "no-edit": self.idle_edit}
        if outcome is not None and not (outcome.holds and (self.error or self.skipped or self.untested)):
            applying["close"] = outcome.log_margin and within_rounding(outcome.margin, subject.dtype)
            with explained(f"the outcome of {planned.label}"):
                case = Case.model_validate(
                    dict(case) | {name: getattr(outcome, name) for name in _FROM_THE_OUTCOME}
                )
            if why := outcome.undecided or outcome.unjudged:
                case.holds, case.why = None, f"{why}: {outcome.observed}"
                applying["inconclusive" if outcome.undecided else "not-judged"] = True
        elif self.error or self.skipped:
            case.why, case.ran = private(self.error or self.skipped or ""), False
        else:
            case.why = private(str(self.untested))
            applying |= {mark: isinstance(self.untested, kind) for mark, kind in _WHY_UNTESTED.items()}
        case.marks = [*case.marks, *(mark for mark, applies in applying.items() if applies)]
        return case


def precision_of(lab: Lab) -> Precision:
    def measure() -> float:
        size = lab.engine().logits(_PROBE).amax(-1).abs().max()
        lab.describe([])
        return float(size)

    def logit_size() -> float:
        try:
            return lab.derive("logit size", measure)
        except Unavailable:
            return _LARGEST_LOGITS

    return Precision(lab.subject.dtype, logit_size)


def _edits_a_supernode(lab: Lab, outcome: Outcome) -> bool:
    edited = Evidence(asked=list(outcome.evidence)).gather(edited_features) | lab.evidence.gather(
        edited_features
    )
    return any(not edited.isdisjoint(features) for features in lab.subject.supernodes.values())


_FROM_THE_OUTCOME = ("holds", "margin", "rule", "observed", "marks", "untested", "details", "charts", "parts")
_WHY_UNTESTED: dict[Mark, type[NotTested]] = {
    "absent": Unavailable,
    "no-data": NoData,
    "untrusted": Untrusted,
    "taken": Taken,
}


def private(message: str) -> str:
    return message.replace(f"{Path.home()}/", "~/")


def reconciled(case: Case, stored: Case | None, run: Run, planned: Planned) -> Case:
    """A replayed case, held against the stored one. They may differ only because a rule has changed."""
    if stored and stored.verdict == case.verdict:
        if case.verdict == "not-tested":  # the source knew better why
            return case if "untrusted" in case.marks else stored
        return case.model_copy(update={"was": stored.was})
    if stored and stored.verdict == "not-tested" and case.holds is not False:
        return stored  # a replay cannot see all that the source doubted, such as what `lab.derive` drew on
    # A mended rule asks more before it tests a case or lets it hold, or is worded anew. Lost measurements are neither.
    mended = (
        stored
        and stored.verdict != "not-tested"
        and (case.rule != stored.rule or (stored.holds and case.verdict == "inconclusive"))
        and "absent" not in case.marks
    )
    if stored and mended and not same_rules(run.provenance, planned.claim.path):
        return case.model_copy(update={"was": stored.was or stored.verdict})
    raise ClaimsError(
        f"{planned.label}: the record says {words.outcome(stored) if stored else 'nothing'}, "
        f"but its measurements say {words.outcome(case)}"
    )
