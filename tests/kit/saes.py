"""What the tests of saved dictionaries share: small models, one edited prompt, and a hub that lists files."""

import json
import zlib
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from circuit_claims import Edit, Request, Watch
from circuit_claims.engine.fast import FastEngine
from circuit_claims.spec.subject import Subject
from tests.kit import tiny

SAELENS = Path(__file__).parents[1] / "data/saelens"
WIDTH, FEATURES = 16, 12
PROMPT = "a test"
EDITS = {2: {0: 4.0, 5: 0.0, 7: -2.0}, -1: {1: 3.0, 2: 0.0, 3: 0.0}}
"""By position and feature, the values that each layer's features are given."""
_CHANGES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "llama": {"attention_bias": False, "mlp_bias": False},
}


def save_model(folder, kind):
    """With weights that are the same under any version of torch or transformers."""
    file = tiny.save_model(folder, kind, hidden_size=WIDTH, **_CHANGES.get(kind, {})) / "model.safetensors"
    weights = {}
    for name, tensor in load_file(file).items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tensor.shape)
        is_gain = ("norm" in name or "ln_" in name) and name.endswith("weight")
        weights[name] = torch.tensor(noise * 0.25 + is_gain, dtype=torch.float32)
    save_file(weights, file, {"format": "pt"})
    return folder


def randomize(dictionary):
    """Biases, norms, gates and skips all matter, and some thresholds are negative."""
    for parameter in dictionary.parameters():
        parameter.data = torch.randn_like(parameter) * 0.4
    return dictionary


def edited(activations):
    """A copy of a layer's activations, by position and feature, with EDITS made."""
    activations = activations.clone()
    for position, values in EDITS.items():
        for feature, value in values.items():
            activations[position, feature] = value
    return activations


def engine(model, dictionary, **keys):
    return FastEngine(Subject(name="test", model=str(model), transcoders=str(dictionary), **keys))


def request(layers):
    """Makes EDITS in each layer, and watches all its features after position 0."""
    edits = [
        Edit(features=[(layer, feature)], position=position, value=value)
        for layer in layers
        for position, values in EDITS.items()
        for feature, value in values.items()
    ]
    watch = [
        Watch(name=f"{layer} {position}", features=[(layer, i) for i in range(FEATURES)], position=position)
        for layer in layers
        for position in range(1, len(PROMPT) + 1)
    ]
    return Request(prompt=PROMPT, edits=edits, watch=watch, attention="free")


def numbers(activations, logits, rebuilt, real):
    """What a library gives: the first two with EDITS made, the others on the clean prompt's last token."""
    top = logits.softmax(-1).topk(5)
    return {
        "activations": {str(layer): each[1:].flatten().tolist() for layer, each in activations.items()},
        "tokens": top.indices.tolist(),
        "probabilities": top.values.tolist(),
        "error": (
            (torch.cat(rebuilt) - torch.cat(real)).square().sum() / torch.cat(real).square().sum()
        ).item(),
    }


def assert_gives(engine, expected):
    layers = [int(layer) for layer in expected["activations"]]
    [measured] = engine.measure([request(layers)])
    for layer, theirs in expected["activations"].items():
        ours = [a for name, row in measured.activations.items() if name.split()[0] == layer for a in row]
        assert 0 < sum(a != 0 for a in theirs) < len(theirs)
        assert ours == pytest.approx(theirs, abs=1e-4, rel=1e-4)
    assert [token.id for token in measured.top_tokens] == expected["tokens"]
    assert [token.p for token in measured.top_tokens] == pytest.approx(expected["probabilities"], rel=2e-4)
    assert engine.reconstruction_errors([PROMPT], layers) == pytest.approx([expected["error"]], 1e-3, 1e-4)


def change_config(folder, **changes):
    """Of a key that is under `metadata`, there."""
    settings = json.loads((folder / "cfg.json").read_text())
    for key, value in changes.items():
        (settings["metadata"] if key in settings.get("metadata", ()) else settings)[key] = value
    (folder / "cfg.json").write_text(json.dumps(settings))


def list_files(hub):
    """Makes the hub answer the calls by which huggingface_hub lists a repository."""

    class Listing(hub.RequestHandlerClass):
        def do_GET(self):
            parts = urlparse(self.path).path.split("/")
            if parts[1] != "api" or (name := "/".join(parts[3:5])) not in hub.repositories:
                return super().do_GET()
            folder, commit = hub.repositories[name]
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            if parts[5] == "tree":
                answer = [
                    {"type": "file", "path": file, "oid": "0" * 40, "size": (folder / file).stat().st_size}
                    for file in files
                ]
            else:
                answer = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            body = json.dumps(answer).encode()
            self._reply(200, {"Content-Length": len(body)})
            self.wfile.write(body)

    hub.RequestHandlerClass = Listing
