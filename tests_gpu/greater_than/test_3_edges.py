"""Edge attribution: 200 of GPT-2's 32,491 edges, chosen by their gradients, do most of the task.

The notebook scores edges and runs them on the same rows. Its figures are about just those, so they have no interval.
"""

import pytest

from circuit_claims import exceeds, matches_printed, ratio

from .edges import attribution, beats_random_edges, kept, top, wiring
from .experiments import whole_model
from .sentences import ours, ours_to_score_edges, the_notebooks

pytestmark = pytest.mark.claim(finding="greater-than", subject="gpt2", origin="source", features=False)
CHANCE = "Is it more than chance?"


def kept_on_the_rows(lab, steps):
    rows = the_notebooks(lab)
    return kept(lab, top(lab, rows, steps), rows)


@pytest.mark.claim("edges-suffice", where="EAP-IG's greater_than.ipynb", new_prompts=True)
def test_the_top_edges_do_the_task_on_new_sentences(lab, check):
    """Chosen as in the EAP-IG notebook, 200 edges keep over 75% of the probability difference on unseen sentences."""
    whole, scored_on = whole_model(lab), ours_to_score_edges(lab)
    share = ratio(kept(lab, top(lab, scored_on, 5), ours(lab)), whole)
    check(
        exceeds(share, 0.75, "they keep over three quarters").showing(wiring(attribution(lab, scored_on, 5)))
    )


@pytest.mark.claim("beats-random-edges", origin="control", question=CHANCE)
def test_random_edges_do_not(lab, study, check):
    """On new sentences, the top 200 edges keep more than 200 random ones, even from among the same nodes."""
    whole_model(lab)
    sentences = ours(lab)[:: study.settings["random_circuits"]["one_sentence_in"]]
    check(beats_random_edges(lab, attribution(lab, ours_to_score_edges(lab), 5), sentences))


@pytest.mark.claim("rows-one-step", where="EAP-IG's greater_than.ipynb")
def test_plain_gradients(lab, study, check):
    """On the notebook's rows, the top 200 edges by plain gradients keep its probability difference of 0.656."""
    found = kept_on_the_rows(lab, steps=1).mean()
    check(matches_printed(found, study.settings["notebook"]["one_step"], "the notebook"))


@pytest.mark.claim("rows-five-steps", where="EAP-IG's greater_than.ipynb")
def test_integrated_gradients(lab, study, check):
    """On the notebook's rows, the top 200 edges by five steps of integrated gradients keep its 0.745."""
    found = kept_on_the_rows(lab, steps=5).mean()
    check(matches_printed(found, study.settings["notebook"]["five_steps"], "the notebook"))


@pytest.mark.claim("rows-connected-edges", origin="control", question="Can 200 edges keep more?")
def test_connected_edges_that_help(lab, study, check):
    """On the notebook's rows, 200 connected edges, ranked by signed score, keep a probability difference over 0.78.

    This is not the notebook's method, which ranks by size and is left with 150 connected edges.
    """
    rows = the_notebooks(lab)
    circuit = attribution(lab, rows, 5).top(study.settings["edges"], signed=True, connected=True)
    found = kept(lab, circuit, rows).mean()
    check(
        exceeds(found, study.settings["aim"], "they reach our aim", relative=True).showing(
            value=found, connected=len(circuit)
        )
    )


@pytest.mark.claim("rows-beat-random-edges", origin="control", question=CHANCE)
def test_random_edges_do_not_on_the_rows(lab, study, check):
    """On the notebook's rows, the top 200 edges keep more than 200 random ones, even from among the same nodes."""
    rows, one_in = the_notebooks(lab), study.settings["random_circuits"]["one_row_in"]
    check(beats_random_edges(lab, attribution(lab, rows, 5), rows[::one_in]))
