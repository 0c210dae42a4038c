"""Guesses how a text goes on from how it went before, so that one pass can confirm several tokens.

This is known as prompt lookup decoding. A guess is kept only if the model would have chosen it anyway.
"""

from itertools import cycle, islice

from circuit_claims.models.tokens import Ids

_LONGEST_MATCH = 4
_GUESSES_A_MATCHED_TOKEN = 2
"""The more of the ending has come before, the likelier it is to go on in the same way."""


def guess(tokens: Ids, most: int) -> Ids:
    """What followed the latest earlier occurrence of the longest ending that has one. It may be nothing."""
    if most < 1:
        return ()
    text = "".join(map(chr, tokens))  # a character for each token, so that `rfind` can search them
    for length in range(min(_LONGEST_MATCH, len(text)), 0, -1):
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            loop = cycle(tokens[start + length :])
            return tuple(islice(loop, min(most, _GUESSES_A_MATCHED_TOKEN * length)))
    return ()
