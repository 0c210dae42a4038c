"""How an attribution graph names its dictionary, in `scan`: Neuronpedia and circuit-tracer do it differently."""

import re
from dataclasses import dataclass
from pathlib import Path

from circuit_claims.models.dictionary import Dictionary


@dataclass(frozen=True)
class SourceSet:
    """A dictionary whose features Neuronpedia hosts."""

    model: str
    name: str
    repositories: tuple[str, ...]
    """Its copies on the hub."""
    is_default: bool = True
    """Whether a link or a graph means this set when it names the model alone."""


HOSTED = (
    SourceSet(
        "gemma-2-2b",
        "gemmascope-transcoder-16k",
        ("mwhanna/gemma-scope-transcoders", "mntss/gemma-scope-transcoders"),
    ),
    SourceSet("gemma-2-2b", "clt-hp", ("mntss/clt-gemma-2-2b-2.5M",), is_default=False),
    SourceSet("qwen3-4b", "transcoder-hp", ("mwhanna/qwen3-4b-transcoders",)),
)


def hosted_as(dictionary: Dictionary) -> SourceSet | None:
    return next((each for each in HOSTED if dictionary.name in each.repositories), None)


def for_neuronpedia(dictionary: Dictionary) -> str:
    """Neuronpedia's id of the model, which may hold no slash."""
    if hosted := hosted_as(dictionary):
        return hosted.model
    # Under the model's bare name, Neuronpedia would label these features with those of its default set.
    return _plain(f"{Path(dictionary.checkpoint.name).name}-{Path(dictionary.name).name}")


def for_viewer(dictionary: Dictionary) -> str:
    """The hub id from which circuit-tracer's viewer gets examples, with two slashes before a subfolder."""
    if Path(dictionary.pinned() or "").is_absolute():
        return _plain(Path(dictionary.name).name)  # a path would be taken for a hub id
    owner, repository, *subfolder = dictionary.name.split("/", 2)
    return "//".join([f"{owner}/{repository}", *subfolder])


def is_of(dictionary: Dictionary, scan: str, source_set: str | None) -> bool:
    """Whether a graph that is named so, in either way, numbers its features as this dictionary does."""
    hosted = hosted_as(dictionary)
    name, _, revision = scan.replace("//", "/").partition("@")
    if name == dictionary.name:
        is_a_commit = re.fullmatch(r"[0-9a-f]{40}", revision)
        return not is_a_commit or dictionary.pinned() == f"{name}@{revision}"
    if hosted is None:
        return False
    if name == hosted.model:
        return source_set == hosted.name if source_set else hosted.is_default
    return name in hosted.repositories


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9_.-]", "-", name.lower())
