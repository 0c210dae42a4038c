"""The pytest plugin. It loads in every run of its environment, so this part only waits for a claim test."""

import inspect
from typing import Any

import pytest

from circuit_claims.spec.options import OPTIONS

UPDATE = "circuit_claims_update"
"""The attribute of a test report in which a worker sends its results to xdist's controller."""
REPEAT = "circuit_claims_repeat"
"""Set on the report of an error that has been shown already. It still fails the run."""


def add_options(parser: pytest.Parser, prefix: str) -> None:
    group = parser.getgroup("circuit-claims")
    for name, settings in OPTIONS.items():
        group.addoption(f"--{prefix}{name}", dest=f"claims_{name.replace('-', '_')}", **settings)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser, "claims-")
    parser.getgroup("circuit-claims").addoption(
        "--claims-suite", action="store_true", help="collect the built-in claim tests"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "claim(id): a finding, judged by circuit-claims's `check` fixture")
    config.pluginmanager.register(_Waiting(config))
    if config.option.claims_suite:
        from circuit_claims.files import SUITE

        named = config.args if config.args_source == config.ArgsSource.ARGS else []
        config.args = [str(SUITE / "tests_gpu"), *named]


class _Waiting:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """A worker cannot show a mistake in a study or subject clearly, so xdist's controller looks first."""
        option = self.config.option
        if getattr(option, "tx", None) and (option.claims_study or option.claims_subject):
            from circuit_claims.plugin.collection import check_options

            check_options(self.config)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self, obj: object) -> Any:
        if not is_claim(obj):
            return (yield)
        from circuit_claims.plugin.collection import Collection

        collection = Collection.of(self.config)
        items = yield
        collection.plan(items if isinstance(items, list) else [])
        return items

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("not tested", "-", "NOT TESTED") if getattr(report, REPEAT, False) else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, UPDATE) and not hasattr(self.config, "workerinput"):
            from circuit_claims.plugin.recorder import Recorder, Update

            Recorder.of(self.config).apply(Update.model_validate_json(getattr(report, UPDATE)))


def is_claim(obj: object) -> bool:
    """Another project may have a `claim` marker of its own, so the test must also ask for our judgement."""
    if not inspect.isroutine(obj) or not isinstance(marks := getattr(obj, "pytestmark", None), list):
        return False
    marked = any(getattr(mark, "name", None) == "claim" for mark in marks)
    return marked and not {"check", "matches_snapshot"}.isdisjoint(inspect.signature(obj).parameters)
