"""What someone pinned and grouped in an attribution graph, from a Neuronpedia link or the graph's JSON file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote_plus, urlparse

from pydantic import BaseModel, Field, Json

from circuit_claims.files import explained, read_text


@dataclass(frozen=True)
class Supernode:
    label: str
    ids: list[str]


@dataclass(frozen=True)
class Selection:
    pinned: list[str]
    supernodes: list[Supernode]
    scan: str
    """The graph's name for its model or dictionary."""
    source_set: str | None = None
    """Neuronpedia's name for its dictionary."""
    features_of: str | None = None
    """The dictionary's fingerprint, in a graph that we wrote."""
    node_types: dict[str, set[str]] | None = None
    """By id, which an error node may share with a feature. A link does not give these."""


class _Picked(BaseModel):
    pinned: list[str] | str | None = Field(None, alias="pinnedIds")
    supernodes: list[list[str]] | Json[list[list[str]]] | None = None

    def pinned_ids(self) -> list[str]:
        ids = self.pinned.split(",") if isinstance(self.pinned, str) else self.pinned or []
        return [id for id in ids if id]

    def labelled(self) -> list[Supernode]:
        return [Supernode(entry[0], entry[1:]) for entry in self.supernodes or [] if entry]


class _Details(BaseModel):
    neuronpedia_source_set: str | None = None
    source_urls: list[str] = []


class _Metadata(BaseModel):
    scan: str
    features_of: str | None = None
    feature_details: _Details = _Details()
    info: _Details = _Details()

    def source_set(self) -> str | None:
        """Graphs give it in one of three places."""
        if named := self.feature_details.neuronpedia_source_set or self.info.neuronpedia_source_set:
            return named
        for url in self.info.source_urls:
            if page := re.search(r"neuronpedia\.org/[^/]+/(?P<source_set>[\w.-]+)", url):
                return page["source_set"]
        return None


class _Node(BaseModel):
    node_id: str
    feature_type: str


class _Graph(BaseModel):
    metadata: _Metadata
    picked: _Picked = Field(alias="qParams")
    nodes: list[_Node]


def is_link(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def read_selection(source: str) -> Selection:
    with explained(source.partition("?")[0]):
        return _from_link(source) if is_link(source) else _from_file(Path(source).expanduser())


def _from_link(link: str) -> Selection:
    url = urlparse(link)
    page = re.fullmatch(r"/(?P<model>[^/]+)/graph/?", url.path)
    if page is None:
        raise ValueError(
            "the link does not say which model it is for, as neuronpedia.org/MODEL/graph does: "
            "save the graph, and pass its JSON file"
        )
    query = {key: values[0] for key, values in parse_qs(url.query).items()}
    # Not from `query`, since a label may hold a bare & or #.
    onwards = re.search(r"[?&]supernodes=([^&].*)", link)
    try:
        supernodes = json.JSONDecoder().raw_decode(unquote_plus(onwards[1]))[0] if onwards else None
        picked = _Picked.model_validate({"pinnedIds": query.get("pinnedIds"), "supernodes": supernodes})
    except ValueError:
        raise ValueError(
            "the link's supernodes are cut short or garbled: copy all of it, in quotes"
        ) from None
    if not picked.pinned_ids() and not picked.labelled():
        raise ValueError(
            "the link holds no node ids, as one to a saved subgraph does not: "
            "export the graph with its subgraph loaded, and pass that JSON file"
        )
    return Selection(picked.pinned_ids(), picked.labelled(), page["model"], query.get("sourceSet"))


def _from_file(path: Path) -> Selection:
    stored = json.loads(read_text(path))
    if not isinstance(stored, dict) or not {"metadata", "qParams", "nodes"} <= stored.keys():
        raise ValueError("not an attribution graph: it needs metadata, qParams and nodes")
    if isinstance(stored["qParams"], dict):  # the viewer saves an empty selection as ""
        stored["qParams"] = {key: value for key, value in stored["qParams"].items() if value}
    graph = _Graph.model_validate(stored)
    picked, metadata = graph.picked, graph.metadata
    if not picked.pinned_ids() and not picked.labelled():
        raise ValueError("nothing is pinned in this graph: pin or group its features, and save it again")
    node_types: dict[str, set[str]] = {}
    for node in graph.nodes:
        node_types.setdefault(node.node_id, set()).add(node.feature_type)
    return Selection(
        picked.pinned_ids(),
        picked.labelled(),
        metadata.scan,
        metadata.source_set(),
        metadata.features_of,
        node_types,
    )
