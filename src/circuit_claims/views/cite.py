"""A record as one accurate sentence for each run, and as BibTeX."""

from typing import Any

from circuit_claims.record.schema import Provenance, Record, Run
from circuit_claims.views import words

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
    source: dict[str, Any] = p.replay_of or {}
    if run.replayed:
        origin = f"record sha256:{str(source['digest'])[:16]}" if "digest" in source else "published figures"
        return f"replayed from {origin}, with no model run"
    if not p.engine:
        return "with nothing measured"
    parity = run.claim("engine-parity")
    if p.engine == "circuit-tracer":
        checked = ""
    elif parity and parity.verdict != "not-tested":
        checked = f" ({'which matched' if parity.verdict == 'holds' else 'which DID NOT match'} circuit-tracer on these weights)"
    else:
        checked = " (not compared with circuit-tracer on these weights)"
    return f"measured on {_model(p)} in {p.dtype} on {p.device} with the {p.engine} engine{checked}"


def _model(provenance: Provenance) -> str:
    model = provenance.model or {}
    return "@".join(filter(None, [str(model.get("name")), str(model.get("revision") or "")[:12]]))


def _findings(run: Run) -> str:
    parts = []
    names = {
        "post": "the study's claims",
        "ours": "the added controls",
        "user": "the user's claims",
        "setup": "set-up checks",
    }
    for origin, name in names.items():
        claims = [claim for claim in run.claims if claim.origin == origin]
        held = [claim for claim in claims if claim.verdict == "holds"]
        if not claims or (origin == "setup" and len(held) == len(claims)):
            continue
        refuted = [
            f"{c.id} {words.tally(c).split()[1].rstrip(',')}" for c in claims if c.verdict == "refuted"
        ]
        untested = [claim.id for claim in claims if claim.verdict == "not-tested"]
        for claim in (claim for claim in claims if claim.verdict != "not-tested"):
            if count := sum(case.holds is None for case in claim.cases):
                untested.append(f"{count} of {len(claim.cases)} cases of {claim.id}")
        lists = [
            f"{label}: {', '.join(ids)}"
            for label, ids in (("refuted", refuted), ("not tested", untested))
            if ids
        ]
        parts.append(
            f"{len(held)} of {len(claims)} of {name} held" + (f" ({'; '.join(lists)})" if lists else "")
        )
    return ", and ".join(parts)


def sentence(record: Record, run: Run, digest: str) -> str:
    source = run.resolved_study.source if any(claim.origin == "post" for claim in run.claims) else None
    study = f"the {run.study} study" + (f" of {source}" if source else "")
    note = f" [{run.resolved_subject.note}]" if run.resolved_subject.note else ""
    status = "" if record.status == "complete" else f"; status: {record.status}"
    return words.printable(
        f"For {study}, on the subject {run.subject}{note}, {_how(run)}, {_findings(run)} "
        f"(circuit-claims {run.provenance.versions.get('circuit-claims')}, record sha256:{digest}{status})."
    )


def citation(record: Record) -> str:
    digest = record.digest()
    sentences = [sentence(record, run, digest) for run in record.runs]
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
