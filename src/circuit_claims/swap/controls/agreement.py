"""Holds a live run against circuit-tracer, and against the author's printed figures."""

from pathlib import Path
from typing import Any

from circuit_claims.errors import NotTested, Unavailable
from circuit_claims.files import SUITE, sha256
from circuit_claims.lab.drift import TOLERANCES, Tolerance, differences, outline
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome
from circuit_claims.lab.published import Published
from circuit_claims.spec.request import Measurement
from circuit_claims.swap.trial import trial

PARITY = TOLERANCES | {"float32": Tolerance(1e-4, 1e-4)}
AUTHOR = Tolerance(logprob=0.375, activation=0.05, floor=0.01)
"""Three bfloat16 steps of a logit; five percent of a supernode's largest activation, 4 to 9 steps."""


def _outcome(found: list[str], rule: str, agreed: str) -> Outcome:
    return Outcome(not found, rule, None, "; ".join(found[:3]) or agreed)


def engines_agree(lab: Lab) -> Outcome:
    """On the post's conditions for one member of each of two groups, continuations included."""

    def measure() -> dict[str, list[dict[str, Any]]]:
        groups = list(lab.study.groups)[:2]
        p, requests = lab.protocol, []
        for own, other in (groups, groups[::-1]):
            member = lab.study.groups[own].members[-1]
            requests += [
                p.baseline(member, own),
                p.post("negate", member, own, own),
                p.post("swap", member, own, other),
            ]
        requests.append(requests[-1].model_copy(update={"attention": "free"}))
        loaded_first = sorted(["circuit-tracer", "fast"], key=lambda kind: kind != lab.bench.kind)
        measured = {kind: lab.engine(kind).measure(requests) for kind in loaded_first}
        return {
            kind: [outline(m) for m in measurements if m] for kind, measurements in sorted(measured.items())
        }

    measured, tolerance = lab.derive("parity", measure), PARITY[lab.subject.dtype]
    pairs = list(zip(measured["circuit-tracer"], measured["fast"], strict=True))
    found = [difference for a, b in pairs for difference in differences(a, b, tolerance)]
    rule = f"log-probabilities, and activations as a share of their largest, agree within {tolerance[0]:g} and {tolerance[1]:g}"
    return _outcome(found if pairs else ["nothing was compared"], rule, f"{len(pairs)} requests agree")


def _published(lab: Lab) -> Published:
    """A record names the built-in figures relative to the suite."""
    return lab.once("author", lambda: Published(SUITE / Path(lab.subject.compare_with or "")))


def same_transcoders(lab: Lab) -> Outcome:
    expected = _published(lab).figures.transcoder_sha256

    def digests() -> dict[str, str]:
        dictionary: Any = lab.engine().dictionary
        return {str(layer): sha256(dictionary.files.path(layer)) for layer in expected}

    found = lab.derive("transcoder-sha256", digests)
    wrong = [
        f"layer {layer} is another file" for layer, digest in expected.items() if found[str(layer)] != digest
    ]
    return _outcome(wrong, "each layer's SHA-256 is the published one", f"{len(expected)} files match")


def matches_author(lab: Lab, member: str) -> Outcome:
    def thresholds() -> dict[str, list[float]]:
        dictionary: Any = lab.engine().dictionary
        return {
            g: [float(dictionary.threshold(at)[i]) for at, i in lab.supernode(g)] for g in lab.study.groups
        }

    own = lab.study.members[member]
    others = [group for group in lab.study.groups if group != own]
    asked = [("baseline", None), *(("negate", g) for g in lab.study.groups), *(("swap", g) for g in others)]
    limits, flipped = lab.derive("thresholds", thresholds), False
    for name in (*(d for g in others if (d := lab.protocol.donor(g)) in lab.study.members), member):
        printed, live = _pair(lab, trial(lab, name).measurement)
        flipped |= _forgive_thresholds(printed, live, limits)
    found = list(differences(printed, live, AUTHOR))
    # A feature that crossed its threshold, here or on the donor, changes the edit itself.
    for condition, group in () if flipped else asked[1:]:
        pair = _pair(lab, trial(lab, member, condition, group).measurement)
        found += [f"{condition}:{group}: {d}" for d in differences(*pair, AUTHOR)]
    if flipped and not found:
        raise Unavailable("the baseline agrees, but a feature at its threshold makes the edits differ")
    rule = f"log-probabilities agree within {AUTHOR.logprob}, and activations within {AUTHOR.activation:.0%}"
    return _outcome(found, rule, f"{len(asked)} conditions agree")


def _pair(lab: Lab, measurement: Measurement) -> tuple[dict[str, Any], dict[str, Any]]:
    printed = _published(lab).find(measurement)
    if printed is None:
        raise NotTested("the author ran another prompt, or other features")
    pair = outline(printed), outline(measurement)
    for each in pair:
        each["top"] = [[text.strip(), p] for text, p in each["top"]]
    return pair


def _forgive_thresholds(
    printed: dict[str, Any], live: dict[str, Any], limits: dict[str, list[float]]
) -> bool:
    """Where one run has zero and the other is barely over the threshold, makes them agree, and says so."""
    flipped = False
    for group, values in printed["activations"].items():
        found = live["activations"][group]
        allowed = AUTHOR.activation * max(*values, *found)
        for i, (a, b, threshold) in enumerate(zip(values, found, limits[group], strict=True)):
            if (a == 0) != (b == 0) and max(a, b) <= threshold + allowed:
                found[i], flipped = a, True
    return flipped
