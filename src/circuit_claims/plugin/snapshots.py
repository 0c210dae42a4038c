"""Snapshots of each member's predictions and activations: syrupy's JSON, compared with a tolerance."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from syrupy.data import SnapshotCollections
from syrupy.extensions.json import JSONSnapshotExtension

from circuit_claims.errors import ClaimsError, Unavailable
from circuit_claims.files import SUITE, explained, slug, write
from circuit_claims.lab.drift import TOLERANCES, differences, outline
from circuit_claims.lab.lab import Lab
from circuit_claims.swap.trial import trial


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    tolerance = max(TOLERANCES[old["dtype"]], TOLERANCES[new["dtype"]])
    if old["conditions"].keys() != new["conditions"].keys():
        return [f"the conditions went from {list(old['conditions'])} to {list(new['conditions'])}"]
    pairs = ((name, before, new["conditions"][name]) for name, before in old["conditions"].items())
    return [f"{name}: {change}" for name, a, b in pairs for change in differences(a, b, tolerance)]


class ToleranceExtension(JSONSnapshotExtension):
    """A snapshot's name is its path. None is ever found unused, so none is ever deleted."""

    write_immediately = False
    withheld = False

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        return not _changes(json.loads(snapshot_data), json.loads(serialized_data))

    def serialize(self, data: Any, **_: Any) -> str:
        rows = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in data["conditions"].items())
        head = json.dumps({key: value for key, value in data.items() if key != "conditions"})[:-1]
        return head + ', "conditions": {\n' + ",\n".join(rows) + "\n}}\n"

    @classmethod
    def get_location(cls, *, test_location: Any, index: Any) -> str:
        return str(index)

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        return SnapshotCollections()

    @classmethod
    def write_snapshot(cls, *, snapshot_location: str, snapshots: Any, **_: Any) -> None:
        if not cls.withheld:
            write(Path(snapshot_location), snapshots[-1][0])


class _Guard:
    """Updates are written at the end, and only by a run in which nothing failed."""

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        ToleranceExtension.withheld = bool(exitstatus or session.testsfailed)
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if ToleranceExtension.withheld:
            terminalreporter.line("The run failed, so no snapshot was written after all.")


def compare(request: pytest.FixtureRequest, lab: Lab, member: str) -> None:
    file, option = lab.job.subject_file, request.config.option
    if file is None or lab.subject.base:
        raise Unavailable("snapshots belong to the subject's own model, not to --model")
    built_in = file.parent == SUITE / "fixtures"
    # Not __snapshots__ beside a user's file: syrupy would take them for the unused ones of tests nearby.
    folder = SUITE / "tests_gpu" / "__snapshots__" / file.stem if built_in else file.with_suffix(".snapshots")
    path = folder / slug(lab.study.name) / f"{slug(member)}.json"
    if option.update_snapshots or option.update_new_snapshots_only:
        if built_in and SUITE.name == "_suite":
            raise ClaimsError(
                "an installed subject's snapshots are read-only: copy its file, and pass the copy"
            )
        if not request.config.pluginmanager.has_plugin(__name__):
            request.config.pluginmanager.register(_Guard(), __name__)
    elif not path.exists():
        raise Unavailable(f"{lab.subject.name} has no snapshots: --snapshot-update takes them")
    own = lab.study.members[member]
    asked = [("negate", group) for group in lab.study.groups]
    asked += [(kind, group) for kind in ("swap", "zero-swap") for group in lab.study.groups if group != own]
    measured = [trial(lab, member).measurement, *(trial(lab, member, *pair).measurement for pair in asked)]
    new = {"format": 1, "dtype": lab.subject.dtype, "conditions": {m.condition: outline(m) for m in measured}}
    snapshot = request.getfixturevalue("snapshot")
    if snapshot(name=str(path), extension_class=ToleranceExtension) != new:
        with explained(path):
            try:
                changes = _changes(json.loads(path.read_text(encoding="utf-8")), new)
            except (KeyError, TypeError):
                raise ValueError("this is not a snapshot: delete it, and take it again") from None
        pytest.fail("\n  ".join([f"{member} differs from its snapshot:", *changes]), pytrace=False)
