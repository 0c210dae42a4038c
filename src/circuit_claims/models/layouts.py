"""Reads transcoders in each layout that circuit-tracer publishes, under one set of tensor names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qs, urlparse
from zipfile import BadZipFile

import numpy as np
import torch
import yaml
from pydantic import BaseModel, PositiveInt, field_validator
from safetensors import SafetensorError, safe_open
from torch import Tensor

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, read_text
from circuit_claims.models.architectures import INPUT_HOOKS, OUTPUT_HOOKS
from circuit_claims.models.hub import Missing, Repository

ALIASES = {"gemma": "mwhanna/gemma-scope-transcoders", "llama": "mntss/transcoder-Llama-3.2-1B"}
# Other names that a tensor is stored under, and whether it is then transposed.
_STORED_AS = {
    "W_enc": [("w_enc", True)],
    "W_dec": [("w_dec", False)],
    "threshold": [("activation_function.threshold", False)],
    "W_skip": [("affine_skip_connection", True)],
}


class Config(BaseModel):
    """config.yaml. `layers`, `n_layers` and `corpus_share` are ours: `train` covers only some layers."""

    model_kind: Literal["transcoder_set", "cross_layer_transcoder"]
    feature_input_hook: str
    feature_output_hook: str
    activation: Literal["relu", "jump_relu", "jumprelu", "topk"] | None = None
    k: PositiveInt | None = None
    transcoders: list[str] | None = None
    layers: list[int] | None = None
    n_layers: int | None = None
    corpus_share: dict[str, float] = {}

    @field_validator("feature_input_hook", "feature_output_hook")
    @classmethod
    def _known_hook(cls, hook: str, info: Any) -> str:
        known = INPUT_HOOKS[:-1] if info.field_name == "feature_input_hook" else OUTPUT_HOOKS
        if hook not in known:
            raise ValueError(f"hook {hook!r} is not supported: use one of {', '.join(known)}")
        return hook


class TranscoderFiles:
    """Fetches a layer's file when one of its tensors is first read."""

    def __init__(self, reference: str, k: int | None = None) -> None:
        self.repository = Repository(ALIASES.get(reference, reference))
        self.name = self.repository.name
        self._elsewhere: dict[str, Repository] = {}
        with explained(f"{self.name}/config.yaml"):
            try:
                settings = yaml.safe_load(read_text(self.repository.file("config.yaml")))
            except yaml.YAMLError as error:
                raise ValueError(" ".join(str(error).split())) from None
            self.config = Config.model_validate(settings)
            if (self.config.activation == "topk") != (self.config.k is not None):
                raise ValueError("`activation: topk` and `k` go together")
        self.cross_layer = self.config.model_kind == "cross_layer_transcoder"
        if self.cross_layer and self.config.transcoders:
            raise ClaimsError(f"{self.name}: cross-layer transcoders must be W_enc_N and W_dec_N files")

    def identity(self) -> dict[str, object]:
        listed = [repository.identity() for repository in self._elsewhere.values()]
        return self.repository.identity() | ({"listed": listed} if listed else {})

    def path(self, layer: int, tensor: str = "W_enc") -> Path:
        if self.cross_layer:
            return self.repository.file(f"{'W_dec' if tensor == 'W_dec' else 'W_enc'}_{layer}.safetensors")
        if not self.config.transcoders:
            return self.repository.file(f"layer_{layer}.safetensors")
        uri = urlparse(self.config.transcoders[layer])
        if uri.scheme != "hf":
            return self.repository.file(self.config.transcoders[layer])
        repo, _, file = uri.path.lstrip("/").partition("/")
        reference = "@".join([f"{uri.netloc}/{repo}", *parse_qs(uri.query).get("revision", [])])
        return self._elsewhere.setdefault(reference, Repository(reference)).file(file)

    def tensor(self, layer: int, name: str, rows: Sequence[int] | None = None) -> Tensor:
        """W_enc [features, d_model], W_dec [features, (layers,) d_model], W_skip [out, in], or a vector."""
        path = self.path(layer, name)
        keys = (
            [(f"{name}_{layer}", False)] if self.cross_layer else [(name, False), *_STORED_AS.get(name, [])]
        )
        try:
            tensor = _read_npz(path, name, rows) if path.suffix == ".npz" else _read(path, keys, rows)
        except (SafetensorError, BadZipFile, OSError, ValueError, IndexError, EOFError) as error:
            raise ClaimsError(f"{self.name}: {path.name} is corrupt ({error}): get it again") from None
        if tensor is None:
            raise Missing(f"{self.name}: {path.name} has no tensor {name}: get it again")
        # An infinite threshold is a way to switch a feature off.
        if (tensor.isnan() if name == "threshold" else ~tensor.isfinite()).any():
            raise ClaimsError(f"{self.name}: {name} in {path.name} holds NaN or infinity: get it again")
        return tensor

    def optional(self, layer: int, name: str) -> Tensor | None:
        self.path(layer, name)
        try:
            return self.tensor(layer, name)
        except Missing:
            return None


def _read(path: Path, keys: list[tuple[str, bool]], rows: Sequence[int] | None) -> Tensor | None:
    with safe_open(path, framework="pt") as file:
        stored = file.keys()
        if "log_thresholds" in stored:
            raise ValueError("log_thresholds is not a supported way to store thresholds")
        for key, transposed in keys:
            if key in stored:
                mapped: Tensor = file.get_tensor(key).T if transposed else file.get_tensor(key)
                return mapped if rows is None else mapped[list(rows)]
    return None


def _read_npz(path: Path, name: str, rows: Sequence[int] | None) -> Tensor | None:
    with np.load(path, allow_pickle=False) as file:
        if name not in file:
            return None
        tensor = torch.from_numpy(file[name].T if name == "W_enc" else file[name])
        return tensor if rows is None else tensor[list(rows)]
