"""Turns what the user asked for into jobs: each is one study, on one subject."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from circuit_claims.errors import ClaimsError
from circuit_claims.files import find
from circuit_claims.record.schema import Run, read_record
from circuit_claims.spec.subject import Dtype, Subject, load_subject
from circuit_claims.swap.study import Study, load_study

DEFAULT_STUDY = "currency"
DEFAULT_SUBJECTS = ("gemma-2-2b", "gemma-2-2b-published", "smollm2-360m")


@dataclass(frozen=True)
class Options:
    study: tuple[str, ...] = ()
    subject: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    device: str | None = None
    dtype: Dtype | None = None
    engine: str = "fast"
    reference: bool = False
    download_all: bool = False


@dataclass(eq=False)
class Job:
    study: Study
    subject: Subject
    options: Options
    """Those that select this job alone."""
    subject_file: Path | None = None
    stored: Run | None = field(default=None, repr=False)
    stored_digest: str | None = None
    stored_complete: bool = False

    @property
    def replayed(self) -> bool:
        return bool(self.stored or self.subject.figures)


def jobs(options: Options) -> list[Job]:
    """In the order in which they run, so that each model loads once."""
    studies = {name: load_study(name) for name in options.study or [DEFAULT_STUDY]}
    if options.model and len(options.subject) != 1:
        raise ClaimsError("--model keeps one subject's features: name exactly one --subject with it")
    found: list[Job] = []
    for name in dict.fromkeys(options.subject or DEFAULT_SUBJECTS):
        path = find(name, "fixtures", "subject")
        if path.is_dir() or path.suffix.lower() == ".json":
            found += _replays(name, path, options, studies)
            continue
        subject = load_subject(name)[0]
        if options.dtype and not subject.figures:
            subject = subject.model_copy(update={"dtype": options.dtype})
        for model in (None, *dict.fromkeys(options.model)):
            tested = subject.with_model(model) if model else subject
            for study_name, study in studies.items():
                alone = replace(
                    options, study=(study_name,), subject=(name,), model=(model,) if model else ()
                )
                found.append(Job(study, tested.for_study(study), alone, path))
    if options.model and found[0].replayed:
        raise ClaimsError(f"--model needs a subject that runs a model, and {options.subject[0]} is replayed")
    labels = [(job.study.name, job.subject.name, job.stored_digest) for job in found]
    for study_name, subject_name, _ in (label for label in labels if labels.count(label) > 1):
        raise ClaimsError(f"{study_name} on {subject_name} was asked for twice: give each file its own name")
    return found


def _replays(name: str, path: Path, options: Options, studies: dict[str, Study]) -> list[Job]:
    """A record brings its own studies; `--study` only chooses among them."""
    record = read_record(path)
    wanted = {study.name for study in studies.values()}
    runs = [run for run in record.runs if not options.study or run.study in wanted]
    if not runs:
        raise ClaimsError(f"{name} holds no run of {', '.join(wanted)}")
    digest, complete, alone = record.digest(), record.status == "complete", Options(subject=(name,))
    return [Job(run.resolved_study, run.resolved_subject, alone, None, run, digest, complete) for run in runs]
