"""Gives each claim test one case for every job and member, and plans the record from them."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import pytest

from circuit_claims.collector import collect_seldom
from circuit_claims.errors import ClaimsError, Refuted
from circuit_claims.files import SUITE, slug, suggest
from circuit_claims.plugin import is_claim
from circuit_claims.record.jobs import Job, Options, jobs
from circuit_claims.record.provenance import provenance
from circuit_claims.record.schema import NOT_RUN, Case, Claim, Origin, Run
from circuit_claims.spec.subject import locate, shareable
from circuit_claims.views.words import printable

SUITE_TESTS = SUITE / "tests_gpu"
_EACH_PAIR = {"other", "swap", "zero_swap", "other_negated"}
_EACH_MEMBER = {"member", "baseline", "negated"}


class Spec(NamedTuple):
    """One case of a claim."""

    id: str
    member: str | None = None
    other: str | None = None
    variant: str | None = None


@dataclass
class Planned:
    """A collected claim test: where it belongs in the record."""

    job: Job
    spec: Spec
    claim: str
    case: str
    wording: str
    origin: Origin

    @property
    def label(self) -> str:
        return f"{self.claim}[{self.case}]"


PLANNED = pytest.StashKey[Planned]()


def _options(config: pytest.Config) -> Options:
    given = {name: getattr(config.option, f"claims_{name}") for name in vars(Options())}
    typed: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v}
    return Options(**typed)


def check_options(config: pytest.Config) -> None:
    try:
        jobs(_options(config))
    except ClaimsError as error:
        raise pytest.UsageError(printable(str(error))) from None


@dataclass(eq=False)
class Collection:
    config: pytest.Config
    options: Options
    jobs: list[Job] = field(default_factory=list)
    _by_options: dict[Options, list[Job]] = field(default_factory=dict)
    _items: list[pytest.Item] = field(default_factory=list)
    problem: str | None = None

    @classmethod
    def of(cls, config: pytest.Config) -> "Collection":
        """The run's one collection. The first call switches on the fixtures and the rest of the plugin."""
        if found := config.pluginmanager.get_plugin(__name__):
            return cast(Collection, found)
        from circuit_claims.plugin import fixtures
        from circuit_claims.plugin.runner import Runner

        collection = cls(config, _options(config))
        config.add_cleanup(collect_seldom())
        config.addinivalue_line("markers", "gpu: needs real weights")
        config.pluginmanager.register(collection, __name__)
        config.pluginmanager.register(Runner(collection), "circuit_claims.plugin.runner")
        config.pluginmanager.register(fixtures)
        return collection

    def _jobs(self, mark: pytest.Mark, folder: Path) -> list[Job]:
        """The command line's study and subject, else those that the test names beside its own file."""
        options = self.options
        for key in ("study", "subject"):
            if not getattr(options, key) and key in mark.kwargs:
                named: Any = {key: (locate(str(mark.kwargs[key]), folder),)}
                options = replace(options, **named)
        if options not in self._by_options:
            try:
                fresh = jobs(options)
            except ClaimsError as error:
                self.problem, fresh = str(error), []
            known = {(j.options, j.study.name, j.subject.name): j for j in self.jobs}
            self._by_options[options] = [
                known.get((j.options, j.study.name, j.subject.name), j) for j in fresh
            ]
            self.jobs += [job for job in self._by_options[options] if job not in self.jobs]
        return self._by_options[options]

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        mark = metafunc.definition.get_closest_marker("claim")
        if not mark or not is_claim(metafunc.function):
            return
        path, snapshots = metafunc.definition.path, "check" not in metafunc.fixturenames
        if len(mark.args) != 1 or set(mark.kwargs) - {"each", "needs", "origin", "study", "subject"}:
            self.problem = (
                f"{metafunc.definition.nodeid}: write @pytest.mark.claim(ID, study=..., subject=...)"
            )
            return
        params = []
        for job in self._jobs(mark, path.parent):
            if _applies(job, mark, path, snapshots, _origin(metafunc.definition, mark) == "post"):
                prefix = f"{job.subject.name}{'(replayed)' * bool(job.stored)}-{job.study.name}"
                for spec in _specs(job, mark, set(metafunc.fixturenames)):
                    # xdist reads whatever follows an @ as the test's group.
                    name = "-".join(filter(None, [prefix, spec.id])).replace("@", " at ")
                    params.append(pytest.param((job, spec), id=name))
        metafunc.parametrize("claim_case", params, indirect=True)

    def plan(self, items: list[pytest.Item]) -> None:
        """Sees all of a test's cases, before any selection."""
        for item in list(items):
            callspec: Any = getattr(item, "callspec", None)
            if not isinstance(chosen := callspec and callspec.params.get("claim_case"), tuple):
                items.remove(item)  # pytest's stand-in for a test with no cases
                continue
            job, spec = chosen
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.xdist_group(slug(job.subject.name)))
            mark = item.get_closest_marker("claim")
            if not mark or "check" not in getattr(item, "fixturenames", ()):
                continue  # a snapshot, which is no claim
            own = [str(part) for part in callspec._idlist[:-1]]  # from the test's own parametrize
            wording = " ".join((inspect.getdoc(item.function) or "").split("\n\n")[0].split())  # type: ignore[attr-defined]
            case = "-".join(filter(None, [spec.id, *own])) or "all"
            planned = item.stash[PLANNED] = Planned(
                job, spec, mark.args[0], case, wording, _origin(item, mark)
            )
            self._items.append(item)
            status, reason = job.subject.known(job.study.name, planned.label) or (None, "")
            if status in ("refuted", "unstable"):
                item.add_marker(pytest.mark.xfail(raises=Refuted, strict=status == "refuted", reason=reason))

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        yield
        self.problem = self.problem or next(self._mistakes(), None)
        if self.problem:
            raise pytest.UsageError(printable(self.problem))
        order = {job: i for i, job in enumerate(self.jobs)}
        items.sort(key=lambda item: order.get(_job_of(item), -1))  # type: ignore[arg-type]

    def _mistakes(self) -> Iterator[str]:
        cases: dict[Job, dict[str, set[str]]] = {job: {} for job in self.jobs}
        for item in self._items:
            planned = item.stash[PLANNED]
            if planned.case in (seen := cases[planned.job].setdefault(planned.claim, set())):
                yield f"two tests or members are both called {planned.label}: rename one"
            seen.add(planned.case)
        for job, claims in cases.items():
            for claim in job.study.claims or () if self.whole_suite() and not job.stored else ():
                if claim not in claims:
                    yield f"study {job.study.name}: claims: {claim!r} is unknown, or needs a key that is missing"
            for kind in ("refuted", "unstable", "untestable"):
                for label in getattr(job.subject, kind).get(job.study.name, {}):
                    claim, _, case = label.removesuffix("]").partition("[")
                    if claim in claims and case not in claims[claim]:
                        hint = suggest(case, claims[claim])
                        yield f"subject {job.subject.name}: {kind}: {label!r} names no case: {hint}"

    def whole_suite(self) -> bool:
        """False when only some of the suite's files or tests were named."""
        named = [(self.config.invocation_params.dir / arg).resolve() for arg in self.config.args]
        ignoring = (
            self.config.option.ignore or self.config.option.ignore_glob or self.config.getoption("lf", 0)
        )
        return any(SUITE_TESTS.is_relative_to(path) for path in named) and not ignoring

    def runs(self, selected: list[pytest.Item]) -> tuple[dict[int, Run], bool]:
        """The record before anything has run, by job number, and whether it leaves claims out."""
        chosen = [item.stash[PLANNED] for item in selected if PLANNED in item.stash]
        option = self.config.option
        selection = [
            w for flag, v in (("-k", option.keyword), ("-m", option.markexpr)) if v for w in (flag, v)
        ]
        # The post alone is a complete run, so controls that are left out together do not count as unrun.
        post_alone = "not beyond" in option.markexpr and all(p.origin != "ours" for p in chosen)
        runs = {}
        for number, job in enumerate(self.jobs):
            items = [i for i in self._items if i.stash[PLANNED].job is job]
            items = [i for i in items if not (post_alone and i.get_closest_marker("beyond"))]
            if items and chosen:
                runs[number] = Run(
                    study=job.study.name,
                    subject=job.subject.name,
                    replayed=job.replayed,
                    provenance=provenance(job, {item.path for item in items}, selection),
                    resolved_study=job.study,
                    resolved_subject=job.subject.located(shareable),
                    claims=self._claims(job, [item.stash[PLANNED] for item in items], post_alone),
                    measurements=[],
                )
        return runs, any(p.origin != "user" for p in chosen) and not self.whole_suite()

    @staticmethod
    def _claims(job: Job, planned: list[Planned], post_alone: bool) -> list[Claim]:
        claims: dict[str, Claim] = {}
        for p in planned:
            if p.claim not in claims:
                claims[p.claim] = Claim(
                    id=p.claim, verdict="not-tested", origin=p.origin, wording=p.wording, cases=[]
                )
            claims[p.claim].cases.append(_unrun(p.case, p.spec.member, NOT_RUN))
        for stored in job.stored.claims if job.stored else ():
            if stored.id not in claims and not (post_alone and stored.origin == "ours"):
                cases = [_unrun(case.id, case.member, "its test is not in this run") for case in stored.cases]
                claims[stored.id] = stored.model_copy(update={"verdict": "not-tested", "cases": cases})
        return list(claims.values())


def _unrun(id: str, member: str | None, why: str) -> Case:
    return Case(id=id, member=member, holds=None, margin=None, why=why, ran=False)


def _job_of(item: pytest.Item) -> Job | None:
    chosen = getattr(getattr(item, "callspec", None), "params", {}).get("claim_case")
    return chosen[0] if chosen else None


def _origin(item: pytest.Item, mark: pytest.Mark) -> Origin:
    if item.path.parent != SUITE_TESTS:
        return "user"
    return cast(Origin, mark.kwargs.get("origin", "ours" if item.get_closest_marker("beyond") else "post"))


def _applies(job: Job, mark: pytest.Mark, path: Path, snapshots: bool, of_the_post: bool) -> bool:
    if job.stored and not snapshots:
        stored = job.stored.claim(mark.args[0]) is not None
        # A complete run of the study's claims has them all: one that was cut out must not go unnoticed.
        whole = job.stored_complete and any(claim.origin == "post" for claim in job.stored.claims)
        if stored or not (whole and of_the_post):
            return stored
    listed = job.study.claims is None or mark.args[0] in job.study.claims or "origin" in mark.kwargs
    if path.parent == SUITE_TESTS and not listed:
        return False
    return bool(mark.kwargs.get("needs", lambda _: True)(job)) and not (snapshots and job.replayed)


def _specs(job: Job, mark: pytest.Mark, fixtures: set[str]) -> list[Spec]:
    """A case for each pair or member, if the test asks for a fixture that needs one; `each` overrides."""
    if "each" in mark.kwargs:
        return [Spec("-".join(filter(None, parts)), *parts) for parts in mark.kwargs["each"](job.study)]
    if fixtures & _EACH_PAIR:
        return [Spec(f"{member}-{other}", member, other) for member, other in job.study.pairs]
    return [Spec(member, member) for member in job.study.members] if fixtures & _EACH_MEMBER else [Spec("")]
