"""The fixtures of claim tests: `lab`, `study`, `case`, `matches_snapshot`, and those of every finding.

pytest cannot hide a plugin's fixture from some tests. So in any other test, each stands aside for a fixture of the
same name, or is not found. A project's own fixtures come before ours anyway.
"""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from types import ModuleType

import pytest

from circuit_claims.plugin.declaration import witness
from circuit_claims.plugin.planned import PLANNED, Planned
from circuit_claims.plugin.runner import Runner
from circuit_claims.spec.finding import findings

Make = Callable[[pytest.FixtureRequest, Planned], object]


class Fixtures:
    def __init__(self, config: pytest.Config, runner: Runner) -> None:
        self.config, self.runner = config, runner
        self._registered: set[str] = set()

    def register_new(self) -> None:
        makers: dict[str, Make] = {
            "lab": lambda _, planned: self.runner.lab(planned.job),
            "study": lambda _, planned: planned.job.study,
            "case": lambda _, planned: planned.case,
            "matches_snapshot": self._matches_snapshot,
        }
        for finding in findings().values():
            makers |= {
                f.name: partial(self._of_the_finding, f.name)
                for f in finding.fixtures
                if f.name not in makers
            }
        if new := makers.keys() - self._registered:
            holder = ModuleType(f"{__name__}.{len(self._registered)}")
            for name in new:
                setattr(holder, name, _fixture(name, makers[name]))
                setattr(holder, witness(name), pytest.fixture(lambda: None, name=witness(name)))
            self._registered |= new
            self.config.pluginmanager.register(holder)

    def _of_the_finding(self, name: str, request: pytest.FixtureRequest, planned: Planned) -> object:
        finding = findings().get(planned.job.study.finding or "")
        for fixture in finding.fixtures if finding else ():
            if fixture.name == name:
                return fixture.make(self.runner.lab(planned.job), planned.case)
        raise pytest.FixtureLookupError(
            name, request, f"the study {planned.job.study.name} has no fixture {name!r}"
        )

    def _matches_snapshot(self, request: pytest.FixtureRequest, planned: Planned) -> object:
        from circuit_claims.plugin.snapshots import Snapshots

        return Snapshots(request, planned, self.runner).match


def _fixture(name: str, make: Make) -> object:
    def provide(request: pytest.FixtureRequest, **_: None) -> object:
        if planned := request.node.stash.get(PLANNED, None):
            return make(request, planned)
        try:
            return request.getfixturevalue(name)
        except pytest.FixtureLookupError as error:
            if error.argname == name:
                error.msg = (
                    f"fixture {name!r} not found: circuit-claims's is for tests marked @pytest.mark.claim(ID)"
                )
            raise

    provide.__doc__ = "For claim tests only: see circuit-claims's docs/your-own.md."
    parameters = [Parameter(each, Parameter.KEYWORD_ONLY) for each in ("request", witness(name))]
    setattr(provide, "__signature__", Signature(parameters))  # noqa: B010
    return pytest.fixture(provide, name=name)
