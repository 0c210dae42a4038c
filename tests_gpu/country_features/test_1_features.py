"""The post, first section: the model knows each city's currency, and has features for each country."""

import pytest

from circuit_claims.swap.rules import fires, on_neurons, selective

pytestmark = pytest.mark.claim(finding="swap", origin="source")


@pytest.mark.claim("baseline", features=False)
def test_baseline_gives_the_right_answer(baseline, check):
    """Unedited, the model's top prediction is the right answer."""
    check(baseline.is_right())


@pytest.mark.claim(
    "fires",
    wording=on_neurons("A group's supernode is over twice as strong on its own members as on the others."),
)
def test_supernode_fires_on_its_own_members(lab, baseline, check):
    """A group's supernode is active on its own members."""
    check(fires(lab, baseline))


@pytest.mark.claim(
    "selective",
    wording=on_neurons("A group's supernode has under half its usual strength on the other group's members."),
)
def test_supernode_is_selective(lab, baseline, other, check):
    """A group's supernode has zero activation on the other group's members."""
    check(selective(lab, baseline, other.name))
