"""A run's folder. The newest record is DIR/record.json, and earlier ones move to DIR/earlier/."""

import os
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, sha256, write
from circuit_claims.record.schema import Record


def reserve(folder: Path | None, start: Path) -> Path:
    """Makes the folder and proves that it can be written, before anything is measured."""
    with explained(folder or start / "claim-runs"):
        if folder is None:
            (start / "claim-runs").mkdir(exist_ok=True)
            now = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-")
            folder = start / "claim-runs" / f"{now}{os.urandom(2).hex()}"
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b" ")
    return folder


def save(record: Record, folder: Path, render: Callable[[Record], str]) -> Path:
    """The record is written first, so that it is kept even if its report cannot be made."""
    path, report = folder / "record.json", folder / "report.html"
    with explained(folder), FileLock(folder / ".lock"):
        if path.exists():
            earlier = folder / "earlier" / sha256(path)[:16]
            write(earlier / path.name, path.read_bytes())
            if report.exists():
                report.replace(earlier / report.name)
        write(path, text := record.dumps())
        write(report, render(record.stored_as(sha256(text))))
    return path


def rescue(record: Record) -> str:
    """When the run's folder fails at the very end, what was measured is still worth keeping."""
    try:
        with explained("the temporary folder"):
            path = Path(tempfile.mkdtemp(prefix="circuit-claims-")) / "record.json"
        write(path, record.dumps())
    except ClaimsError as error:
        return f"the record could not be kept elsewhere either: {error}"
    return f"the record is in {path} instead"
