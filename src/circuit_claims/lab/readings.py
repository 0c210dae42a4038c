"""The one way in which every reading is measured, recorded and replayed: arrays, filed under a query's digest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from circuit_claims.errors import Unavailable
from circuit_claims.files import explained, sha256
from circuit_claims.lab.arrays import Arrays, packed, unpacked
from circuit_claims.lab.evidence import Used
from circuit_claims.lab.source import ABSENT, Source
from circuit_claims.spec.grid import Grid
from circuit_claims.spec.readings import Query, ReadQuery
from circuit_claims.spec.request import Request

if TYPE_CHECKING:
    from circuit_claims.engine.fast import FastEngine

Measure = Callable[["FastEngine"], Arrays]


@dataclass(frozen=True)
class Reading:
    """`idle_edits` is among its arrays, with the edits along the last axis. While a lab remembers them, none can be changed."""

    query: Query | Grid
    arrays: Arrays
    texts: Mapping[int, str]
    """Of the tokens in the array `top`, if it has one."""
    replayed: bool

    def array(self, name: str, *shape: int) -> NDArray[Any]:
        """In this shape, if one is given."""
        with explained("the record's reading"):
            if name not in self.arrays:
                raise ValueError(f"{name}: is missing: the record was altered")
            return self.arrays[name].reshape(shape) if shape else self.arrays[name]

    def stored(self) -> dict[str, Any]:
        query = self.query.model_dump(mode="json", exclude_defaults=True)
        if len(set(getattr(self.query, "answers", ()))) == 1:
            query["answers"] = query["answers"][0]  # which all the prompts share
        return {
            "query": query,
            "arrays": {name: packed(array) for name, array in self.arrays.items()},
            "texts": {str(id): text for id, text in self.texts.items()},
        }


def reading(source: Source, kind: str, query: Query | Grid, prepare: Callable[[], Measure]) -> Reading:
    """`prepare` raises what is wrong with the query, before any weights load, and gives what measures it."""
    name = f"{kind} {sha256(query.model_dump_json(exclude_defaults=True))[:16]}"

    def measure() -> Reading:
        run = prepare()
        arrays = run(engine := source.fast_engine())
        answers = getattr(query, "answers", [()] * len(query.prompts))
        source.describe(
            Request.model_construct(prompt=p, answers=a) for p, a in zip(query.prompts, answers, strict=True)
        )
        ids = np.unique(arrays.get("top", ())).tolist()
        return Reading(
            query, arrays, {id: engine.vocabulary.continuation((id,)) for id in ids}, replayed=False
        )

    def replay() -> Reading:
        if not (source.replay and isinstance(stored := source.replay.derived.get(name), dict)):
            raise Unavailable(ABSENT)
        with explained(f"the record's {kind}"):
            arrays, texts = (_table(stored, key) for key in ("arrays", "texts"))
            unpacked_arrays = {name: unpacked(array) for name, array in arrays.items()}
            return Reading(
                query, unpacked_arrays, {int(id): str(text) for id, text in texts.items()}, replayed=True
            )

    found = source.once(name, replay if source.replayed else measure)
    if isinstance(query, ReadQuery) and not source.is_recorded:  # a loop over a corpus would fill the memory
        source.forget(name)
    else:
        for array in found.arrays.values():
            array.flags.writeable = False
    source.keep(name, found.stored)
    idle = found.array("idle_edits")
    # That an edit changes nothing in only some of the runs is a result.
    source.evidence.used.append(
        Used(query, [bool(idle[..., place].all()) for place in range(idle.shape[-1])])
    )
    return found


def _table(stored: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := stored.get(key), dict):
        raise ValueError(f"{key}: is missing: the record was altered")
    return table
