"""Where a lab's numbers come from (an engine, a record or an author's figures), and the log of what it gave."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from circuit_claims.errors import ClaimsError, NotTested, Unavailable, Unsupported
from circuit_claims.files import SUITE
from circuit_claims.lab.chats import as_text, has_chats
from circuit_claims.lab.engines import Engines
from circuit_claims.lab.evidence import Evidence
from circuit_claims.lab.published import Published
from circuit_claims.lab.replay import Replay
from circuit_claims.lab.result import Result
from circuit_claims.spec.chat import Chat
from circuit_claims.spec.options import Options
from circuit_claims.spec.request import Measurement, Request
from circuit_claims.spec.stored import as_stored
from circuit_claims.spec.study import Study
from circuit_claims.spec.subject import Subject

if TYPE_CHECKING:
    from circuit_claims.engine.base import Engine
    from circuit_claims.engine.fast import FastEngine
    from circuit_claims.models.chat import ChatTemplate

ABSENT = "the source has no such measurement"


def _full_precision() -> AbstractContextManager[None]:
    from circuit_claims.models.device import full_precision  # a replay needs no torch

    return full_precision()


class Results:
    """Many results, found by the labels of their requests: `results[member, condition]`."""

    def __init__(
        self, measurements: Iterable[Measurement | None], used: Callable[[Measurement], None]
    ) -> None:
        self._found = {(m.member, m.condition): m for m in measurements if m}
        self._used = used

    def get(self, member: str | None, condition: str) -> Result | None:
        """None where the source of a replay lacks it."""
        if (measurement := self._found.get((member, condition))) is None:
            return None
        self._used(measurement)
        return Result(measurement)

    def __getitem__(self, labels: tuple[str | None, str]) -> Result:
        if (result := self.get(*labels)) is None:
            raise Unavailable(ABSENT)
        return result


class Source:
    """One study on one subject. All that it gives is logged for the record, and found again in a replay."""

    def __init__(
        self, study: Study, subject: Subject, options: Options, engines: Engines, replay: Replay | None = None
    ) -> None:
        self.study, self.subject, self.options, self.engines = study, subject, options, engines
        self.replay = replay
        self.replayed = bool(replay or subject.figures)
        self.measurements: list[Measurement] = []
        self.derived: dict[str, Any] = {}
        self.is_recorded = True
        """False in a notebook, and for work whose result alone is kept: arrays are then not packed for a record."""
        self._has_weights, self._is_keeping = False, True
        self.setup: dict[str, Any] = {}
        """The source's part of the provenance."""
        self.evidence = Evidence()
        """Of the current test, or of the result that is being computed for it."""
        self.remembers_failures = True
        """In a run, so that each is met once. In a notebook, the cause may have been put right."""
        self._logged: set[int] = set()
        self._memo: dict[Hashable, list[tuple[object, Evidence]]] = {}
        self._failure: ClaimsError | None = None

    @cached_property
    def authors(self) -> Published:
        """The figures that this subject replays, or else those that it should reproduce."""
        if not (path := self.subject.figures or self.subject.compare_with):
            raise Unavailable(f"{self.subject.name} names no figures: add `compare_with` to its file")
        return Published(SUITE / path if (SUITE / path).exists() else Path(path).expanduser())

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Computes something, or fails, once for all the cases of a run. What it measured is evidence in each."""
        slot = self._memo.setdefault(key, [])  # a key may be thousands of requests: it is hashed only once
        self._start_afresh()
        if not slot:
            slot.append(self._with_evidence(compute))
            self._start_afresh()
        kept, evidence = slot[0]
        self.evidence.shared.add(evidence)
        if isinstance(kept, Exception):
            raise type(kept)(*kept.args)
        return cast(T, kept)

    def _start_afresh(self) -> None:
        """In a record, no number may depend on which tests ran before, or on whether they computed what is shared."""
        if self.is_recorded and self.engines.loaded:
            self.engines.loaded.forget_prefixes()

    def forget(self, key: Hashable) -> None:
        """Lets go of what `once` remembers."""
        del self._memo[key]

    def _with_evidence(self, compute: Callable[[], object]) -> tuple[object, Evidence]:
        """Whatever is remembered may be received outside any `derive`, so what it reads is kept."""
        outer, self.evidence, self._is_keeping = (self.evidence, self._is_keeping), Evidence(), True
        try:
            with self.engines.visibly(), nullcontext() if self.replayed else _full_precision():
                return compute(), self.evidence
        except (ClaimsError, NotTested) as failure:
            if not self.remembers_failures:
                raise
            return type(failure)(*failure.args), self.evidence  # without the frames, which hold tensors
        finally:
            self.evidence, self._is_keeping = outer

    def batch(
        self,
        name: str,
        build: Callable[[], Sequence[Request]],
        among: Sequence[str] = (),
        needs_weights: bool = False,
    ) -> Results:
        """A fixed batch, measured whole however few tests read it, so rounding never depends on selection.

        `among` are the answers that its predictions may be, in place of the study's. If building it `needs_weights`, it
        is built as `derive` computes, and a replay finds its results by their labels alone.
        """
        if needs_weights and (replay := self.replay):
            return self.once(Replay, lambda: Results(replay.measurements, self._pick))

        def built() -> Sequence[Request]:
            self.fast_engine()
            return self._with_weights(build)

        requests = built if needs_weights else build
        return self.once(
            name, lambda: Results(self.measured(requests(), among or self.study.answers), self._pick)
        )

    def derive[T](self, name: str, compute: Callable[[], T]) -> T:
        """JSON that needs the weights but is no measurement, so that a replay has it too.

        It comes back as the record will hold it: lists for tuples and arrays, and keys as text, sorted. NaN is
        refused.
        """
        if not self.replayed:
            result = self.once(name, lambda: as_stored(self._with_weights(compute), f"derive: {name!r:.60}"))
        elif self.replay and name in self.replay.derived:
            result = self.replay.derived[name]
        else:
            raise Unavailable(ABSENT)
        self.keep(name, lambda: result)
        return cast(T, result)

    def _with_weights[T](self, compute: Callable[[], T]) -> T:
        outer, self._has_weights, self._is_keeping = (self._has_weights, self._is_keeping), True, False
        try:
            return compute()
        finally:
            self._has_weights, self._is_keeping = outer

    def keep(self, name: str, stored: Callable[[], Any]) -> None:
        """For the record; unless it only serves `derive`, whose result is all that a replay needs."""
        if self.is_recorded and self._is_keeping and name not in self.derived:
            self.derived[name] = stored()

    def require_unrecorded(self, what: str) -> None:
        if self.is_recorded and not self._has_weights and not self.replayed:
            raise ClaimsError(
                f"a replay has no {what}: use it inside lab.derive(name, compute), whose result goes in the record"
            )

    def as_text[T](self, asked: T) -> T:
        """A prompt, request or grid, with the text that the model's template makes of each chat in it."""

        def template() -> "ChatTemplate":
            from circuit_claims.models.chat import ChatTemplate

            return ChatTemplate(self.opened().checkpoint, self.subject.chat_options)

        def text_of(chat: Chat) -> str:
            return self.derive(f"chat {chat}", lambda: self.once(Chat, template).text(chat.messages))

        return as_text(asked, text_of)

    def engine(
        self, kind: str | None = None, check: Sequence[Request] = (), subject: Subject | None = None
    ) -> "Engine":
        """Loaded, once the requests in `check` prove valid. A subject that fails to load is not tried again."""
        engine = self.opened(kind, subject)
        if not engine.is_loaded:  # measuring checks them again
            engine.check(check)
        self._loading(engine.load)
        return engine

    def opened(self, kind: str | None = None, subject: Subject | None = None) -> "Engine":
        """An engine that may not have loaded its weights yet."""
        if self.replayed:
            raise Unavailable("a replayed source has no model")
        return self._loading(
            lambda: self.engines.get(
                subject or self.subject, kind or self.options.engine, self.options.device
            )
        )

    def fast_engine(self) -> "FastEngine":
        if self.options.engine != "fast":
            raise Unavailable("this needs the default engine")
        return cast("FastEngine", self.engine())

    def describe(self, requests: Iterable[Request]) -> None:
        """Brings the provenance up to date, after the engine has been asked something other than `measure`."""
        self.opened().describe(self.setup, list(requests) if self.is_recorded else [])

    def _loading[T](self, step: Callable[[], T]) -> T:
        if self._failure:
            raise ClaimsError(*self._failure.args)
        try:
            return step()
        except Unsupported:
            raise  # the other engine can still run this subject
        except ClaimsError as error:
            self._failure = ClaimsError(*error.args) if self.remembers_failures else None
            raise

    def measured(self, requests: Sequence[Request], among: Sequence[str]) -> Sequence[Measurement | None]:
        """Measured or replayed, and logged. None for what the source lacks."""
        taken: Sequence[Measurement | None]
        if has_chats(requests):
            requests = self.as_text(tuple(requests))
        if self.replay:
            taken = self.replay.measure(requests)
        elif self.subject.figures:
            taken = self.authors.measure(requests)
            self.setup["replay_of"] = self.authors.file.source
        else:
            engine = self.engine(check=requests)
            taken = engine.measure(requests, among)
            engine.describe(self.setup, requests)
        for measurement in filter(None, taken):
            self.log(measurement)
        return taken

    def results(self, taken: Sequence[Measurement | None]) -> list[Result]:
        """All of these, noted as what the current test has asked."""
        results = [Result(measurement, self.replayed) for measurement in taken if measurement]
        if len(results) < len(taken):
            raise Unavailable(ABSENT)
        self.evidence.asked += filter(None, taken)
        return results

    def _pick(self, measurement: Measurement) -> None:
        self.log(measurement)
        self.evidence.read.append(measurement)

    def log(self, measurement: Measurement) -> None:
        if id(measurement) not in self._logged:
            self._logged.add(id(measurement))
            self.measurements.append(measurement)
