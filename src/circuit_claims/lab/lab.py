"""Where a job's measurements come from, and the log of all that it took."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from circuit_claims.collector import long_lived
from circuit_claims.errors import ClaimsError, NotTested, Unavailable
from circuit_claims.files import explained, suggest
from circuit_claims.lab.outcome import TOP, Result
from circuit_claims.lab.published import Published
from circuit_claims.lab.replay import Replay
from circuit_claims.record.jobs import Job, Options, jobs
from circuit_claims.spec.request import Edit, Feature, Measurement, Request, Source, Steer, Watch
from circuit_claims.spec.subject import Dtype, Subject
from circuit_claims.swap.protocol import Protocol

if TYPE_CHECKING:
    from circuit_claims.engine.base import Engine
    from circuit_claims.engine.fast import FastEngine

T = TypeVar("T")


class Bench:
    """Holds one engine at a time, so that a model is freed before the next one loads."""

    def __init__(self, worker: int = 0) -> None:
        self.worker = worker
        self.visibly: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Surrounds slow work, so that its progress reaches the terminal past pytest's capture."""
        self.notes: dict[object, float] = {}
        """Small results that outlive the model on which they were measured."""
        self.kind: str | None = None
        self._key: object = None
        self._engine: Engine | None = None

    def engine(self, subject: Subject, kind: str, device: str | None) -> "Engine":
        key = subject.model, subject.transcoders, subject.dtype, kind, device
        if self._engine is None or key != self._key:
            if self._engine:
                self._engine = None
                gc.collect()
            self._engine, self._key = _engine_class(kind)(subject, device, self.worker), key
            self.kind = kind
        if self._engine.subject is not subject:
            self._engine.use(subject)
        return self._engine


@cache
def _engine_class(kind: str) -> "Callable[..., Engine]":
    if kind not in ("fast", "circuit-tracer"):
        raise ClaimsError(f"there is no engine {kind!r}: use fast or circuit-tracer")
    with long_lived():
        from circuit_claims.engine.fast import FastEngine
        from circuit_claims.engine.reference import ReferenceEngine
    return FastEngine if kind == "fast" else ReferenceEngine


class Lab:
    """One study on one subject, measured or replayed. Nothing loads until something is asked of it."""

    def __init__(self, job: Job, bench: Bench | None = None) -> None:
        self.job, self.study, self.subject = job, job.study, job.subject
        self.bench = bench or Bench()
        self.measurements: list[Measurement] = []
        self.derived: dict[str, Any] = {}
        self.setup: dict[str, Any] = {}
        """The engine's part of the provenance."""
        self._memo: dict[object, Any] = {}
        self._failure: ClaimsError | None = None

    def run(
        self,
        prompt: str,
        *edits: Edit | Steer,
        answers: Sequence[str] = (),
        watch: Sequence[str | Watch] = (),
        attention: Literal["frozen", "free"] = "frozen",
        top: int = TOP,
    ) -> Result:
        """One prompt, with any edits. `watch` takes the names of the subject's supernodes too."""
        if isinstance(answers, str) or isinstance(watch, str):
            raise ClaimsError("`answers` and `watch` take lists, not a single string")
        watched = tuple(Watch(name=w, features=self.supernode(w)) if isinstance(w, str) else w for w in watch)
        with explained("request"):
            request = Request(
                prompt=prompt,
                edits=edits,
                answers=tuple(answers),
                watch=watched,
                attention=attention,
                top=top,
            )
        return self.measure([request])[0]

    def measure(self, requests: Sequence[Request]) -> list[Result]:
        """Many requests in one batch, which is far faster than one by one."""
        return [_result(m) for m in self.once(tuple(requests), lambda: self._take(requests))]

    def supernode(self, name: str) -> tuple[Feature, ...]:
        return self.subject.supernode(name)

    @cached_property
    def protocol(self) -> Protocol:
        return Protocol(self.study, self.subject)

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """Remembers a result, or a failure, for the rest of the run."""
        if key not in self._memo:
            try:
                with self.bench.visibly():
                    self._memo[key] = compute()
            except (ClaimsError, NotTested) as failure:
                self._memo[key] = type(failure)(*failure.args)  # without the frames, which hold tensors
        if isinstance(kept := self._memo[key], Exception):
            raise type(kept)(*kept.args)
        return cast(T, kept)

    def batch(self, name: str, build: Callable[[], Sequence[Request]]) -> "Batch":
        """A fixed batch, measured whole however few tests read it, so rounding never depends on selection."""

        def take() -> Batch:
            requests = build()
            return Batch(zip(requests, self._take(requests), strict=True))

        return self.once(name, take)

    def generated(self, prefix: str, build: "Callable[[FastEngine], Sequence[Request]]") -> "Batch":
        """A batch whose requests depend on the weights. A replay finds it by its conditions' `prefix`."""

        def recall() -> Batch:
            stored = self.job.stored.measurements if self.job.stored else []
            if not (found := [m for m in stored if m.condition.startswith(prefix)]):
                raise Unavailable(_ABSENT)
            self.measurements += found
            return Batch((m, m) for m in found)

        if self.job.replayed:
            return self.once(prefix, recall)
        return self.batch(prefix, lambda: build(self.fast_engine()))

    def derive(self, name: str, compute: Callable[[], T]) -> T:
        """A result that needs the weights but is no measurement. It must be JSON, for the record."""
        if not self.job.replayed:
            self.derived[name] = self.once(name, compute)
        elif self.job.stored and name in self.job.stored.derived:
            self.derived[name] = self.job.stored.derived[name]
        else:
            raise Unavailable(_ABSENT)
        return cast(T, self.derived[name])

    def engine(
        self, kind: str | None = None, check: Sequence[Request] = (), subject: Subject | None = None
    ) -> "Engine":
        """Loaded. A subject that fails to load is not tried again."""
        if self.job.replayed:
            raise Unavailable("a replayed source has no model")
        options = self.job.options
        engine = self._loading(
            lambda: self.bench.engine(subject or self.subject, kind or options.engine, options.device)
        )
        engine.check(check)
        self._loading(engine.load)
        return engine

    def fast_engine(self) -> "FastEngine":
        if self.job.options.engine != "fast":
            raise Unavailable("this needs the default engine")
        return cast("FastEngine", self.engine())

    def need_every_layer(self, engine: "Engine") -> None:
        if engine.dictionary.downloads_beyond(self.subject.layers) and not self.job.options.download_all:
            raise Unavailable("this would download every transcoder layer: allow it with --download-all")

    def _loading(self, step: Callable[[], T]) -> T:
        if not self._failure:
            try:
                return step()
            except ClaimsError as error:
                self._failure = ClaimsError(*error.args)
        raise ClaimsError(*self._failure.args)

    @cached_property
    def replay(self) -> Source | None:
        if self.job.stored:
            return Replay(self.job.stored)
        return Published(Path(self.subject.figures)) if self.subject.figures else None

    def _take(self, requests: Sequence[Request]) -> Sequence[Measurement | None]:
        if self.replay:
            taken = self.replay.measure(requests)
        else:
            engine = self.engine(check=requests)
            taken = engine.measure(requests)
            engine.describe(self.setup, requests)
        self.measurements += filter(None, taken)
        return taken


_ABSENT = "the source has no such measurement"


def _result(measurement: Measurement | None) -> Result:
    if measurement is None:
        raise Unavailable(_ABSENT)
    return Result(measurement)


class Batch:
    """Results by member and condition."""

    def __init__(self, pairs: Any) -> None:
        self._found: dict[str | None, dict[str, Measurement | None]] = {}
        for setting, measurement in pairs:
            self._found.setdefault(setting.member, {})[setting.condition] = measurement

    def __getitem__(self, key: tuple[str, str]) -> Result:
        return _result(self._found.get(key[0], {}).get(key[1]))

    def under(self, member: str, prefix: str) -> Mapping[str, Result]:
        """The member's results whose condition starts with `prefix`, by the rest of it."""
        found = self._found.get(member, {})
        return {c.removeprefix(prefix): _result(m) for c, m in found.items() if c.startswith(prefix)}


def load(
    subject: str,
    *,
    study: str | None = None,
    model: str | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    engine: str = "fast",
) -> Lab:
    """The `lab` fixture, for a notebook. `subject` is a built-in name, a subject file or a record."""
    if dtype not in (None, *(dtypes := ("float32", "bfloat16", "float16"))):
        raise ClaimsError(f"there is no dtype {dtype!r}: {suggest(str(dtype), dtypes)}")
    studies, models = (study,) if study else (), (model,) if model else ()
    return Lab(jobs(Options(studies, (str(subject),), models, device, dtype, engine))[-1])
