"""The rules and preconditions that the post's claims and our controls share."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from circuit_claims import Job, Lab, NotTested, Outcome, Result, Unavailable, Untrusted, exceeds
from circuit_claims.swap.experiment import NEURON_RATIO, Condition, experiment
from circuit_claims.swap.study import words_of
from circuit_claims.swap.trial import Trial, trial


def cannot_do_the_task(lab: Lab) -> str:
    return f"the model gets no {words_of(lab).member}'s answer right, so there is nothing to swap"


def on_neurons(wording: str) -> Callable[[Job], str | None]:
    """For a claim's marker. Neurons are never zero, so a rule about them is another, and is worded as it ran."""
    return lambda job: None if job.subject.transcoders else wording


def typical_strength(lab: Lab, group: str) -> float:
    """A supernode's mean summed absolute activation on its own members. Zero means that it is dead."""
    return fmean(trial(lab, member).strength(group) for member in experiment(lab).study.groups[group].members)


def is_alive(lab: Lab, group: str) -> Outcome:
    strength = typical_strength(lab, group)
    rule = f"the {group} supernode fires on at least one of its own {words_of(lab).members}"
    return exceeds(strength, 0, rule, f"mean {strength:.3g} on its own")


def fires(lab: Lab, baseline: Trial) -> Outcome:
    """Neurons are never zero, so for them firing means standing out from the other groups' members."""
    own = baseline.own.name
    if experiment(lab).study.is_small:
        with suppress(Unavailable):
            lab.promotes(lab.supernode(own))  # for the report, which shows them beside this claim
    if lab.subject.transcoders:
        return baseline.fires(own)
    rule = (
        f"(neurons: a different rule) the summed absolute activation of {own} is over {1 / NEURON_RATIO:g} times "
        f"its mean on the other {words_of(lab).groups}' {words_of(lab).members}"
    )
    return exceeds(baseline.strength(own), _strength_elsewhere(lab, own) / NEURON_RATIO, rule, relative=True)


def _strength_elsewhere(lab: Lab, group: str) -> float:
    others = (member for member, own in experiment(lab).study.members.items() if own != group)
    return lab.once(
        ("elsewhere", group), lambda: fmean(trial(lab, member).strength(group) for member in others)
    )


def selective(lab: Lab, result: Result, group: str) -> Outcome:
    """Whether `group`'s supernode stays off in `result`. A dead one is off everywhere, and is not selective."""
    if not (alive := is_alive(lab, group)):
        return alive if alive.undecided else replace(alive, observed="the supernode is dead")
    if lab.subject.transcoders:
        silent = result.silent(group)
        firing = [f"{value:.3g}" for value in result.activations(group) if value]
        of_all = f"{len(firing)} of the {len(result.activations(group))} features for {group}"
        return replace(silent, observed=f"activations {', '.join(firing)} in {of_all}") if firing else silent
    ratio = result.strength(group) / typical_strength(lab, group)
    rule = (
        f"(neurons: a different rule) the summed absolute activation of {group} is under {NEURON_RATIO:g} times "
        f"its mean on its own {words_of(lab).members}"
    )
    return exceeds(NEURON_RATIO, ratio, rule, f"ratio {ratio:.3f}", relative=True)


def require_task(lab: Lab) -> None:
    """A swap that fails on a model that cannot do the task says nothing about the features."""
    members = experiment(lab).study.members
    if not lab.once("can do the task", lambda: any(trial(lab, member).is_right() for member in members)):
        raise Untrusted(cannot_do_the_task(lab))


def require_last_token(lab: Lab) -> None:
    """For a rule about what reaches the supernodes after the member."""
    if experiment(lab).placement.at != "last":
        raise NotTested(
            f"these features are at the {words_of(lab).member}'s token, and this rule is about the last"
        )


def require_breaking(lab: Lab, group: str) -> None:
    """For a rule that a negation spares something, which a negation that does nothing would pass."""
    if not _negation_breaks(lab, group):
        raise Untrusted(
            f"negating {group} breaks none of its own {words_of(lab).members}' answers, so it would spare anything"
        )


def require_effective(lab: Lab, group: str) -> None:
    """For a rule that an edit beats another, or falls short: a supernode that does nothing passes by chance."""
    if not (_negation_breaks(lab, group) or lab.once(("swaps", group), lambda: _swaps_both_ways(lab, group))):
        raise Untrusted(
            f"the {group} supernode does nothing: negating it breaks no answer, and it swaps none"
        )


def _negation_breaks(lab: Lab, group: str) -> bool:
    own = experiment(lab).study.groups[group]
    right = (member for member in own.members if trial(lab, member).is_right())
    return any(trial(lab, member, Condition("negate", group)).avoids(own.answer) for member in right)


def _swaps_both_ways(lab: Lab, group: str) -> bool:
    study = experiment(lab).study

    def works(member: str, other: str) -> bool:
        target = study.groups[other].answer
        swapped = trial(lab, member, Condition("swap", other)).predicts(target)
        return swapped.holds and not already_gives(trial(lab, member), target)

    into = any(works(member, group) for member, own in study.members.items() if own != group)
    return into and any(works(m, other) for m in study.groups[group].members for other in study.others(m))


def already_gives(clean: Result, *targets: str) -> bool:
    """Whether an edit has nothing to bring about, since the clean prompt gives a target or ties with one."""
    return clean.prediction in targets or any(
        clean.measurement.margins.get(target) == 0 for target in targets
    )


def becomes(clean: Result, edited: Result, *targets: str) -> Outcome:
    """Whether an edit brought about a target answer."""
    if already_gives(clean, *targets):
        raise NotTested(f"the clean prompt already gives, or ties with, {' or '.join(targets)}")
    return edited.predicts(*targets)


def known_margin(result: Result, answer: str) -> float:
    if (margin := result.margin(answer)) is None:
        raise NotTested(f"the margin of {answer} is unknown")
    return margin


def favours(better: Result, worse: Result, answer: str, rule: str) -> Outcome:
    """Whether the answer's margin is larger in `better` than in `worse`."""
    ours, rivals = known_margin(better, answer), known_margin(worse, answer)
    observed = f"the margin of {answer} is {ours:.4g}, and had to be over {rivals:.4g}"
    return replace(exceeds(ours, rivals, rule), observed=observed, log_margin=True)
