"""Checks of the set-up: a live run against its snapshots, against circuit-tracer, and against the author."""

from circuit_claims.errors import ClaimsError, Unavailable, Unsupported
from circuit_claims.extras import installed
from circuit_claims.files import sha256
from circuit_claims.lab import drift
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome
from circuit_claims.lab.result import Result
from circuit_claims.record.jobs import Job
from circuit_claims.spec.options import Options
from circuit_claims.spec.request import Request
from circuit_claims.swap.experiment import BASELINE, Condition, Experiment, experiment, label
from circuit_claims.swap.trial import trial

PARITY = drift.TOLERANCES | {"float32": drift.Tolerance(1e-4, 1e-4)}


def conditions(lab: Lab, member: str) -> dict[str, Result]:
    """What a member's snapshot holds: the post's conditions, and any donor that has no snapshot of its own."""
    method = experiment(lab)
    study = method.study
    results: dict[str, Result] = {each.label: trial(lab, member, each) for each in method.conditions(member)}
    for group in study.others(member):
        if untested := [donor for donor in method.donors(group) if donor not in study.members]:
            measured = lab.measure(_clean(method, donor, group) for donor in untested)
            results |= {label("donor", donor): each for donor, each in zip(untested, measured, strict=True)}
    return results


def donors(lab: Lab, member: str) -> dict[str, dict[str, Result]]:
    """The baselines of the tested members from which this one's swaps take their activations."""
    method = experiment(lab)
    names = (donor for group in method.study.others(member) for donor in method.donors(group))
    return {name: {BASELINE.label: trial(lab, name)} for name in names if name in method.study.members}


def _clean(method: Experiment, member: str, group: str) -> Request:
    return method.request(member, "donor", (), group, watch=method.watch([group]))


def _parity_is_asked_for(options: Options) -> bool:
    return options.reference or options.engine != "fast"


def checks_parity(job: Job) -> bool:
    by_default = job.options.beyond and not job.replayed and installed("circuit-tracer")
    return bool(job.subject.transcoders) and (_parity_is_asked_for(job.options) or by_default)


def engines_agree(lab: Lab) -> Outcome:
    """On the post's conditions for one member of each of two groups, continuations included."""
    once = experiment(lab).placement.model_copy(update={"lasting": False})  # circuit-tracer has no other
    method, requests = experiment(lab).varied(edit=lab.subject.edit and once), []
    groups = list(method.study.groups)[:2]
    for own, other in (groups, groups[::-1]):
        member = method.study.groups[own].members[-1]
        for condition in (BASELINE, Condition("negate", own), Condition("swap", other)):
            watch = method.request(member, "", (), watch=method.watch(groups)).watch
            requests.append(method.under(member, condition).model_copy(update={"watch": watch}))
    requests.append(requests[-1].model_copy(update={"attention": "free", "condition": "free attention"}))
    requests += [_clean(method, method.donors(group)[0], group) for group in groups]

    def measure() -> dict[str, list[drift.Outline]]:
        loaded = lab.engines.loaded.name if lab.engines.loaded else "fast"
        outlines = {}
        try:
            for kind in sorted(["fast", "circuit-tracer"], key=lambda kind: kind != loaded):
                measurements = lab.engine(kind).measure(requests, lab.study.answers)
                outlines[kind] = [drift.outline(measurement) for measurement in measurements if measurement]
        except Unsupported as reason:
            raise (ClaimsError if _parity_is_asked_for(lab.options) else Unavailable)(*reason.args) from None
        return outlines

    measured = lab.derive("parity", measure)
    readings = zip(requests, measured["circuit-tracer"], measured["fast"], strict=False)
    pairs = {
        f"{request.member}, {request.condition}": drift.Pair(request, a, b) for request, a, b in readings
    }
    return drift.agree(pairs, PARITY[lab.subject.dtype], lab.thresholds)


def same_transcoders(lab: Lab) -> Outcome:
    expected = lab.authors.file.transcoder_sha256

    def digests() -> dict[str, str]:
        from circuit_claims.models.dictionary import Transcoders

        dictionary = lab.engine().dictionary
        if not (expected and isinstance(dictionary, Transcoders)):
            raise Unavailable("the author's figures name no transcoder files, or this subject has none")
        return {str(layer): sha256(dictionary.files.path(layer)) for layer in expected}

    found = lab.derive("transcoder-sha256", digests)
    wrong = [
        f"layer {layer} is another file" for layer, digest in expected.items() if found[str(layer)] != digest
    ]
    observed = "; ".join(wrong) or f"{len(expected)} files match"
    return Outcome(not wrong, "each layer's SHA-256 is the published one", None, observed)


def matches_author(lab: Lab, member: str) -> Outcome:
    printed = [each for each in experiment(lab).conditions(member) if each.kind != "zero-swap"]
    results = {each.label: trial(lab, member, each) for each in printed}
    return lab.matches_figures(results, [each[BASELINE.label] for each in donors(lab, member).values()])
