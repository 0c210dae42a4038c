"""Reads supernodes that someone picked by hand, from a Neuronpedia graph link or a graph's JSON file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote_plus, urlparse

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, read_text
from circuit_claims.spec.request import Feature
from circuit_claims.swap.study import Study


def _selection(source: str) -> tuple[list[str], list[list[str]], set[str] | None]:
    """Pinned ids, labelled lists of ids and, from a file, which ids are features."""
    with explained(source[:80]):
        if urlparse(source).scheme in ("http", "https"):
            pinned: Any = parse_qs(urlparse(source).query).get("pinnedIds", [""])[0]
            # Not by parse_qs, since a label may hold a bare ampersand.
            rest = re.search(r"[?&]supernodes=([^&].*)", source)
            labelled = json.JSONDecoder().raw_decode(unquote_plus(rest[1]))[0] if rest else []
            features = None
        else:
            graph = json.loads(read_text(Path(source).expanduser()))
            try:
                pinned, labelled = (graph["qParams"].get(key) or [] for key in ("pinnedIds", "supernodes"))
                features = {
                    node["node_id"] for node in graph["nodes"] if "transcoder" in node["feature_type"]
                }
            except (KeyError, TypeError, AttributeError):
                raise ValueError("not an attribution graph: it needs qParams and nodes") from None
            labelled = json.loads(labelled) if isinstance(labelled, str) else labelled
        if not isinstance(labelled, list) or not all(isinstance(each, list) and each for each in labelled):
            raise ValueError("supernodes must be lists, each of a label and then ids")
    return pinned.split(",") if isinstance(pinned, str) else pinned, labelled, features


def read_supernodes(sources: Sequence[str], study: Study, n_layers: int) -> dict[str, tuple[Feature, ...]]:
    """Labels name the groups. `GROUP=SOURCE` gives a group the graph's only supernode, or all that is pinned."""
    groups = {name.casefold(): name for name in study.groups}
    found: dict[str, list[Feature]] = {name: [] for name in study.groups}
    labels = []
    for argument in sources:
        prefix, _, rest = argument.partition("=")
        group = groups.get(prefix.strip().casefold())
        pinned, labelled, features = _selection(rest if group else argument)
        labels += [str(each[0]) for each in labelled]
        chosen = [
            (groups[key], ids) for label, *ids in labelled if (key := str(label).strip().casefold()) in groups
        ]
        if group:
            chosen = [each for each in chosen if each[0] == group]
            if not chosen and len(labelled) > 1:
                raise ClaimsError(
                    f"the graph for {group} has several supernodes: label the right one {group!r}"
                )
            chosen = chosen or [(group, labelled[0][1:] if labelled else pinned)]
        for name, ids in chosen:
            # Embeddings start with E, error nodes have the feature -1, and logits lie past the last layer.
            matches = (
                re.fullmatch(r"(\d+)_(\d+)_\d+", str(id)) for id in ids if features is None or id in features
            )
            found[name] += [(int(m[1]), int(m[2])) for m in matches if m and int(m[1]) < n_layers]
    for name in (name for name, picked in found.items() if not picked):
        raise ClaimsError(
            f"the graph has no features for {name!r} (its labels: {', '.join(labels) or 'none'}). "
            f"Label a supernode with that name, or add --from-graph '{name}=LINK'"
        )
    return {name: tuple(dict.fromkeys(picked)) for name, picked in found.items()}
