"""Turns prompts and answers into tokens, and tokens into text."""

from typing import Any

from circuit_claims.errors import ClaimsError
from circuit_claims.spec.request import Position

Tokens = tuple[int, ...]


class Vocabulary:
    def __init__(self, tokenizer: Any, max_prompt: int, size: int) -> None:
        self.tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()  # Trainer saves the settings of its last batch in tokenizer.json
        self._backend.no_padding()
        self._max_prompt, self._size = max_prompt, size
        self.bos: int = tokenizer.bos_token_id
        if self.bos is None:  # circuit-tracer's substitute
            others = [tokenizer.pad_token_id, tokenizer.eos_token_id, *tokenizer.all_special_ids]
            if not any(others):
                raise ClaimsError("the tokenizer has no BOS and no special token to stand in for one")
            self.bos = next(filter(None, others))
        self.prompts: dict[str, Tokens] = {}
        self.answers: dict[str, tuple[Tokens, ...]] = {}
        self._texts: dict[Tokens, str] = {}

    def encode(self, text: str) -> Tokens:
        ids = tuple(self._backend.encode(text, add_special_tokens=False).ids)
        if ids and max(ids) >= self._size:
            raise ClaimsError(f"the tokenizer has tokens that the model lacks, in {text[:60]!r}")
        return ids

    def prompt(self, text: str) -> Tokens:
        """With exactly one BOS, whether or not one was typed."""
        if text not in self.prompts:
            ids = self.encode(text)
            while ids[:1] == (self.bos,):
                ids = ids[1:]
            if not 0 < len(ids) < self._max_prompt:
                raise ClaimsError(
                    f"the prompt {text[:60]!r} has {len(ids):,} tokens: use 1 to {self._max_prompt - 1:,}"
                )
            self.prompts[text] = (self.bos, *ids)
        return self.prompts[text]

    def spellings(self, prompt: str, answer: str) -> tuple[Tokens, ...]:
        """The answer's tokens without and with a leading space."""
        if answer not in self.answers:
            spellings = dict.fromkeys(self.encode(space + answer) for space in ("", " "))
            self.answers[answer] = tuple(s for s in spellings if self.text(s).strip() == answer)
            if not self.answers[answer]:
                raise ClaimsError(f"the tokenizer cannot spell the answer {answer!r}")
        return self.answers[answer]

    def text(self, tokens: Tokens) -> str:
        if tokens not in self._texts:
            self._texts[tokens] = self._backend.decode(list(tokens), skip_special_tokens=False)
        return self._texts[tokens]

    def positions(self, prompt: str, position: Position) -> range:
        every = range(len(self.prompt(prompt)))
        if isinstance(position, int):
            chosen = every[position:][:1] if position >= -len(every) else every[:0]
        else:
            chosen = every[slice(*position)]
        if not chosen:
            raise ClaimsError(f"position {position} is outside {prompt!r}, which has {len(every)} tokens")
        return chosen
