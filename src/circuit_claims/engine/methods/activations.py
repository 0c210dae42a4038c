"""Sites' values for many prompts, as they are or through the logit lens."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from circuit_claims.engine.base import Engine
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.readout.answers import finite
from circuit_claims.engine.readout.logits import summary
from circuit_claims.errors import ClaimsError
from circuit_claims.spec.edits import Watch
from circuit_claims.spec.position import each
from circuit_claims.spec.readings import LensQuery, ReadQuery
from circuit_claims.spec.request import Request
from circuit_claims.spec.sites import KINDS, Site

Arrays = dict[str, NDArray[np.generic]]


def requests_of(query: ReadQuery | LensQuery) -> list[Request]:
    watch = tuple(
        Watch(name=str(i), sites=sites, position=query.position) for i, sites in enumerate(query.lists)
    )
    first = Request(prompt=query.prompts[0], edits=query.edits, attention=query.attention, watch=watch)
    return [first.model_copy(update={"prompt": prompt}) for prompt in query.prompts]


def shape_of(engine: Engine, query: ReadQuery | LensQuery, sites: Sequence[Site]) -> tuple[int, ...]:
    """By prompt, position if there are several, site, head if none is named, and the site's own width."""
    anatomy, vocabulary = engine.checkpoint.anatomy, engine.vocabulary
    for site in sites:
        anatomy.check(site)
    counts = {
        sum(len(vocabulary.positions(prompt, at)) for at in each(query.position)) for prompt in query.prompts
    }
    lengths = {len(vocabulary.prompt(prompt)) for prompt in query.prompts}
    tails = {
        (
            *[anatomy.heads(kind, layer)] * bool(KINDS[kind].heads and head is None),
            anatomy.width(kind, layer, length),
        )
        for kind, layer, head in sites
        for length in lengths
    }
    if len(counts) > 1 or (len(tails) > 1 and len(lengths) > 1 and sites[0].kind == "pattern"):
        raise ClaimsError(
            f"the prompts have {min(lengths)} to {max(lengths)} tokens, so what is read of them makes no array: "
            "ask for those of one length together, or for one position of a site other than a pattern"
        )
    if len(tails) > 1:
        raise ClaimsError("the sites differ in shape, so they make no array: give a dict of them")
    positions = counts if query.has_position_axis else ()
    return len(query.prompts), *positions, len(sites), *tails.pop()


def _batches(
    engine: FastEngine, query: ReadQuery | LensQuery, idle: NDArray[np.bool_]
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Some prompts at a time. It fills in which edits were `idle`."""
    start = 0
    for numbers, idle_edits in engine.read(requests_of(query)):
        for prompt, places in enumerate(idle_edits, start):
            idle[prompt, list(places)] = True
        yield slice(start, start := start + len(idle_edits)), numbers


def read(engine: FastEngine, query: ReadQuery) -> Arrays:
    arrays = [np.empty(shape_of(engine, query, sites), np.float32) for sites in query.lists]
    idle = np.zeros((len(query.prompts), len(query.edits)), bool)
    for some, numbers in _batches(engine, query, idle):
        parts = numbers.view(some.stop - some.start, -1).split([array[0].size for array in arrays], 1)
        for place, (array, part) in enumerate(zip(arrays, parts, strict=True)):
            if len(part) == len(array):  # a copy would double the memory
                arrays[place] = part.contiguous().view(array.shape).numpy()
            else:
                array[some] = part.view(-1, *array.shape[1:]).numpy()
    return {str(i): array for i, array in enumerate(arrays)} | {"idle_edits": idle}


def single_tokens(engine: Engine, query: LensQuery) -> NDArray[np.int64]:
    """By prompt and answer, its spellings of one token. An answer with a single one has it twice."""
    found, reader = [], engine.reader()
    for prompt, answers in zip(query.prompts, query.answers, strict=True):
        for answer in answers:
            spellings = reader.candidates(prompt, answers).spellings[answer]
            if not (ids := [tokens[0] for tokens in spellings if len(tokens) == 1]):
                raise ClaimsError(
                    f"the lens shows one token, and {answer!r} has {len(spellings[-1])}: "
                    f"for its first, ask for Tokens([{spellings[-1][0]}])"
                )
            found.append((ids[0], ids[-1]))
    return np.array(found, np.int64).reshape(len(query.prompts), len(query.answers[0]), 2)


@torch.no_grad()
def lens(engine: FastEngine, query: LensQuery) -> Arrays:
    """Each site goes through the final norm, by its own length, and the unembedding."""
    *shape, width = shape_of(engine, query, query.sites)
    wanted, top = (
        torch.from_numpy(single_tokens(engine, query)),
        min(query.top, engine.checkpoint.config.vocab_size),
    )
    idle, parts = np.zeros((len(query.prompts), len(query.edits)), bool), []
    for some, numbers in _batches(engine, query, idle):
        rows = numbers.view(-1, width).to(engine.device, engine.dtype)
        tokens = (
            wanted[some].flatten(1).repeat_interleave(len(rows) // len(wanted[some]), 0).to(engine.device)
        )
        for resid, read in zip(
            rows.split(engine.network.logit_rows), tokens.split(engine.network.logit_rows), strict=True
        ):
            parts.append(summary(engine.network.logits(resid), top, read))
    best, ids, logprobs = (torch.cat(each).cpu() for each in zip(*parts, strict=True))
    return {
        "logprobs": finite(logprobs).view(*shape, wanted.shape[1], 2).amax(-1).numpy(),
        "top": ids.view(*shape, top).int().numpy(),
        "top_logprobs": finite(best).view(*shape, top).numpy(),
        "idle_edits": idle,
    }
