"""A prompt as the model reads it."""

from typing import NamedTuple

from circuit_claims.lab.display import Cell, Part, Row, Rows, Shown
from circuit_claims.lab.source import Source


class TokenAt(NamedTuple):
    position: int
    id: int
    text: str


class Tokenized(Shown, list[TokenAt]):
    def _parts(self) -> list[Part]:
        rows: list[Row] = [[Cell(str(position)), Cell(str(id)), repr(text)] for position, id, text in self]
        return [Rows(TokenAt._fields, rows)]


def tokens(source: Source, prompt: str) -> Tokenized:
    def read() -> list[list[int | str]]:
        vocabulary = source.opened().vocabulary
        return [[id, vocabulary.continuation((id,))] for id in vocabulary.prompt(prompt)]

    stored = source.derive(f"tokens of {prompt}", read)
    return Tokenized(TokenAt(position, int(id), str(text)) for position, (id, text) in enumerate(stored))
