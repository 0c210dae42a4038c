"""Guesses how a text goes on, so that one pass can do the work of several. No result depends on a wrong guess."""

from collections.abc import Sequence
from itertools import cycle, islice

from circuit_claims.engine.plan.runs import Runs
from circuit_claims.engine.readout.answers import Query, Reader
from circuit_claims.models.tokens import Ids
from circuit_claims.spec.request import Request

CHEAP_ROWS = 24
"""A pass of so few rows spends much of its time on reading the weights. Guesses may fill it up to this."""
_LONGEST_MATCH = 4
_GUESSES_A_MATCHED_TOKEN = 2
"""The more of the ending has come before, the likelier it is to go on in the same way."""


def guess(tokens: Ids, most: int) -> Ids:
    """What followed the latest earlier occurrence of the longest ending that has one. It may be nothing.

    This is known as prompt lookup decoding.
    """
    if most < 1:
        return ()
    text = "".join(map(chr, tokens))  # a character for each token, so that `rfind` can search them
    for length in range(min(_LONGEST_MATCH, len(text)), 0, -1):
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            loop = cycle(tokens[start + length :])
            return tuple(islice(loop, min(most, _GUESSES_A_MATCHED_TOKEN * length)))
    return ()


def guess_answers(reader: Reader, requests: Sequence[Request], runs: Runs, positions: float) -> list[Query]:
    """What will be asked if the model gives one of the answers. Nothing, unless all of it is cheap.

    Nor with a lasting edit, which must not seem to have acted because of a wrong guess.
    """
    every = (
        Query(number, tokens, ())
        for number, request in enumerate(requests)
        for tokens in reader.candidates(request.prompt, request.answers).beginnings()
    )
    guessed = list(islice(every, CHEAP_ROWS))
    is_cheap = 2 * len(guessed) <= CHEAP_ROWS  # an edited token has a row for its clean original too
    fits = runs.lengths().max() + max((len(query.tokens) for query in guessed), default=0) <= positions
    return guessed if is_cheap and fits and not runs.edits["lasting"].any() else []
