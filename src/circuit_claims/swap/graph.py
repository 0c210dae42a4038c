"""circuit-tracer's attribution graph for a member's prompt: as viewer JSON, and boiled down for the report."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from circuit_claims.engine.reference import ReferenceEngine
from circuit_claims.errors import NotTested
from circuit_claims.files import slug, write
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.swap.study import Study, fill

MAX_FEATURES = 4096
_BATCH = 64


def attribute(engine: ReferenceEngine, study: Study, member: str) -> Any:
    from circuit_tracer import attribute

    model = engine.covering(set(engine.dictionary.layers))
    return attribute(
        engine.tokens(study.prompt(member)), model, batch_size=_BATCH, max_feature_nodes=MAX_FEATURES
    )


def _member_positions(engine: ReferenceEngine, study: Study, member: str) -> Tensor:
    """The tokens that overlap the member's text."""
    prompt, start = study.prompt(member), fill(study.template, "\0").index("\0")
    offsets = engine.vocabulary.tokenizer.backend_tokenizer.encode(prompt, add_special_tokens=False).offsets
    shift = len(engine.vocabulary.prompt(prompt)) - len(offsets)
    return torch.tensor(
        [i + shift for i, (a, b) in enumerate(offsets) if a < start + len(member) and b > start]
    )


def summarise(graph: Any, engine: ReferenceEngine, study: Study, member: str) -> dict[str, Any]:
    """Shares are of summed absolute edge weight, and keep their sign."""
    own = study.members[member]
    token = engine.vocabulary.text((int(graph.logit_token_ids[0]),))
    if not token.strip() or not study.groups[own].answer.startswith(token.strip()):
        raise NotTested(f"the top token, {token!r}, does not begin the answer")
    features = graph.active_features[graph.selected_features].cpu()
    n_layers, n_pos, n = graph.cfg.n_layers, graph.n_pos, len(features)
    # Sources, in the graph's order: features, an error term for each layer and position, then embeddings.
    layer = torch.cat(
        [features[:, 0], torch.arange(n_layers).repeat_interleave(n_pos), torch.full((n_pos,), -1)]
    )
    position = torch.cat([features[:, 1], torch.arange(n_pos).repeat(n_layers + 1)])
    edges = graph.adjacency_matrix.float().cpu()[:, : len(layer)]
    is_feature, at_last = torch.arange(len(layer)) < n, position == n_pos - 1
    in_supernode = torch.zeros_like(is_feature)
    in_supernode[:n] = torch.tensor(
        [(at, i) in engine.subject.supernode(own) for at, _, i in features.tolist()]
    )
    in_supernode &= at_last
    covered = torch.isin(layer, torch.tensor(list(engine.dictionary.layers)))
    at_member = torch.isin(position, _member_positions(engine, study, member))

    def share(part: Tensor, whole: Tensor) -> float:
        return round(float(part.sum() / whole.abs().sum().clamp(min=1e-30)), 4)

    into_answer, into_supernode = edges[len(layer)], edges[: len(layer)][in_supernode].sum(0)
    readers = is_feature & at_last
    carried = edges[: len(layer)][readers][:, at_member].abs()
    sources = {
        "supernode": in_supernode,
        "other features": is_feature & ~in_supernode,
        "error terms": ~is_feature & covered,
        "MLPs with no transcoder": ~covered & (layer >= 0),
        "embeddings": layer < 0,
    }
    return {
        "member": member,
        "token": token,
        "answer_from": {name: share(into_answer[mask], into_answer) for name, mask in sources.items()},
        "supernode_from_member": share(into_supernode[at_member], into_supernode),
        "read_at": {
            str(at): share(carried[:, layer[at_member] == at], carried) for at in range(-1, n_layers)
        },
        "arrives_at": {
            str(at): share(carried[layer[readers] == at], carried) for at in engine.dictionary.layers
        },
    }


def export(graph: Any, engine: ReferenceEngine, study: Study, member: str, folder: Path) -> Path:
    """The pruned graph, with the supernodes that survive pinned, in a folder that the viewer can serve."""
    from circuit_tracer.utils.create_graph_files import create_graph_files

    assert isinstance(engine.dictionary, Transcoders)
    name = slug(f"{engine.subject.name}-{study.name}-{member}")
    with tempfile.TemporaryDirectory() as scratch:
        create_graph_files(graph, name, scratch, engine.dictionary.name)
        pruned = json.loads(Path(scratch, f"{name}.json").read_bytes())
    kept = {node["node_id"] for node in pruned["nodes"] if "transcoder" in node["feature_type"]}
    supernodes = [
        [group, *ids]
        for group, features in engine.subject.supernodes.items()
        if (ids := [id for layer, i in features if (id := f"{layer}_{i}_{graph.n_pos - 1}") in kept])
    ]
    answer = [node["node_id"] for node in pruned["nodes"] if node["is_target_logit"]]
    pruned["qParams"] |= {
        "pinnedIds": answer + [id for _, *ids in supernodes for id in ids],
        "supernodes": supernodes,
    }
    if engine.subject.on_neuronpedia:  # it takes `scan` for its own id of the model
        details = {"neuronpedia_source_set": "gemmascope-transcoder-16k"}
        pruned["metadata"] |= {"scan": "gemma-2-2b", "feature_details": details}
    write(folder / f"{name}.json", json.dumps(pruned))
    listed = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
    index = [
        each["metadata"] for each in listed if isinstance(each, dict) and {"metadata", "nodes"} <= each.keys()
    ]
    write(folder / "graph-metadata.json", json.dumps({"graphs": index}))
    return folder / f"{name}.json"
