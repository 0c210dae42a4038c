"""The paper's circuit: other heads stand in for the name movers, and 26 heads do the task alone."""

import pytest

from circuit_claims import exceeds, require

from . import experiments
from .experiments import EVERY_HEAD, heads
from .rules import estimate, is_positive, share_replicates

pytestmark = pytest.mark.claim(finding="ioi", subject="gpt2", origin="source", features=False)


@pytest.mark.claim("backup")
def test_other_heads_take_over(lab, study, check):
    """With the name movers knocked out, the logit difference drops by only 5%, give or take ten points."""
    experiments.require_the_task(lab)
    movers = [EVERY_HEAD.index(head) for head in heads(study, "name movers")]
    direct = (
        experiments.direct_effects(lab)[:, movers].sum(1).mean() / experiments.clean(lab, "head_map").mean()
    )
    writes = exceeds(direct, 0.5, "they write most of it", f"they write {direct:.0%} of the logit difference")
    require(writes, "there is little for other heads to take over")
    before, after = experiments.clean(lab, "knockouts"), experiments.without_name_movers(lab)
    drop = estimate(after, before, of=lambda after, before: 1 - after / before)
    check(share_replicates(drop, study.settings["published"]["drop_with_name_movers_knocked_out"]))


@pytest.mark.claim("faithfulness")
def test_the_circuit_does_the_task_alone(lab, study, check):
    """With every other head knocked out, the 26 heads keep 87% of the logit difference, give or take ten points."""
    experiments.require_the_task(lab)
    [alone] = experiments.with_only(lab, [experiments.circuit(study)], "knockouts")
    kept = estimate(alone, experiments.clean(lab, "knockouts"), of=lambda alone, whole: alone / whole)
    check(share_replicates(kept, study.settings["published"]["circuit_faithfulness"]))


@pytest.mark.claim("beats-random-circuits", origin="control")
def test_random_circuits_do_not(lab, study, check):
    """The circuit keeps more of the logit difference than any of ten random ones of its size."""
    experiments.require_the_task(lab)
    circuits = [experiments.circuit(study), *experiments.random_circuits(study)]
    real, *drawn = experiments.with_only(lab, circuits, "random_circuits")
    whole = experiments.clean(lab, "random_circuits")
    shares = sorted(each.mean() / whole.mean() for each in drawn)
    observed = (
        f"it keeps {real.mean() / whole.mean():.0%}, and random ones {shares[0]:.0%} to {shares[-1]:.0%}"
    )
    gap = estimate(real, whole, *drawn, of=lambda real, whole, *drawn: (real - max(drawn)) / whole)
    check(is_positive(gap, "it keeps more than the best random circuit", observed))
