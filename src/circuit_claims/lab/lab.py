"""Where a test's measurements come from, and the log of all that it took."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from circuit_claims.errors import ClaimsError, NotTested, Unavailable, Unsupported
from circuit_claims.files import SUITE, explained, sha256
from circuit_claims.lab import drift
from circuit_claims.lab.engines import Engines
from circuit_claims.lab.outcome import Outcome
from circuit_claims.lab.published import Published
from circuit_claims.lab.replay import Replay
from circuit_claims.lab.result import TOP, Result
from circuit_claims.spec.grid import Grid
from circuit_claims.spec.options import Options
from circuit_claims.spec.request import (
    AnyEdit,
    Attention,
    Feature,
    Head,
    Measurement,
    Position,
    Request,
    Watch,
    default_attention,
)
from circuit_claims.spec.study import Study
from circuit_claims.spec.subject import Subject

if TYPE_CHECKING:
    from circuit_claims.engine.base import Engine
    from circuit_claims.engine.fast import FastEngine
    from circuit_claims.lab.sweep import Sweep

T = TypeVar("T")
_ABSENT = "the source has no such measurement"


class TokenAt(NamedTuple):
    position: int
    id: int
    text: str


class Shape(NamedTuple):
    layers: int
    heads: int
    width: int


class Results:
    """Many results, found by the `member` and `condition` labels of their requests."""

    def __init__(
        self, measurements: Iterable[Measurement | None], used: Callable[[Measurement], None]
    ) -> None:
        self._found = {(m.member, m.condition): m for m in measurements if m}
        self._used = used

    def get(self, member: str | None, condition: str) -> Result | None:
        if (measurement := self._found.get((member, condition))) is None:
            return None
        self._used(measurement)
        return Result(measurement)

    def __getitem__(self, labels: tuple[str | None, str]) -> Result:
        if (result := self.get(*labels)) is None:
            raise Unavailable(_ABSENT)
        return result


class Lab:
    """One study on one subject, measured or replayed. Nothing loads until something is asked of it."""

    def __init__(
        self, study: Study, subject: Subject, options: Options, engines: Engines, replay: Replay | None = None
    ) -> None:
        self.study, self.subject, self.options, self.engines = study, subject, options, engines
        self.replay = replay
        self.replayed = bool(replay or subject.figures)
        self.measurements: list[Measurement] = []
        self.derived: dict[str, Any] = {}
        self.setup: dict[str, Any] = {}
        """The source's part of the provenance."""
        self.asked: list[Result] = []
        """What `run` and `measure` have returned since the current test began."""
        self.swept: list[Sweep] = []
        """And what `sweep` has."""
        self.grids: list[Grid] = []
        """Of every sweep."""
        self._logged: set[int] = set()
        self._memo: dict[Hashable, list[object]] = {}
        self._failure: ClaimsError | None = None

    def run(
        self,
        prompt: str,
        *edits: AnyEdit,
        answers: Sequence[str] = (),
        watch: Sequence[str | Watch] = (),
        attention: Attention | None = None,
        top: int = TOP,
    ) -> Result:
        """One prompt, with any edits. `watch` takes the names of the subject's supernodes too."""
        if isinstance(answers, str) or isinstance(watch, str | Watch):
            raise ClaimsError("`answers` and `watch` take lists: put even a single one in square brackets")
        for edit in edits:
            if not isinstance(edit, AnyEdit):
                raise ClaimsError(f"run() takes a prompt and then edits, one by one, and got {edit!r:.60}")
        watched = tuple(Watch(name=w, features=self.supernode(w)) if isinstance(w, str) else w for w in watch)
        with explained("request"):
            request = Request(
                prompt=prompt,
                edits=edits,
                answers=tuple(answers),
                watch=watched,
                attention=attention or default_attention({"edits": edits}),
                top=top,
            )
        return self.measure([request])[0]

    def measure(self, requests: Iterable[Request]) -> list[Result]:
        """Many requests in one batch, which is far faster than one by one."""
        if isinstance(requests, str | Request):
            raise ClaimsError("measure() takes a list of requests: for a single prompt, use run()")
        batch = tuple(requests)
        for request in batch:
            if not isinstance(request, Request):
                raise ClaimsError(
                    f"measure() takes a list of requests, such as [Request(prompt=...)], and got {request!r:.60}"
                )
        taken = self.once(batch, lambda: self._take(batch, self.study.answers))
        results = [Result(measurement) for measurement in taken if measurement]
        if len(results) < len(batch):
            raise Unavailable(_ABSENT)
        self.asked += results
        return results

    def sweep(
        self,
        prompts: Sequence[str],
        *edits: AnyEdit,
        features: Sequence[Feature | Sequence[Feature]] = (),
        heads: Sequence[Head | Sequence[Head]] = (),
        resid: Sequence[int] = (),
        mlp: Sequence[int] = (),
        positions: Sequence[Position | slice] = (-1,),
        scales: Sequence[float] | None = None,
        values: Sequence[float] = (),
        donors: Sequence[str | Sequence[str]] = (),
        donor_position: Position | slice | None = None,
        direct: bool = False,
        answers: Sequence[str] | Sequence[Sequence[str]] = (),
        attention: Attention | None = None,
    ) -> "Sweep":
        """A run for each prompt, site, position and scale, with the results as arrays.

        The sites are `features`, `heads`, `resid` or `mlp`. The scale is by default 1 with donors, and else 0.
        `edits` are made in every run. `donors` has an entry for each prompt, and `answers` may have.
        """
        from circuit_claims.lab.sweep import Sweep  # numpy is slow to import

        if isinstance(prompts, str) or isinstance(answers, str):
            raise ClaimsError("sweep: `prompts` and `answers`: write a list, in square brackets")
        if scales is None:
            scales = () if len(values) else (1,) if len(donors) else (0,)
        fields = {
            "prompts": prompts,
            "edits": edits,
            "features": features,
            "heads": heads,
            "resid": resid,
            "mlp": mlp,
            "positions": positions,
            "scales": scales,
            "values": values,
            "donors": donors,
            "donor_position": donor_position,
            "direct": direct,
            "answers": [answers] * len(prompts) if all(isinstance(a, str) for a in answers) else answers,
            "attention": attention or (default_attention({"edits": edits}) if len(features) else "free"),
        }
        with explained("sweep"):
            grid = Grid.model_validate(fields)
        name = f"sweep {sha256(grid.model_dump_json(exclude_defaults=True))[:16]}"
        self.swept.append(Sweep(grid, self.derive(name, lambda: self._sweep(grid))))
        self.grids.append(grid)
        return self.swept[-1]

    def _sweep(self, grid: Grid) -> dict[str, Any]:
        from circuit_claims.engine.sweeping import Sweeper
        from circuit_claims.lab.sweep import stored

        sweeper, engine = Sweeper(self._opened(), grid), self.fast_engine()
        swept = sweeper.run(engine)
        asked = zip(grid.prompts, grid.answers, strict=True)
        engine.describe(self.setup, [Request(prompt=prompt, answers=answers) for prompt, answers in asked])
        return stored(grid, swept, engine.vocabulary)

    def tokens(self, prompt: str) -> list[TokenAt]:
        """The prompt as the model reads it, with any BOS."""

        def read() -> list[list[int | str]]:
            vocabulary = self._opened().vocabulary
            return [[id, vocabulary.continuation((id,))] for id in vocabulary.prompt(prompt)]

        stored = self.derive(f"tokens of {prompt}", read)
        return [TokenAt(position, int(id), str(text)) for position, (id, text) in enumerate(stored)]

    @property
    def shape(self) -> Shape:
        def read() -> list[int]:
            config = self._opened().checkpoint.config
            return [config.num_hidden_layers, config.num_attention_heads, config.hidden_size]

        return Shape(*self.derive("shape", read))

    def supernode(self, name: str) -> tuple[Feature, ...]:
        return self.subject.supernode(name)

    def matches_figures(self, results: Mapping[str, Result], donors: Iterable[Result] = ()) -> Outcome:
        """Whether these labelled results are those in the subject's `compare_with` file, up to rounding."""

        def pair(result: Result) -> drift.Pair:
            if (printed := self.authors.counterpart(result.measurement)) is None:
                raise NotTested("the author ran another prompt, or other edits")
            outlines = drift.outline(printed), drift.outline(result.measurement)
            for each in outlines:  # notebooks often print tokens without their spaces
                each["top"] = [(text.strip(), p) for text, p in each["top"]]
            return drift.Pair(result.measurement, *outlines)

        pairs = {label: pair(result) for label, result in results.items()}
        tolerance = self.authors.tolerance(self.subject.dtype)
        return drift.agree(pairs, tolerance, self.thresholds, map(pair, donors))

    @cached_property
    def authors(self) -> Published:
        """The figures that this subject replays, or else those that it should reproduce."""
        if not (path := self.subject.figures or self.subject.compare_with):
            raise Unavailable(f"{self.subject.name} names no figures: add `compare_with` to its file")
        return Published(SUITE / path if (SUITE / path).exists() else Path(path).expanduser())

    def thresholds(self, prompt: str, features: Sequence[Feature]) -> list[float] | None:
        """Where features start to fire. None if a replayed source does not say."""
        name = drift.thresholds_name(prompt, features)
        try:
            return self.derive(name, lambda: self.engine().thresholds(prompt, features))
        except Unavailable:
            return None

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Remembers a result, or a failure, for the rest of the run."""
        slot = self._memo.setdefault(key, [])  # a key may be thousands of requests: it is hashed only once
        if not slot:
            try:
                with self.engines.visibly():
                    slot.append(compute())
            except (ClaimsError, NotTested) as failure:
                slot.append(type(failure)(*failure.args))  # without the frames, which hold tensors
        if isinstance(kept := slot[0], Exception):
            raise type(kept)(*kept.args)
        return cast(T, kept)

    def batch(self, name: str, build: Callable[[], Sequence[Request]], among: Sequence[str] = ()) -> Results:
        """A fixed batch, measured whole however few tests read it, so rounding never depends on selection.

        `among` are the answers that its predictions may be, in place of the study's.
        """
        return self.once(name, lambda: Results(self._take(build(), among or self.study.answers), self._log))

    def generated(self, name: str, build: "Callable[[FastEngine], Sequence[Request]]") -> Results:
        """A batch whose requests depend on the weights. A replay finds its results by their labels."""
        if replay := self.replay:
            return self.once(Replay, lambda: Results(replay.measurements, self._log))
        return self.batch(name, lambda: build(self.fast_engine()))

    def derive(self, name: str, compute: Callable[[], T]) -> T:
        """A result that needs the weights but is no measurement. It must be JSON, for the record."""
        if not self.replayed:
            self.derived[name] = self.once(name, compute)
        elif self.replay and name in self.replay.derived:
            self.derived[name] = self.replay.derived[name]
        else:
            raise Unavailable(_ABSENT)
        return cast(T, self.derived[name])

    def engine(
        self, kind: str | None = None, check: Sequence[Request] = (), subject: Subject | None = None
    ) -> "Engine":
        """Loaded, once the requests in `check` prove valid. A subject that fails to load is not tried again."""
        engine = self._opened(kind, subject)
        if not engine.is_loaded:  # measuring checks them again
            engine.check(check)
        self._loading(engine.load)
        return engine

    def _opened(self, kind: str | None = None, subject: Subject | None = None) -> "Engine":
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

    def need_every_layer(self, engine: "Engine") -> None:
        if engine.dictionary.downloads_beyond(self.subject.layers) and not self.options.download_all:
            raise Unavailable("this would download every dictionary layer: allow it with --download-all")

    def _loading(self, step: Callable[[], T]) -> T:
        if self._failure:
            raise ClaimsError(*self._failure.args)
        try:
            return step()
        except Unsupported:
            raise  # the other engine can still run this subject
        except ClaimsError as error:
            self._failure = ClaimsError(*error.args)
            raise

    def _take(self, requests: Sequence[Request], among: Sequence[str]) -> Sequence[Measurement | None]:
        taken: Sequence[Measurement | None]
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
            self._log(measurement)
        return taken

    def _log(self, measurement: Measurement) -> None:
        if id(measurement) not in self._logged:
            self._logged.add(id(measurement))
            self.measurements.append(measurement)
