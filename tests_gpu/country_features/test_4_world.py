"""Many groups at once: the post's closing remark, and our own measure of how far the swap generalises."""

import pytest

from circuit_claims.swap.controls import reviewer, targets, world

pytestmark = pytest.mark.claim(finding="swap", origin="source")


@pytest.mark.claim("rare-groups-fail", needs=lambda job: job.study.representation)
def test_injection_fails_for_rare_groups(lab, check):
    """Injection works less often for groups that are less well represented."""
    check(targets.success_rises_with_representation(lab))


@pytest.mark.claim(
    "swap-rate", question=reviewer.ROBUST, origin="control", needs=lambda job: not job.study.is_small
)
def test_most_swaps_work(lab, check):
    """Of members whose baseline is right, more than 80% of swaps give the injected answer."""
    check(world.swap_rate_reaches(lab, 0.8))
