"""The fixtures of claim tests. They are registered once a claim test is collected, and not before."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from circuit_claims.errors import ClaimsError
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome
from circuit_claims.plugin.collection import Spec
from circuit_claims.plugin.runner import Runner
from circuit_claims.record.jobs import Job
from circuit_claims.swap.study import Study
from circuit_claims.swap.trial import Side, Trial, side, trial

Case = tuple[Job, Spec]


@pytest.fixture(scope="session")
def claim_runner(pytestconfig: pytest.Config) -> Any:
    """Holds the loaded model and every measurement for the whole session."""
    return pytestconfig.pluginmanager.get_plugin(Runner.__module__)


@pytest.fixture
def claim_case(request: pytest.FixtureRequest) -> Any:
    if not hasattr(request, "param"):
        raise ClaimsError("circuit-claims's fixtures need @pytest.mark.claim(ID) and `check` on the test")
    return request.param


@pytest.fixture
def check(
    request: pytest.FixtureRequest, claim_runner: Runner, claim_case: Case
) -> Callable[[Outcome], None]:
    """Records the case's outcome, and raises Refuted unless it holds."""
    return partial(claim_runner.check, request.node)


@pytest.fixture
def lab(claim_runner: Runner, claim_case: Case) -> Lab:
    """Measures anything on this case's subject."""
    return claim_runner.lab(claim_case[0])


@pytest.fixture
def study(lab: Lab) -> Study:
    return lab.study


@pytest.fixture
def member(claim_case: Case) -> str | None:
    return claim_case[1].member


@pytest.fixture
def other(lab: Lab, claim_case: Case) -> Side:
    """A group that is not the member's own."""
    return side(lab, claim_case[1].other or "")


@pytest.fixture
def variant(claim_case: Case) -> str | None:
    """The third part of a case that `each` made, such as a template's name."""
    return claim_case[1].variant


@pytest.fixture
def baseline(lab: Lab, member: str) -> Trial:
    """The member's prompt, unedited."""
    return trial(lab, member)


@pytest.fixture
def negated(lab: Lab, member: str, baseline: Trial) -> Trial:
    """With the member's own supernode negated."""
    return trial(lab, member, "negate", baseline.own.name)


@pytest.fixture
def other_negated(lab: Lab, member: str, other: Side) -> Trial:
    """With the other group's supernode negated."""
    return trial(lab, member, "negate", other.name)


@pytest.fixture
def swap(lab: Lab, member: str, other: Side) -> Trial:
    """With its own supernode negated, and the other's injected."""
    return trial(lab, member, "swap", other.name)


@pytest.fixture
def zero_swap(lab: Lab, member: str, other: Side) -> Trial:
    """With its own supernode set to zero, and the other's injected."""
    return trial(lab, member, "zero-swap", other.name)


@pytest.fixture
def matches_snapshot(request: pytest.FixtureRequest, lab: Lab, member: str) -> Callable[[], None]:
    """Compares the member's predictions and activations, in each of the post's conditions, with a snapshot."""
    from circuit_claims.plugin.snapshots import compare

    return partial(compare, request, lab, member)
