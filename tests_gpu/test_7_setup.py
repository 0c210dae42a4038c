"""Checks of the set-up, which make no claim about the model: weights, engine and snapshots."""

import pytest

from circuit_claims.swap.controls import agreement
from circuit_claims.swap.protocol import has_few_groups

pytestmark = pytest.mark.gpu
claim = pytest.mark.claim.with_args(origin="setup")


def is_the_posts_own(job):
    return job.subject.compare_with and job.study.name == "currency"


@claim("authors-transcoders", needs=is_the_posts_own)
def test_transcoders_are_the_authors(lab, check):
    """The transcoder files are, byte for byte, those that the author used."""
    check(agreement.same_transcoders(lab))


@claim("matches-author", needs=is_the_posts_own)
def test_numbers_match_the_authors(lab, member, check):
    """The live predictions and activations match the author's printed figures, up to bfloat16 rounding."""
    check(agreement.matches_author(lab, member))


@claim("snapshot", needs=has_few_groups)
def test_snapshot(member, matches_snapshot):
    matches_snapshot()


@claim(
    "engine-parity",
    needs=lambda job: job.subject.transcoders and (job.options.reference or job.options.engine != "fast"),
)
def test_engine_parity(lab, check):
    """On these weights, the fast engine and circuit-tracer give the same numbers."""
    check(agreement.engines_agree(lab))
