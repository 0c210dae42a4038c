"""What each command of `circuit-claims` does."""

import shlex
import sys
from argparse import Namespace
from dataclasses import asdict, fields
from pathlib import Path

from circuit_claims.errors import ClaimsError
from circuit_claims.extras import require_extra
from circuit_claims.files import INSTALLED, SUITE, SUITE_TESTS, explained, slug, suggest, write
from circuit_claims.record.jobs import Job
from circuit_claims.record.reading import read_record
from circuit_claims.spec.options import OPTIONS, Options
from circuit_claims.spec.subject import Subject, locate, shareable
from circuit_claims.spec.subject_file import load_subject
from circuit_claims.swap.study import load_swap_study
from circuit_claims.tools.training.settings import TrainingOptions
from circuit_claims.views.words import printable


def verify(arguments: Namespace) -> int:
    import pytest

    # No argument is a bare path, which xdist would insist on copying to other machines.
    words = ["--claims-suite", "--noconftest", f"--config-file={SUITE_TESTS / 'verify.ini'}"]
    words += [f"--rootdir={SUITE_TESTS}", f"--confcutdir={SUITE_TESTS}"]
    if not any(word.endswith("no:xdist") for word in arguments.rest):
        words.append("--dist=loadgroup")  # a subject's tests go to one worker, so that it loads once
    for name in OPTIONS:
        value = getattr(arguments, name.replace("-", "_"))
        for each in filter(None, value if isinstance(value, list) else [value]):
            words.append(f"--claims-{name}" + ("" if each is True else f"={each}"))
    return pytest.main([*words, *arguments.rest])


def list_(_: Namespace) -> None:
    from circuit_claims.tools.shelving import listing

    print("\n".join(listing()))


def shelf(arguments: Namespace) -> int:
    from circuit_claims.tools.shelving import run_all

    return run_all(arguments, verify)


def new(arguments: Namespace) -> None:
    from circuit_claims.tools.starting import start

    folder = arguments.folder.expanduser()
    for path, purpose in start(folder).items():
        print(printable(f"{path}: {purpose}"))
    print(printable(f"Run it on GPT-2 (a 550 MB download) with: {shlex.join(['pytest', str(folder)])}"))


def _subject(arguments: Namespace) -> Subject:
    """The model and dictionary that the arguments name."""
    here, given = Path.cwd(), vars(arguments)
    if given.get("subject"):
        subject = load_subject(arguments.subject)[0]
        if subject.figures:
            raise ClaimsError(f"{subject.name} replays figures and has no model: name a subject that has one")
    else:
        with explained("--model"):
            subject = Subject(
                name=shareable(locate(arguments.model, here)), model=locate(arguments.model, here)
            )
    changes = {"dtype": arguments.dtype or subject.dtype}
    if given.get("transcoders"):
        changes["transcoders"] = locate(arguments.transcoders, here)
    return subject.model_copy(update=changes)


def discover(arguments: Namespace) -> None:
    from circuit_claims.record.store import reserve

    study, out = load_swap_study(arguments.study), arguments.out
    if out.exists() or out.suffix != ".toml":
        raise ClaimsError(f"--out: name a .toml file that does not exist yet, not {out}")
    source = _subject(arguments)
    reserve(out.parent, Path.cwd())
    from circuit_claims.tools.discovery import write_found

    write_found(arguments, study, source)


def train(arguments: Namespace) -> None:
    from circuit_claims.record.store import reserve

    require_extra("train", "`train`")
    settings = TrainingOptions(
        **{setting.name: getattr(arguments, setting.name) for setting in fields(TrainingOptions)}
    )
    if arguments.out.exists() and (arguments.out.is_file() or any(arguments.out.iterdir())):
        raise ClaimsError(f"--out: {arguments.out} is not empty: name a new folder")
    reserve(arguments.out, Path.cwd())
    from circuit_claims.engine.fast import FastEngine
    from circuit_claims.tools.training import train as training

    engine = FastEngine(_subject(arguments), arguments.device)
    shown = {
        "model": engine.subject.model,
        "out": arguments.out,
        "text": arguments.text,
        "dtype": engine.subject.dtype,
    }
    shown |= {"layers": ",".join(map(str, arguments.layers or [])) or None} | asdict(settings)
    words = [f"--{key}={shareable(str(value))}" for key, value in shown.items() if value is not None]
    command = shlex.join(["circuit-claims", "train", *words])
    print(training.train(engine, arguments.out, arguments.layers, arguments.text, settings, command))


def graph(arguments: Namespace) -> None:
    require_extra("circuit-tracer", "`graph`")
    study = load_swap_study(arguments.study)
    member = arguments.member or study.headline or next(iter(study.members))
    if member not in study.members:
        raise ClaimsError(f"--member: {member!r} is not in the study: {suggest(member, study.members)}")
    subject = _subject(arguments).for_study(study.name)
    from circuit_claims.record.loading import notebook_lab
    from circuit_claims.tools.graph_files import export

    lab = notebook_lab(Job(study, subject, Options(device=arguments.device, engine="circuit-tracer")))
    name, attributed = slug(f"{subject.name}-{study.name}-{member}"), lab.graph(study.prompt(member))
    written = export(attributed, name, lab.opened().dictionary, subject.supernodes, arguments.out)
    print(f"For Neuronpedia: {written.for_neuronpedia}\nFor circuit-tracer's viewer: {written.for_viewer}")


def report(arguments: Namespace) -> None:
    from circuit_claims.views import report as page
    from circuit_claims.views.figures import draw

    record, path = read_record(arguments.record), arguments.record
    file = path / "record.json" if path.is_dir() else path
    out = arguments.out or file.with_name(
        "report.html" if file.stem == "record" else f"{slug(file.stem)}.html"
    )
    if out.suffix not in (".html", ".htm"):
        raise ClaimsError(f"--out: name an .html file, not {out}")
    figures = draw(record)
    write(out, page.render(record, figures))
    for name, svg in page.svg_files(record, figures) if arguments.svg else ():
        write(arguments.svg / name, svg)
    print(out)


def compare(arguments: Namespace) -> int:
    from circuit_claims.record import comparison, verdicts
    from circuit_claims.views.compare import describe

    first, codes = read_record(arguments.record), set()
    for path in arguments.others:
        compared = comparison.compare(first, read_record(path), arguments.strict)
        print("\n".join(describe(compared, str(arguments.record), str(path))))
        codes.add(compared.exit_code)
    return verdicts.DIFFERS if verdicts.DIFFERS in codes else max(codes)


def cite(arguments: Namespace) -> None:
    from circuit_claims.views.cite import citation

    record = read_record(arguments.record)
    print(citation(record, authors := arguments.author or record.authors))
    if not authors:
        print('The record does not say who ran it. To be named, add --author "YOUR NAME".', file=sys.stderr)


def accept(arguments: Namespace) -> None:
    from circuit_claims.tools.subject_file import accept

    subject, path = load_subject(arguments.subject)
    if INSTALLED and path.is_relative_to(SUITE):
        raise ClaimsError("an installed subject is read-only: copy its file, and pass the copy")
    changes = accept(read_record(arguments.record), subject, path)
    print("\n".join(map(printable, changes)) or "The file already agrees with the record.")
