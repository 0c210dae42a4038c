"""A record as one accurate sentence for each run, and as BibTeX."""

from pydantic import JsonValue

from circuit_claims.record.schema import Origin, Record, Run
from circuit_claims.views import words

_CLAIMS: dict[Origin, str] = {
    "source": "the study's claims",
    "control": "the added controls",
    "user": "the user's claims",
    "setup": "the set-up checks",
}
_PARITY = {
    "holds": "which matched circuit-tracer on these weights",
    "refuted": "which DID NOT match circuit-tracer on these weights",
    "not-tested": "not compared with circuit-tracer on these weights",
}
_TEX = {c: "\\" + c for c in "&%$#_"} | {
    "\\": r"\textbackslash{}",
    "{": r"\textbraceleft{}",
    "}": r"\textbraceright{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "@": "{@}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': "''",
}


def _how(run: Run) -> str:
    p = run.provenance
    source = p.replay_of or {}
    if run.replayed:
        origin = f"record sha256:{str(source['digest'])[:16]}" if "digest" in source else "published figures"
        return f"replayed from {origin}, with no model run"
    if not p.engine:
        return "with nothing measured"
    parity = run.claim("engine-parity")
    checked = (
        "" if p.engine == "circuit-tracer" else f" ({_PARITY[parity.verdict if parity else 'not-tested']})"
    )
    return f"measured on {_model(p.model)} in {p.dtype} on {p.device} with the {p.engine} engine{checked}"


def _model(identity: JsonValue) -> str:
    if not isinstance(identity, dict):
        return "an unnamed model"
    name = "@".join(filter(None, [str(identity.get("name")), str(identity.get("revision") or "")[:12]]))
    return f"{name} (an adapter of {_model(identity['base'])})" if "base" in identity else name


def _findings(run: Run, origin: Origin) -> str | None:
    """How many claims were tested and held, then each one that did not simply hold."""
    claims = [claim for claim in run.claims if claim.origin == origin]
    held = [claim for claim in claims if claim.verdict == "holds"]
    undecided = [claim.id for claim in claims if words.qualifiers(claim, run) == [words.INCONCLUSIVE]]
    tested = [claim for claim in claims if claim.verdict != "not-tested" or claim.id in undecided]
    qualified = [claim for claim in claims if claim.verdict == "refuted" or words.qualifiers(claim, run)]
    if not claims or (origin == "setup" and len(held) == len(claims) and not qualified):
        return None
    notes = [
        f"{claim.id} {'' if claim in held else 'was '}{words.tally(claim, run)}"
        for claim in qualified
        if claim.id not in undecided
    ]
    untested = [claim.id for claim in claims if claim not in tested and claim not in qualified]
    for state, ids in ((words.INCONCLUSIVE, undecided), ("not tested", untested)):
        notes += [f"{state}: {', '.join(ids)}"] if ids else []
    counts = f"{len(held)} of {len(claims)} of {_CLAIMS[origin]} held"
    if len(tested) < len(claims):
        were = "was" if len(tested) == 1 else "were"
        counts = f"{len(tested)} of {len(claims)} of {_CLAIMS[origin]} {were} tested and {len(held)} held"
    return f"{counts} [{'; '.join(notes)}]" if notes else counts


def sentence(record: Record, run: Run) -> str:
    study = f"the {run.study} study" + (f" of {run.source}" if run.source else "")
    note = f" [{run.resolved_subject.note}]" if run.resolved_subject.note else ""
    findings = ", and ".join(filter(None, (_findings(run, origin) for origin in _CLAIMS)))
    caveats = "".join(f"; {note}" for note in words.study_notes(run))
    version = run.provenance.versions.get("circuit-claims")
    status = "" if record.status == "complete" else f"; status: {record.status}"
    return words.printable(
        f"For {study}, on the subject {run.subject}{note}, {_how(run)}, {findings}{caveats} "
        f"(circuit-claims {version}, record sha256:{record.digest()}{status})."
    )


def citation(record: Record) -> str:
    digest = record.digest()
    sentences = [sentence(record, run) for run in record.runs]
    fields = {
        "author": "The circuit-claims authors",
        "title": "circuit-claims record: "
        + "; ".join(f"{run.study} on {run.subject}" for run in record.runs),
        "year": "".join(run.provenance.time[:4] for run in record.runs[:1]),
        "howpublished": f"Record sha256:{digest}",
        "note": " ".join(sentences),
    }
    escaped = {key: words.printable(text).translate(str.maketrans(_TEX)) for key, text in fields.items()}
    escaped["author"] = f"{{{escaped['author']}}}"
    body = "".join(f"  {key} = {{{text}}},\n" for key, text in escaped.items())
    return "\n\n".join([*sentences, f"@misc{{circuit-claims-{digest[:12]},\n{body}}}"])
