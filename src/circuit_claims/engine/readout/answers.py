"""Reads whole answers from next-token distributions, asking for as few of those as it can.

Both engines use this, so they differ only in how they compute a distribution.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.engine.readout.boundary import HALF_A_CHARACTER, Answers, separator_of
from circuit_claims.engine.readout.logits import Summary, summary
from circuit_claims.errors import ClaimsError
from circuit_claims.models.tokens import Ids, Vocabulary
from circuit_claims.spec.ids import Tokens
from circuit_claims.spec.request import Request

SPARE_TOKENS = 4
"""How far a prediction is followed beyond the length of the longest answer."""


def cut(text: str, answers: tuple[str, ...], prompt: str = "") -> str | None:
    """The prediction at the start of `text`, which follows `prompt`, or None while more text could change it."""
    found = Answers(answers).cut(text, separator_of(prompt))
    return found.text if found.settled else None


class Query(NamedTuple):
    """Asks what follows a request's prompt and then `tokens`, and in particular about `wanted`."""

    request: int
    tokens: Ids
    wanted: Ids


class Step(NamedTuple):
    """As much of one next-token distribution as is read, in log-probabilities."""

    ids: list[int]
    top: list[float]
    wanted: dict[int, float]


def summarise(logits: Float[Tensor, "query vocab"], queries: Sequence[Query], top: int) -> list[Step]:
    wanted = [query.wanted for query in queries]
    return steps(
        summary(logits.clone(), max(top, 2), torch.from_numpy(padded(wanted)).to(logits.device)), wanted
    )


def padded(lists: Sequence[Ids]) -> NDArray[np.int64]:
    padding = (0,) * max(map(len, lists))
    width = len(padding)
    return np.array([(tokens + padding)[:width] for tokens in lists], np.int64)


def steps(found: Summary, wanted: Sequence[Ids]) -> list[Step]:
    top, logprobs = (finite(part.cpu()).tolist() for part in (found.top, found.wanted))
    rows = zip(found.ids.tolist(), top, wanted, logprobs, strict=True)
    return [Step(ids, best, dict(zip(tokens, read, strict=False))) for ids, best, tokens, read in rows]


def finite(tensor: Tensor) -> Tensor:
    if not (tensor.sum().isfinite() or tensor.isfinite().all()):  # the sum is the quicker test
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


class Followed(NamedTuple):
    """A greedy continuation, and the prediction read from it."""

    prediction: str
    tokens: Ids
    spells: str | None = None
    """The answer that it is, if any, as the request typed it."""


class Candidates:
    """All that readings of one prompt and its answers have in common."""

    def __init__(self, reader: "Reader", prompt: str, answers: tuple[str, ...]) -> None:
        vocabulary, self._reader = reader.vocabulary, reader
        self.text, self._rules, self._prompt = vocabulary.continuation, reader.rules(answers), prompt
        self._answers = [answer.lstrip(" ") for answer in answers if not isinstance(answer, Tokens)]
        self.spellings = {answer: vocabulary.spellings(prompt, answer) for answer in answers}
        for answer, spellings in self.spellings.items():
            if spaced := self.spellings.get(f" {answer}"):  # then each means itself
                spellings = tuple(s for s in spellings if s not in spaced) or spellings
            if reader.rules((answer,)).one_token and not isinstance(answer, Tokens):
                spellings = tuple(s for s in spellings if len(s) == 1) or spellings
            self.spellings[answer] = spellings
        self.wanted: dict[Ids, Ids] = defaultdict(tuple)
        """After each beginning of a spelling, the tokens that carry one on."""
        for tokens in chain.from_iterable(self.spellings.values()):
            for n, token in enumerate(tokens):
                self.wanted[tokens[:n]] += (token,)
        self.ended: dict[tuple[Ids, bool], Followed | None] = {}
        """What `end` has returned."""

    def beginnings(self) -> Iterable[Ids]:
        """Of every spelling. The whole of it counts too, where the next token must show that the word has ended."""
        further = not self._rules.one_token
        spellings = chain.from_iterable(self.spellings.values())
        return dict.fromkeys(tokens[:n] for tokens in spellings for n in range(1, len(tokens) + further))

    def read_otherwise(self, followed: Followed) -> dict[str, "Candidates"]:
        """Each answer's own candidates, where the other answers may have changed how far the output was read."""
        is_plain = len(followed.tokens) < SPARE_TOKENS and followed.prediction.isalnum()
        if self._rules.one_token or (is_plain and not self._reader.one_token):
            return {}
        differing = (
            answer
            for answer in self.spellings
            if not isinstance(answer, Tokens) and self._reader.rules((answer,)) is not self._rules
        )
        return {answer: self._reader.candidates(self._prompt, (answer,)) for answer in differing}

    def end(self, tokens: Ids, whole: bool) -> Followed | None:
        """None if output must be followed further: to the boundary, or unless `whole` while it may be an answer."""
        text, rules = self.text(tokens), self._rules
        if rules.one_token:
            return self._followed(text.strip(" "), tokens)
        separator = separator_of(self._prompt)
        found = rules.recognised.cut(text, separator)
        if found.settled:
            return self._followed(found.text, tokens)
        hopeful = whole or found.text in self._answers or self._may_become_an_answer(text)
        further = separator.reach if separator and found.awaits_question else 0
        if not hopeful or len(tokens) >= rules.limit + further:
            return self._followed(text.strip(" ") + "\u2026", tokens)
        return None

    def _may_become_an_answer(self, text: str) -> bool:
        beginning = text.lstrip(" ").rstrip(HALF_A_CHARACTER)
        return any(answer.startswith(beginning) for answer in self._answers)

    def _followed(self, prediction: str, tokens: Ids) -> Followed:
        """An answer typed with its space is preferred, and must have that space."""
        text, spells = self.text(tokens), None
        if prediction in self._answers:
            as_output = text[: len(text) - len(text.lstrip(" "))] + prediction
            spells = next((form for form in (as_output, prediction) if form in self.spellings), None)
        # The last tokens only showed where the prediction ends, unless they also hold a part of it.
        while len(tokens) > 1 and self.text(tokens[:-1]).lstrip(" ").startswith(prediction):
            tokens = tokens[:-1]
        return Followed(prediction, tokens, spells)


class Reader:
    """Reads requests' results. All that it reads share one list of recognised answers, `among`."""

    def __init__(self, vocabulary: Vocabulary, one_token: bool, among: Sequence[str] = ()) -> None:
        self.vocabulary, self.one_token, self._among = vocabulary, one_token, frozenset(among)
        self._rules = lru_cache(maxsize=256)(self._rules_with)
        self.candidates = lru_cache(maxsize=256)(self._candidates)

    def read(
        self,
        requests: Sequence[Request],
        ask: Callable[[list[Query]], Sequence[Step]],
        guessed: Sequence[Query] = (),
    ) -> list[dict[str, Any]]:
        """Finishes all the readings together, with one call of `ask` a round. The first also asks what was `guessed`."""
        readings = [Reading(self.candidates(r.prompt, r.answers), r.top) for r in requests]
        for query in guessed:
            readings[query.request].needs[query.tokens] = None
        results: dict[int, dict[str, Any]] = {}
        unfinished = dict(enumerate(readings))
        while unfinished:
            queries = [
                Query(i, tokens, reading.candidates.wanted[tokens])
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

    def _candidates(self, prompt: str, answers: tuple[str, ...]) -> Candidates:
        return Candidates(self, prompt, answers)

    def rules(self, answers: tuple[str, ...]) -> Rules:
        """For a request that scores these. They are the same for all whose answers are in `among`."""
        return self._rules(frozenset(each for each in answers if not isinstance(each, Tokens)) - self._among)

    def _rules_with(self, further: frozenset[str]) -> Rules:
        recognised = self._among | further
        lengths = [[len(s) for s in self.vocabulary.spellings_after((), answer)] for answer in recognised]
        longest = max((length for some in lengths for length in some), default=SPARE_TOKENS)
        one_token = self.one_token and all(1 in some for some in lengths)
        return Rules(Answers(recognised), one_token, longest + SPARE_TOKENS)


class Reading:
    """One request's results. `attempt` returns them, or lists in `needs` the distributions still missing."""

    def __init__(self, candidates: Candidates, top: int) -> None:
        self.candidates, self.top = candidates, top
        self.steps: dict[Ids, Step] = {}
        self.needs: dict[Ids, None] = {(): None}

    def attempt(self) -> dict[str, Any] | None:
        self.needs = {}
        first, answers, margins = self.steps[()], {}, {}
        for answer, spellings in self.candidates.spellings.items():
            logprob, tokens = self._likeliest(spellings)
            if not self.needs:
                answers[answer], margins[answer] = short(math.exp(logprob)), self._margin(tokens)
        followed = [
            self._follow(self.candidates, id, whole=not i) for i, id in enumerate(first.ids[: self.top])
        ]
        others = {} if self.needs else self.candidates.read_otherwise(followed[0])
        alone = {
            answer: self._follow(each, first.ids[0], whole=True).prediction for answer, each in others.items()
        }
        if self.needs:
            return None
        text = self.candidates.text
        return {
            "prediction": followed[0].prediction,
            "lead": self._margin(followed[0].tokens),
            "top_tokens": [
                {"id": id, "text": text((id,)), "p": short(math.exp(logprob)), "spells": each.spells}
                for each, id, logprob in zip(followed, first.ids, first.top, strict=False)
            ],
            "answers": answers,
            "margins": margins,
            "alone": {answer: each for answer, each in alone.items() if each != followed[0].prediction},
        }

    def _margin(self, tokens: Ids) -> float:
        """The smallest lead along these tokens: of the best over the runner-up, or of another over the best."""
        smallest = math.inf
        for i, token in enumerate(tokens):
            ids, top, wanted = self.steps[tokens[:i]]
            lead = top[0] - top[1] if token == ids[0] else wanted[token] - top[0]
            if lead < smallest:
                smallest = lead
        return short(smallest)

    def _follow(self, candidates: Candidates, first: int, whole: bool) -> Followed:
        tokens: Ids = (first,)
        ended = candidates.ended
        while True:
            if (tokens, whole) not in ended:
                ended[tokens, whole] = candidates.end(tokens, whole)
            if followed := ended[tokens, whole]:
                return followed
            if tokens not in self.steps:
                self.needs[tokens] = None
                return Followed("", tokens)
            tokens += (self.steps[tokens].ids[0],)

    def _likeliest(self, spellings: tuple[Ids, ...]) -> tuple[float, Ids]:
        """More tokens only lower a probability, so only the spelling that leads so far is extended."""
        leader: tuple[float, int, Ids] = (-math.inf, 0, ())
        for tokens in spellings:
            logprob, known = 0.0, 0
            for token in tokens:
                if tokens[:known] not in self.steps:
                    break
                logprob += self.steps[tokens[:known]].wanted[token]
                known += 1
            if (logprob, known, tokens) > leader:
                leader = logprob, known, tokens
        logprob, known, tokens = leader
        for n in range(known, len(tokens)):
            self.needs[tokens[:n]] = None
        return logprob, tokens
