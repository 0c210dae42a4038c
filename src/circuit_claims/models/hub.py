"""Gets files from a folder or the Hugging Face hub, one at a time, and says why when it cannot."""

import re
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError

from circuit_claims.errors import ClaimsError
from circuit_claims.files import sha256
from circuit_claims.spec.subject import shareable

_REFERENCE = re.compile(r"(?P<repo>[\w-][\w.-]*/[\w.-]+)(/(?P<folder>[^@]+))?(@(?P<revision>.+))?")


class Missing(ClaimsError):
    """The file is not there, as opposed to out of reach."""


class Repository:
    """An absolute folder, or `owner/repo[/subfolder][@revision]`. The first file pins the revision."""

    def __init__(self, reference: str) -> None:
        self.name = shareable(reference).partition("@")[0]
        self.folder = Path(reference) if Path(reference).is_absolute() else None
        self.fetched: dict[str, Path] = {}
        self._hashes: dict[str, str] = {}
        if self.folder:
            if not self.folder.is_dir():
                raise ClaimsError(f"{self.name}: there is no such folder")
        elif match := _REFERENCE.fullmatch(reference):
            self.repo, self.subfolder, self.revision = match.group("repo", "folder", "revision")
        else:
            raise ClaimsError(f"{reference!r} is neither a folder nor a hub id (owner/name[@revision])")

    def file(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ClaimsError(f"{self.name} names a file outside itself: {name!r}")
        if name not in self.fetched:
            path = self.folder / name if self.folder else self._download(name)
            if not path.is_file():
                raise Missing(f"{self.name} has no {name}")
            self.fetched[name] = path
        return self.fetched[name]

    def optional(self, name: str) -> Path | None:
        try:
            return self.file(name)
        except Missing:
            return None

    def pinned(self) -> str:
        """A reference that will always mean the files fetched here."""
        return str(self.folder or f"{self.name}@{self.revision}")

    def identity(self) -> dict[str, object]:
        """What a reader needs to get the same bytes: the commit, or a hash of each file that was read."""
        if self.folder:
            self._hashes |= {n: sha256(p) for n, p in self.fetched.items() if n not in self._hashes}
            return {"name": self.name, "sha256": dict(sorted(self._hashes.items()))}
        return {"name": self.name, "revision": self.revision}

    def _download(self, name: str) -> Path:
        name = f"{self.subfolder}/{name}" if self.subfolder else name
        missing = Missing(
            f"{self.repo} has no {name} at {self.revision or 'main'}: check the id and revision"
        )
        if (
            try_to_load_from_cache(self.repo, name, revision=self.revision) is _CACHED_NO_EXIST
            and self.fetched
        ):
            raise missing
        try:
            path = Path(hf_hub_download(self.repo, name, revision=self.revision))
        except HFValidationError as error:
            raise ClaimsError(f"{self.name}: {error}") from None
        except (OSError, EntryNotFoundError) as error:
            cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404:
                raise missing from None
            raise ClaimsError(self._remedy(name, status, error)) from None
        self.revision = path.parents[len(Path(name).parts) - 1].name
        return path

    def _remedy(self, name: str, status: int | None, error: Exception) -> str:
        if status in (401, 403):
            return (
                f"no access to {self.repo} (HTTP {status}). Accept its licence at "
                f"https://huggingface.co/{self.repo}, log in with `hf auth login`, "
                "or use --subject smollm2-360m, which needs no token"
            )
        if isinstance(error, LocalEntryNotFoundError):
            return f"{self.repo}: {name} is not cached and the hub cannot be reached. Go online once"
        cause = getattr(error, "strerror", None) or type(error).__name__
        return f"{self.repo}: the download of {name} failed ({cause}). Check disk and network, then rerun"
