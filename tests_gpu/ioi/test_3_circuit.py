"""The paper's circuit: other heads stand in for the name movers, and 26 heads do the task alone."""

import numpy as np
import pytest

from circuit_claims import exceeds, ratio, require

from . import experiments
from .experiments import EVERY_HEAD, heads
from .rules import all_positive, share_replicates
from .sentences import are_ours, ours

pytestmark = pytest.mark.claim(finding="ioi", subject="gpt2", origin="source", features=False)
MECHANISM = "Does the mechanism hold, whatever its size?"


def drop_without_name_movers(lab, study):
    """As a share of the logit difference; and the share of it that the name movers write directly."""
    experiments.require_the_task(lab, ours(study))
    movers = [EVERY_HEAD.index(head) for head in heads(study, "name movers")]
    direct = (
        experiments.direct_effects(lab, ours(study))[:, movers].sum(1).mean()
        / experiments.clean(lab, ours(study), "head_map").mean()
    )
    observed = f"they write {direct:.0%} of the logit difference"
    writes = exceeds(direct, 0.5, "they write most of it", observed, relative=True)
    require(writes, "there is little for other heads to take over")
    before, after = (
        experiments.clean(lab, ours(study), "knockouts"),
        experiments.without_name_movers(lab, ours(study)),
    )
    return ratio(before - after, before), direct


def kept_by_the_circuit(lab, study):
    experiments.require_the_task(lab, ours(study))
    [alone] = experiments.with_only(lab, ours(study), [experiments.circuit(study)], "knockouts")
    return ratio(alone, experiments.clean(lab, ours(study), "knockouts"))


@pytest.mark.claim("heads-take-over", origin="control", question=MECHANISM)
def test_other_heads_take_over(lab, study, check):
    """With the name movers knocked out, other heads make up for over three quarters of what they wrote."""
    drop, direct = drop_without_name_movers(lab, study)
    # Half would be too little to ask: about that much is made up even with the backup heads knocked out too.
    check(exceeds(direct / 4, drop, "the drop is under a quarter of the name movers' direct effect"))


@pytest.mark.claim("backup", where="section 3.4", new_prompts=are_ours)
def test_the_size_of_the_drop(lab, study, check):
    """With the name movers knocked out, the logit difference drops by only 5%."""
    drop, _ = drop_without_name_movers(lab, study)
    check(share_replicates(study, drop, study.settings["published"]["drop_with_name_movers_knocked_out"]))


@pytest.mark.claim("circuit-does-most", origin="control", question=MECHANISM)
def test_the_circuit_does_the_task_alone(lab, study, check):
    """With every other head knocked out, the 26 heads keep more than half of the logit difference."""
    check(exceeds(kept_by_the_circuit(lab, study), 0.5, "it keeps more than half"))


@pytest.mark.claim("faithfulness", where="section 4", new_prompts=are_ours)
def test_how_much_the_circuit_keeps(lab, study, check):
    """With every other head knocked out, the 26 heads keep 87% of the logit difference."""
    published = study.settings["published"]["circuit_faithfulness"]
    check(share_replicates(study, kept_by_the_circuit(lab, study), published))


@pytest.mark.claim("beats-random-circuits", origin="control", question="Is it more than chance?")
def test_random_circuits_do_not(lab, study, check):
    """The circuit keeps more of the logit difference than any of ten random ones of its size."""
    experiments.require_the_task(lab, ours(study))
    circuits = [experiments.circuit(study), *experiments.random_circuits(study)]
    real, *drawn = experiments.with_only(lab, ours(study), circuits, "random_circuits")
    whole = experiments.clean(lab, ours(study), "random_circuits")
    shares = sorted(each.mean() / whole.mean() for each in drawn)
    observed = (
        f"it keeps {real.mean() / whole.mean():.0%}, and random ones {shares[0]:.0%} to {shares[-1]:.0%}"
    )
    check(all_positive((real - np.array(drawn)).T, "it keeps more than each random circuit", observed))
