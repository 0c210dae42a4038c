"""Sites' values, as they are and through the logit lens."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from circuit_claims.lab.describing import describe_edit
from circuit_claims.lab.display import REPLAYED, Cell, Part, Row, Rows, Shown, counted, quoted
from circuit_claims.lab.readings import Measure, Reading, reading
from circuit_claims.lab.source import Source
from circuit_claims.spec.readings import LensQuery, ReadQuery

_TOKENS_SHOWN, _ANSWERS_SHOWN = 5, 8


def _prepared(source: Source, query: ReadQuery | LensQuery) -> Measure:
    from circuit_claims.engine.methods import activations

    engine = source.opened()
    if not engine.is_loaded:
        engine.check(activations.requests_of(query))
        for sites in query.lists:
            activations.shape_of(engine, query, sites)
    if isinstance(query, ReadQuery):
        return partial(activations.read, query=query)
    activations.single_tokens(engine, query)
    return partial(activations.lens, query=query)


def read(source: Source, query: ReadQuery, is_one: Sequence[bool]) -> list[NDArray[np.float32]]:
    """An array for each list of sites. Where that `is_one` site, there is no axis for it."""
    found, axis = (
        reading(source, "activations", query, partial(_prepared, source, query)),
        1 + query.has_position_axis,
    )
    arrays = (np.require(found.array(str(i)), requirements="W") for i in range(len(is_one)))
    return [array.squeeze(axis) if one else array for array, one in zip(arrays, is_one, strict=True)]


def lens(source: Source, query: LensQuery, one_prompt: bool) -> "Lens":
    return Lens(query, reading(source, "lens", query, partial(_prepared, source, query)), one_prompt)


class Lens(Shown):
    """Each array is by site. Before that come the prompt, if a list was given, and the position, if several were."""

    def __init__(self, query: LensQuery, found: Reading, one_prompt: bool) -> None:
        self._query, self._found, chosen = query, found, 0 if one_prompt else slice(None)
        self.sites = query.sites
        self.logprobs: NDArray[np.float32] = found.array("logprobs")[chosen]
        """Of each answer, along the last axis."""
        self.top: NDArray[np.int32] = found.array("top")[chosen]
        """The ids of the likeliest tokens, best first, along the last axis."""
        self.top_logprobs: NDArray[np.float32] = found.array("top_logprobs")[chosen]
        self.texts = found.texts
        """Of the tokens in `top`."""

    def _parts(self) -> list[Part]:
        """Of the first prompt, at the last of its positions."""
        query, which = self._query, (0, -1) if self._query.has_position_axis else (0,)
        logprobs, top, best = (self._found.array(name)[which] for name in ("logprobs", "top", "top_logprobs"))
        answers = query.answers[0][:_ANSWERS_SHOWN]
        rows: list[Row] = [
            [
                str(site),
                *(Cell(f"{p:.3f}", p) for p in np.exp(logprobs[row, : len(answers)]).tolist()),
                ", ".join(
                    f"{self.texts[id]!r} {p:.2f}"
                    for id, p in zip(top[row, :_TOKENS_SHOWN].tolist(), np.exp(best[row]), strict=False)
                ),
            ]
            for row, site in enumerate(self.sites)
        ]
        where = f"{'the last of positions' if query.has_position_axis else 'position'} {query.position!r}"
        among = f", the first of {counted(len(query.prompts), 'prompt')}" * (len(query.prompts) > 1)
        return [
            f"The logit lens, in probabilities, at {where} of {quoted(query.prompts[0])}{among}:",
            *(f"Edit: {describe_edit(edit)}." for edit in query.edits),
            Rows(["site", *map(repr, answers), "top tokens"], rows),
            *[REPLAYED] * self._found.replayed,
        ]
