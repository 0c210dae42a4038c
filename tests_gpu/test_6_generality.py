"""Ours, not the post's: does the finding hold on other prompts, and is it about the group or only its answer?"""

import pytest

from circuit_claims import every
from circuit_claims.swap.controls import drawn, generality
from circuit_claims.swap.protocol import has_few_groups
from circuit_claims.swap.trial import becomes, selective

pytestmark = [pytest.mark.gpu, pytest.mark.beyond]
claim = pytest.mark.claim.with_args(needs=has_few_groups)


@claim("held-out-selective", each=generality.held_out_pairs)
def test_selective_on_held_out_members(lab, member, other, check):
    """A supernode is silent on the other group's held-out members."""
    check(selective(lab, generality.clean(lab, member), other.name))


@claim("held-out-swap", each=generality.held_out_pairs)
def test_swap_on_held_out_members(lab, member, other, check):
    """The swap works on members that neither the post nor `discover` looked at."""
    check(becomes(generality.clean(lab, member), generality.held_out_swap(lab, member, other), other.answer))


@claim("other-templates", each=lambda study: [(None, None, name) for name in study.templates])
def test_swap_on_other_templates(lab, variant, check):
    """The swap works on every member when the question is put another way."""
    outcomes = generality.swaps_on(lab, f"template:{variant}")
    check(every(list(outcomes.values()), list(outcomes), "every swap gives the injected answer"))


@claim("drawn-prompts", needs=lambda job: has_few_groups(job) and job.study.variation)
def test_selective_on_drawn_prompts(lab, check):
    """The supernodes stay selective on prompts with other examples, orders and separators."""
    check(drawn.stays_selective(lab))


@claim("other-attributes", each=lambda study: [(None, None, name) for name in study.attributes])
def test_swap_steers_other_attributes(lab, variant, check):
    """The same swap changes other facts about the group, as a feature for the group itself would."""
    outcomes = generality.swaps_on(lab, f"attribute:{variant}")
    check(every(list(outcomes.values()), list(outcomes), f"every swap gives the injected {variant}"))


@claim("neighbours", each=generality.neighbour_pairs)
def test_silent_on_neighbours(lab, member, other, check):
    """A supernode is silent on neighbours of its group, as a feature for the group itself would be."""
    check(selective(lab, generality.clean(lab, member), other.name))


@claim(
    "end-to-end", needs=lambda job: job.options.reference and job.study.headline and job.subject.transcoders
)
def test_supernode_lies_on_the_path_to_the_answer(lab, check):
    """In circuit-tracer's attribution graph, the headline's supernode carries its member to the answer."""
    check(generality.lies_on_the_path(lab))
