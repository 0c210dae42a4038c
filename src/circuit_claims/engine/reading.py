"""Reads whole answers from next-token distributions, asking for as few of those as it can.

Both engines use this, so they differ only in how they compute a distribution.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.boundary import HALF_A_CHARACTER, Answers, separator_of
from circuit_claims.errors import ClaimsError
from circuit_claims.models.tokens import Tokens, Vocabulary
from circuit_claims.spec.request import Request, Token

SPARE_TOKENS = 4
"""How far a prediction is followed beyond the length of the longest answer."""
_CACHED = 1 << 20
"""As many log-probabilities as stay in a CPU's cache."""


def cut(text: str, answers: tuple[str, ...], prompt: str = "") -> str | None:
    """The prediction at the start of `text`, which follows `prompt`, or None while more text could change it."""
    found = Answers(answers).cut(text, separator_of(prompt))
    return found.text if found.settled else None


class Query(NamedTuple):
    """Asks what follows a request's prompt and then `tokens`, and in particular about `wanted`."""

    request: int
    tokens: Tokens
    wanted: Tokens


class Step(NamedTuple):
    """As much of one next-token distribution as is read, in log-probabilities."""

    ids: list[int]
    top: list[float]
    wanted: dict[int, float]

    def lead(self, token: int) -> float:
        return self.top[0] - self.top[1] if token == self.ids[0] else self.wanted[token] - self.top[0]


def summarise(logits: Float[Tensor, "query vocab"], queries: Sequence[Query], top: int) -> list[Step]:
    """One transfer from the device, however many queries there are."""
    width = max(len(query.wanted) for query in queries)
    padded = [(*query.wanted, *(0,) * (width - len(query.wanted))) for query in queries]
    wanted, k = (
        torch.tensor(padded, dtype=torch.long, device=logits.device),
        min(max(top, 2), logits.shape[1]),
    )
    n = max(1, _CACHED // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
    parts = []
    for some, tokens in zip(logits.split(n), wanted.split(n), strict=True):
        logprobs = some.log_softmax(-1, dtype=torch.float32)
        values, ids = _top(logprobs, k)
        _settle_ties(logprobs, values, ids)
        parts.append(torch.cat([values, logprobs.gather(1, tokens), ids.float()], 1))
    table = finite(torch.cat(parts).cpu())
    columns = table.split([k, width, k], 1)
    rows = zip(queries, columns[0].tolist(), columns[1].tolist(), columns[2].long().tolist(), strict=True)
    return [Step(i, v, dict(zip(query.wanted, w, strict=False))) for query, v, w, i in rows]


def _top(scores: Tensor, k: int, width: int = 128) -> tuple[Tensor, Tensor]:
    """topk, several times faster on a CPU: the k best entries lie in the k stretches with the best maxima."""
    if scores.shape[1] % width or scores.shape[1] < k * width:
        return scores.topk(k)
    stretches = scores.view(len(scores), -1, width).amax(-1).topk(k).indices
    ids = (stretches[..., None] * width + torch.arange(width, device=scores.device)).flatten(1)
    values, where = scores.gather(1, ids).topk(k)
    return values, ids.gather(1, where)


def _settle_ties(scores: Tensor, values: Tensor, ids: Tensor) -> None:
    """Puts first in `ids` the lowest of the best, as greedy generation does: topk's choice depends on k."""
    if (tied := values[:, 0] == values[:, 1]).any():
        lowest, listed = scores[tied].argmax(-1, keepdim=True), ids[tied]
        others = torch.where(listed == lowest, listed[:, :1], listed)[:, 1:]
        ids[tied] = torch.cat([lowest, others], 1)


def finite(tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise ClaimsError(
            "the model computed NaN or infinity. In float16 this is overflow: use --dtype float32 or "
            "bfloat16. Otherwise the weights are corrupt, or an edit is far too large"
        )
    return tensor


def short(number: float) -> float:
    """As many digits as float32 has. The sign survives, and only zero becomes zero."""
    return float(f"{number:.7g}") + 0.0


class Rules(NamedTuple):
    """How far output is read. They follow from the recognised answers, and not from which are scored."""

    recognised: Answers
    one_token: bool
    limit: int
    """The most tokens in a prediction."""


class Reader:
    """Reads requests' results. All that it reads share one list of recognised answers, `among`."""

    def __init__(self, vocabulary: Vocabulary, one_token: bool, among: Sequence[str] = ()) -> None:
        self.vocabulary, self._one_token, self._among = vocabulary, one_token, frozenset(among)
        self._rules = lru_cache(maxsize=256)(self._rules_with)

    def read(
        self,
        requests: Sequence[Request],
        ask: Callable[[list[Query]], Sequence[Step]],
        margins_only: bool = False,
    ) -> list[dict[str, Any]]:
        """Finishes all the readings together, with one call of `ask` a round."""
        readings = [Reading(request, self, margins_only) for request in requests]
        results: dict[int, dict[str, Any]] = {}
        unfinished = dict(enumerate(readings))
        while unfinished:
            queries = [
                Query(i, tokens, reading.wanted(tokens))
                for i, reading in unfinished.items()
                for tokens in reading.needs
            ]
            for query, step in zip(queries, ask(queries), strict=True):
                readings[query.request].steps[query.tokens] = step
            for i in list(unfinished):
                if (result := unfinished[i].attempt()) is not None:
                    results[i] = result
                    del unfinished[i]
        return [results[i] for i in range(len(readings))]

    def rules(self, answers: tuple[str, ...]) -> Rules:
        """For a request that scores these. They are the same for all whose answers are in `among`."""
        return self._rules(frozenset(answers) - self._among)

    def _rules_with(self, further: frozenset[str]) -> Rules:
        recognised = self._among | further
        lengths = [[len(s) for s in self.vocabulary.spellings_after((), answer)] for answer in recognised]
        longest = max((length for some in lengths for length in some), default=SPARE_TOKENS)
        one_token = self._one_token and all(1 in some for some in lengths)
        return Rules(Answers(recognised), one_token, longest + SPARE_TOKENS)


class Followed(NamedTuple):
    """A greedy continuation, and the prediction read from it."""

    prediction: str
    tokens: Tokens


class Scored(NamedTuple):
    """A spelling, and the log-probability of as many of its tokens as are known."""

    logprob: float
    known: int
    tokens: Tokens


class Reading:
    """One request's results. `attempt` returns them, or lists in `needs` the distributions still missing."""

    def __init__(self, request: Request, reader: Reader, margins_only: bool) -> None:
        self.request, self.margins_only = request, margins_only
        self.text = reader.vocabulary.continuation
        self.rules = reader.rules(request.answers)
        self.answers = [answer.lstrip(" ") for answer in request.answers]
        self.separator = separator_of(request.prompt)
        self.spellings = {a: reader.vocabulary.spellings(request.prompt, a) for a in request.answers}
        if self.rules.one_token:
            for answer, spellings in self.spellings.items():
                self.spellings[answer] = tuple(s for s in spellings if len(s) == 1) or spellings
        self.every = [s for spellings in self.spellings.values() for s in spellings]
        self.steps: dict[Tokens, Step] = {}
        self.needs: dict[Tokens, None] = {(): None}

    def wanted(self, tokens: Tokens) -> Tokens:
        n = len(tokens)
        return tuple(s[n] for s in self.every if len(s) > n and s[:n] == tokens)

    def attempt(self) -> dict[str, Any] | None:
        self.needs = {}
        first = self.steps[()]
        scores = {answer: self._score(spellings) for answer, spellings in self.spellings.items()}
        if self.margins_only:
            return None if self.needs else {a: self._margin(score.tokens) for a, score in scores.items()}
        followed = [self._follow(token, whole=not i) for i, token in enumerate(first.ids[: self.request.top])]
        if self.needs:
            return None
        prediction, path = followed[0]
        # The last tokens only showed where the prediction ends, unless they also hold a part of it.
        while len(path) > 1 and self.text(path[:-1]).lstrip(" ").startswith(prediction):
            path = path[:-1]
        return {
            "prediction": prediction,
            "lead": self._margin(path),
            "top_tokens": [
                Token(
                    id=each.tokens[0],
                    text=self.text(each.tokens[:1]),
                    p=short(math.exp(logprob)),
                    spells=self._spells(each),
                )
                for each, logprob in zip(followed, first.top, strict=False)
            ],
            "answers": {answer: short(math.exp(score.logprob)) for answer, score in scores.items()},
            "margins": {answer: self._margin(score.tokens) for answer, score in scores.items()},
        }

    def _margin(self, tokens: Tokens) -> float:
        return short(min(self.steps[tokens[:i]].lead(token) for i, token in enumerate(tokens)))

    def _spells(self, followed: Followed) -> str | None:
        """The request's answer, as typed. One typed with its space is preferred, and must have that space."""
        if followed.prediction not in self.answers:
            return None
        text = self.text(followed.tokens)
        as_output = text[: len(text) - len(text.lstrip(" "))] + followed.prediction
        return next((form for form in (as_output, followed.prediction) if form in self.spellings), None)

    def _follow(self, first: int, whole: bool) -> Followed:
        """Continues greedily to the boundary; unless `whole`, only while a scored answer is still possible."""
        tokens: Tokens = (first,)
        if self.rules.one_token:
            return Followed(self.text(tokens).strip(" "), tokens)
        while True:
            text = self.text(tokens)
            found = self.rules.recognised.cut(text, self.separator)
            if found.settled:
                return Followed(found.text, tokens)
            hopeful = whole or found.text in self.answers or self._may_become_an_answer(text)
            further = self.separator.reach if self.separator and found.awaits_question else 0
            if not hopeful or len(tokens) >= self.rules.limit + further:
                return Followed(text.strip(" ") + "\u2026", tokens)
            if tokens not in self.steps:
                self.needs[tokens] = None
                return Followed("", tokens)
            tokens += (self.steps[tokens].ids[0],)

    def _may_become_an_answer(self, text: str) -> bool:
        beginning = text.lstrip(" ").rstrip(HALF_A_CHARACTER)
        return any(answer.startswith(beginning) for answer in self.answers)

    def _score(self, spellings: tuple[Tokens, ...]) -> Scored:
        """The likeliest spelling. More tokens only lower a probability, so only the leader is extended."""
        scored = []
        for tokens in spellings:
            logprob, n = 0.0, 0
            while n < len(tokens) and tokens[:n] in self.steps:
                logprob += self.steps[tokens[:n]].wanted[tokens[n]]
                n += 1
            scored.append(Scored(logprob, n, tokens))
        leader = max(scored)
        self.needs |= dict.fromkeys(leader.tokens[:i] for i in range(leader.known, len(leader.tokens)))
        return leader
