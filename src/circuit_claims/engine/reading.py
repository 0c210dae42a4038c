"""Reads whole answers from next-token distributions, asking for as few of those as it can.

Both engines use this, so they differ only in how they compute a distribution.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import regex
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.errors import ClaimsError
from circuit_claims.models.tokens import Tokens, Vocabulary
from circuit_claims.spec.request import Request, Token

SPARE_TOKENS = 4
"""How far a prediction is followed beyond the length of the longest answer."""
_CACHED = 1 << 20
"""As many log-probabilities as stay in a CPU's cache."""

# What carries an answer on: "Niger|ia", "Guinea|-Bissau", "3|.14", "Mexico| City"; not "INR| Delhi".
_CARRIES_ON = regex.compile(
    r"(?:\w|(?<=\w)[-'\u2019](?=\w)|(?<=\d)[.,](?=\d)|(?<=\p{Lu}\p{Ll}+) (?=\p{Lu}))*"
)
# The same joints, or half a character, at the end of the text so far.
_MAY_CARRY_ON = regex.compile(r"(?:(?<=\w)[-'\u2019]|(?<=\d)[.,]|(?<=\p{Lu}\p{Ll}+) )?\ufffd*")


@lru_cache(maxsize=1 << 16)
def cut(text: str, answers: tuple[str, ...]) -> str | None:
    """The prediction at the start of `text`, or None while more text could change it."""
    text = text.lstrip(" ")
    if not text.rstrip("\ufffd") or may_become(text, answers):
        return None
    start = max((len(answer) for answer in answers if text.startswith(answer)), default=0)
    end = _CARRIES_ON.match(text, start).end()  # type: ignore[union-attr]
    if end == 0:
        return text.partition(" ")[0]
    return None if _MAY_CARRY_ON.fullmatch(text, end) else text[:end]


def may_become(text: str, answers: tuple[str, ...]) -> bool:
    text = text.lstrip(" ").rstrip("\ufffd")
    return any(answer.startswith(text) for answer in answers)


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


class Reader:
    """Reads requests' results. All that it reads share one list of recognised answers, `among`."""

    def __init__(self, vocabulary: Vocabulary, one_token: bool, among: Sequence[str] = ()) -> None:
        self.vocabulary, self.one_token, self.among = vocabulary, one_token, among

    def read(
        self,
        requests: Sequence[Request],
        ask: Callable[[list[Query]], Sequence[Step]],
        margins_only: bool = False,
    ) -> list[dict[str, Any]]:
        return read([Reading(r, self.vocabulary, self.one_token, margins_only) for r in requests], ask)


class Reading:
    """One request's results. `attempt` returns them, or lists in `needs` the distributions still missing."""

    def __init__(
        self, request: Request, vocabulary: Vocabulary, one_token: bool, margins_only: bool = False
    ) -> None:
        self.margins_only = margins_only
        self.request, self.text = request, vocabulary.text
        self.spellings = {answer: vocabulary.spellings(request.prompt, answer) for answer in request.answers}
        single: dict[str, tuple[Tokens, ...]] = {
            a: tuple(s for s in spellings if len(s) == 1) for a, spellings in self.spellings.items()
        }
        self.one_token = one_token and all(single.values())
        if self.one_token:
            self.spellings = single
        self.every = [s for spellings in self.spellings.values() for s in spellings]
        self.limit = max(map(len, self.every), default=SPARE_TOKENS) + SPARE_TOKENS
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
            return None if self.needs else {a: self._margin(tokens) for a, (_, tokens) in scores.items()}
        followed = [self._follow(token, whole=not i) for i, token in enumerate(first.ids[: self.request.top])]
        if self.needs:
            return None
        prediction, path = followed[0]
        # The last token only showed where the prediction ends, unless it also holds a part of it.
        while len(path) > 1 and self.text(path[:-1]).lstrip(" ").startswith(prediction):
            path = path[:-1]
        return {
            "prediction": prediction,
            "lead": self._margin(path),
            "top_tokens": [
                Token(
                    id=tokens[0],
                    text=self.text(tokens[:1]),
                    p=short(math.exp(logprob)),
                    spells=text if text in self.spellings else None,
                )
                for (text, tokens), logprob in zip(followed, first.top, strict=False)
            ],
            "answers": {answer: short(math.exp(logprob)) for answer, (logprob, _) in scores.items()},
            "margins": {answer: self._margin(tokens) for answer, (_, tokens) in scores.items()},
        }

    def _margin(self, tokens: Tokens) -> float:
        return short(min(self.steps[tokens[:i]].lead(token) for i, token in enumerate(tokens)))

    def _follow(self, first: int, whole: bool) -> tuple[str, Tokens]:
        """Continues greedily to the boundary; unless `whole`, only while an answer is still possible."""
        tokens: Tokens = (first,)
        answers = self.request.answers
        if self.one_token:
            return self.text(tokens).strip(" "), tokens
        while (prediction := cut(text := self.text(tokens), answers)) is None:
            hopeless = not whole and not may_become(text.rstrip(" -'\u2019.,\ufffd"), answers)
            if hopeless or len(tokens) >= self.limit:
                return text.strip(" ") + "\u2026", tokens
            if tokens not in self.steps:
                self.needs[tokens] = None
                return "", tokens
            tokens += (self.steps[tokens].ids[0],)
        return prediction, tokens

    def _score(self, spellings: tuple[Tokens, ...]) -> tuple[float, Tokens]:
        """The likeliest spelling. More tokens only lower a probability, so only the leader is extended."""
        known = []
        for tokens in spellings:
            logprob, n = 0.0, 0
            while n < len(tokens) and tokens[:n] in self.steps:
                logprob += self.steps[tokens[:n]].wanted[tokens[n]]
                n += 1
            known.append((logprob, n, tokens))
        logprob, n, tokens = max(known)
        self.needs |= dict.fromkeys(tokens[:i] for i in range(n, len(tokens)))
        return logprob, tokens


def read(readings: Sequence[Reading], ask: Callable[[list[Query]], Sequence[Step]]) -> list[dict[str, Any]]:
    """Finishes all the readings together, with one call of `ask` a round."""
    results: dict[int, dict[str, Any]] = {}
    unfinished = dict(enumerate(readings))
    while unfinished:
        queries = [Query(i, t, reading.wanted(t)) for i, reading in unfinished.items() for t in reading.needs]
        for query, step in zip(queries, ask(queries), strict=True):
            readings[query.request].steps[query.tokens] = step
        for i in list(unfinished):
            if (result := unfinished[i].attempt()) is not None:
                results[i] = result
                del unfinished[i]
    return [results[i] for i in range(len(readings))]
