"""What a reader needs in order to trust and repeat a run. It holds no token, user name or home path."""

import json
import platform
import shlex
import subprocess
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from circuit_claims.files import SUITE, sha256
from circuit_claims.record.jobs import Job, Options
from circuit_claims.record.schema import Provenance
from circuit_claims.spec.subject import shareable
from circuit_claims.swap.protocol import SEED

_PACKAGES = ("circuit-claims", "torch", "transformers", "circuit-tracer", "nnsight", "hypothesis", "pytest")


def provenance(job: Job, tests: set[Path], selection: list[str]) -> Provenance:
    """The part that is known before anything runs. `selection` is pytest's -k and -m."""
    own = sorted(shareable(str(test)) for test in tests if not test.is_relative_to(SUITE / "tests_gpu"))
    replay_of = None
    if job.stored:
        replay_of = {"digest": job.stored_digest, "provenance": job.stored.provenance.model_dump(mode="json")}
    return Provenance(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command(job.options, selection, own),
        study_sha256=sha256(job.study.model_dump_json(exclude_defaults=True)),
        subject_sha256=sha256(job.subject.located(shareable).model_dump_json(exclude_defaults=True)),
        tests_sha256={shareable(str(test)): sha256(test) for test in sorted(tests)},
        seed=SEED,
        replay_of=replay_of,
        **_software(),
    )


def command(options: Options, selection: list[str], own_tests: list[str]) -> str:
    """Through `verify` for the suite's claims, and through pytest for a user's own."""
    words, prefix = (
        (["pytest", *own_tests], "--claims-") if own_tests else (["circuit-claims", "verify"], "--")
    )
    for name, value in vars(options).items():
        if value != getattr(Options(), name):
            flag = prefix + name.replace("_", "-")
            values = value if isinstance(value, tuple) else [value]
            words += [flag if v is True else f"{flag}={shareable(v)}" for v in values]
    return shlex.join(words + selection)


@cache
def _software() -> dict[str, Any]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {name: package.version for name, package in found.items() if package}
    software: dict[str, Any] = {"versions": {"python": platform.python_version()} | versions}
    if tracer := found["circuit-tracer"]:
        forked = any("Caerii" in url for url in tracer.metadata.get_all("Project-URL") or [])
        build = "Caerii/circuit-tracer (PyPI)" if forked else "decoderesearch/circuit-tracer (upstream)"
        software["circuit_tracer_build"] = " at ".join(filter(None, [build, _installed_commit(tracer)]))
    if (SUITE / ".git").exists() and (commit := _git("rev-parse", "HEAD")):
        return software | {"commit": commit, "dirty": bool(_git("status", "--porcelain", "-uno"))}
    ours = found["circuit-claims"]
    return software | {"commit": _installed_commit(ours) if ours else None}


def _installed_commit(package: metadata.Distribution) -> str | None:
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", "-C", SUITE, *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
