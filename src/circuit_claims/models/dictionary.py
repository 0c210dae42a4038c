"""Features: how each is read from a layer, and what it writes back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from circuit_claims.errors import ClaimsError
from circuit_claims.files import read_text
from circuit_claims.models.anatomy import layer_of
from circuit_claims.models.architectures import linear_weight
from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.models.coding import Coding
from circuit_claims.models.layouts import DictionaryFiles, TranscoderFiles
from circuit_claims.models.rows import RowCache, indices
from circuit_claims.spec.edits import Feature
from circuit_claims.spec.sites import KIND_OF_HOOK, Site

Encoder = Callable[[Float[Tensor, "token d_in"]], Float[Tensor, "token feature"]]
CORPUS_MEMBERS = "corpus-members.txt"
"""Beside the weights, with a name on each line."""
_CPU_ROW_BYTES = 1 << 28
_COMPETING_VALUES = 1 << 25
"""Where features compete, all are computed: this many values at a time, whatever the batch."""
_GPU_ROW_SHARE = 16
"""Rows that are kept between batches take at most one part in this many of a GPU's memory."""


@dataclass
class Dictionary(ABC):
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    name: str
    input_hook: str
    output_hook: str
    layers: Sequence[int]
    k: int | None = None
    """Where features compete, as in TopK: the most that are active in a layer at a time."""
    silent_positions: int = 0
    """How many of a prompt's first tokens read as zero. That is circuit-tracer's convention, for its dictionaries."""

    @abstractmethod
    def size(self, layer: int) -> int: ...

    @abstractmethod
    def encoder(self, layer: int, features: Sequence[int] | None = None) -> Encoder:
        """Holds only these features' rows, or with None the whole layer's."""

    @abstractmethod
    def decoder(
        self, model: nn.Module | None, layer: int, features: Sequence[int]
    ) -> Float[Tensor, "feature span d_model"]:
        """What a unit of each feature adds at each of `layers_written`. Only neurons need the model's decoder."""

    def site(self, hook: str, layer: int) -> Site:
        """In a parallel block, the stream that a dictionary reads in mid-block is the MLP's input."""
        kind = KIND_OF_HOOK[hook]
        return Site("mlp_in" if kind == "resid_mid" and self.checkpoint.anatomy.is_parallel else kind, layer)

    def input_site(self, layer: int) -> Site:
        return self.site(self.input_hook, layer)

    def output_site(self, layer: int) -> Site:
        return Site(KIND_OF_HOOK[self.output_hook], layer)

    def layer_writing(self, site: int) -> int:
        """The layer whose output is the site with this number."""
        return layer_of(site) - layer_of(self.checkpoint.anatomy.number(self.output_site(0)))

    def input_of(self, output: int) -> int:
        """The number of the site that is read by the features that write to this one."""
        return self.checkpoint.anatomy.number(self.input_site(self.layer_writing(output)))

    def layers_written(self, layer: int) -> range:
        return range(layer, layer + 1)

    def coding(self, layer: int) -> Coding:
        return Coding()

    @abstractmethod
    def fingerprint(self) -> str:
        """Tells this dictionary from any other in which the same ids would mean something else."""

    def threshold(self, layer: int) -> Float[Tensor, " feature"] | None:
        """JumpReLU's, where the features have one."""
        return None

    def bar(self, layer: int, pre: Float[Tensor, "token feature"]) -> Float[Tensor, "token feature"]:
        """The pre-activation at which each feature starts to fire, given all of the layer's."""
        if self.coding(layer).k:
            return self.coding(layer).bar(pre)
        return torch.zeros_like(pre) if (fixed := self.threshold(layer)) is None else fixed.expand_as(pre)

    def identity(self) -> dict[str, object]:
        return {"name": self.name}

    def pinned(self) -> str | None:
        return None

    def caveat(self) -> str | None:
        """For the note of a subject that uses this dictionary."""
        return None

    def trained_on(self) -> list[str]:
        """The members that its corpus is known to name."""
        return []

    def downloads_beyond(self, layers: Iterable[int]) -> bool:
        """Whether using every layer would fetch more than these."""
        return False

    def check(self, features: Iterable[Feature]) -> None:
        for layer, index in features:
            if layer not in self.layers:
                raise ClaimsError(
                    f"feature [{layer}, {index}]: {self.name} has no layer {layer}: "
                    f"use one of {', '.join(map(str, self.layers))}"
                )
            if index >= self.size(layer):
                raise ClaimsError(
                    f"feature [{layer}, {index}] is out of range: {self.name} numbers them "
                    f"from 0 to {self.size(layer) - 1}"
                )


class Neurons(Dictionary):
    """The MLP's own neurons, which are signed and never zero."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        layers = range(checkpoint.anatomy.depth)
        super().__init__(checkpoint, device, dtype, "MLP neurons", "mlp.hook_post", "mlp.hook_out", layers)

    def size(self, layer: int) -> int:
        self.checkpoint.anatomy.check(self.input_site(layer))
        return self.checkpoint.anatomy.layers[layer].neurons

    def encoder(self, layer: int, features: Sequence[int] | None = None) -> Encoder:
        chosen = slice(None) if features is None else indices(features, self.device)
        return lambda x: x[:, chosen]

    def decoder(
        self, model: nn.Module | None, layer: int, features: Sequence[int]
    ) -> Float[Tensor, "feature 1 d_model"]:
        assert model is not None
        names = self.checkpoint.architecture
        projection = model.get_submodule(f"{names.blocks}.{layer}.{names.mlp_out}")
        return linear_weight(projection).T[indices(features, self.device), None]

    def fingerprint(self) -> str:
        return f"neurons of {self.checkpoint.shape}"

    def caveat(self) -> str:
        return "The features are MLP neurons, so selectivity is judged by a ratio, not by the post's rule."


def site_width(site: Site, checkpoint: Checkpoint) -> int:
    """With all its heads side by side."""
    return checkpoint.anatomy.heads(site.kind, site.layer) * checkpoint.anatomy.width(site.kind, site.layer)


def width_misfit(name: str, width: int, site: Site, checkpoint: Checkpoint) -> ClaimsError:
    of_heads = f" in the heads' outputs (here {site_width(site, checkpoint)})" if site.kind == "z" else ""
    return checkpoint.misfit(name, f"width {width}{of_heads}")


class Transcoders(Dictionary):
    """Trained features. An SAE counts as a transcoder whose input and output are the same site."""

    value_bias: Callable[[int, bool], Tensor]
    """Of a layer's heads, with or without its norm's share. The engine that has the model's weights sets it."""

    def __init__(
        self, files: DictionaryFiles, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
    ):
        self.files = files
        config, depth = self.files.config, checkpoint.config.num_hidden_layers
        hooks = config.feature_input_hook, config.feature_output_hook
        super().__init__(checkpoint, device, dtype, self.files.name, *hooks, config.layers or range(depth))
        self.k = max(files.coding(layer).k or 0 for layer in self.layers) or None
        self.silent_positions = checkpoint.silent_positions if isinstance(files, TranscoderFiles) else 0
        self._sizes: dict[int, int] = {}
        self._thresholds: dict[int, Tensor | None] = {}
        budget = _CPU_ROW_BYTES
        if device.type == "cuda":
            budget = torch.cuda.get_device_properties(device).total_memory // _GPU_ROW_SHARE
        self.cache = RowCache(budget)
        made_for = config.n_layers or len(config.transcoders or ()) or depth
        if made_for != depth:
            raise self._misfit(f"{made_for} layers")

    def _misfit(self, made_for: str) -> ClaimsError:
        return self.checkpoint.misfit(self.name, made_for)

    def coding(self, layer: int) -> Coding:
        coding = self.files.coding(layer)
        if not coding.processing.folded_values:
            return coding
        return replace(coding, value_bias=lambda: self.value_bias(layer, coding.processing.folded_norm))

    def site_width(self, layer: int) -> int:
        return site_width(self.input_site(layer), self.checkpoint)

    def _columns(self, layer: int) -> range:
        """Those of its site that the layer's features read and write."""
        return self.files.coding(layer).processing.columns or range(self.site_width(layer))

    def tensor(self, layer: int, name: str, rows: Sequence[int] | None = None) -> Tensor:
        return self.files.tensor(layer, name, rows).to(self.device, self.dtype)

    def layers_written(self, layer: int) -> range:
        return range(layer, self.checkpoint.config.num_hidden_layers if self.files.cross_layer else layer + 1)

    def threshold(self, layer: int) -> Float[Tensor, " feature"] | None:
        if layer not in self._thresholds:
            self._thresholds[layer] = self._read_threshold(layer)
        return self._thresholds[layer]

    def _read_threshold(self, layer: int) -> Tensor | None:
        threshold = self.files.optional(layer, "threshold")
        if threshold is None and self.files.config.activation in ("jump_relu", "jumprelu"):
            raise ClaimsError(f"{self.name}: layer {layer} has no threshold: get it again")
        if threshold is None:
            return None
        return threshold.to(self.device, self.dtype, copy=True).expand(self.size(layer))

    def size(self, layer: int) -> int:
        if layer not in self._sizes:
            width = self.files.tensor(layer, "W_enc", [0]).shape[1]
            if width != len(self._columns(layer)):
                raise width_misfit(self.name, width, self.input_site(layer), self.checkpoint)
            self._sizes[layer] = len(self.files.tensor(layer, "b_enc"))
        return self._sizes[layer]

    def encoder(self, layer: int, features: Sequence[int] | None = None) -> Encoder:
        coding = self.coding(layer)
        if features is None:  # a search reads each whole layer once, so nothing is gained by keeping it
            chosen: slice | Tensor = slice(None)
            W_enc, b_enc = self.tensor(layer, "W_enc"), self.tensor(layer, "b_enc")
        else:
            chosen = indices(features, self.device)
            rows = None if coding.k else features  # whether a feature wins depends on all the others
            W_enc, b_enc = (self.cache.get(self.tensor, layer, name, rows) for name in ("W_enc", "b_enc"))
        threshold = self.threshold(layer)
        floor = 0.0 if threshold is None else threshold[chosen]

        def encode(x: Tensor) -> Tensor:
            seen = self._seen(layer, x)
            if coding.k:
                distinct, places = _without_repeats(seen)
                parts = distinct.split(max(1, _COMPETING_VALUES // len(W_enc)))
                return torch.cat([coding.winners(linear(part, W_enc, b_enc), chosen) for part in parts])[
                    places
                ]
            pre = linear(seen, W_enc, b_enc)
            return pre * (pre > floor)  # a product, so that NaN stays NaN

        return encode

    def _seen(self, layer: int, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """What the encoder's matrix is applied to."""
        coding = self.coding(layer)
        x = coding.prepared(x)
        return x - self.cache.get(self.tensor, layer, "b_dec") if coding.subtracts_b_dec else x

    def decoder(
        self, model: nn.Module | None, layer: int, features: Sequence[int]
    ) -> Float[Tensor, "feature span d_model"]:
        rows, columns = self._decoder_rows(layer, features), self._columns(layer)
        width = self.site_width(layer)
        return rows if len(columns) == width else pad(rows, (columns.start, width - columns.stop))

    def _decoder_rows(self, layer: int, features: Sequence[int]) -> Float[Tensor, "feature span d_out"]:
        W_dec = self.cache.get(self.tensor, layer, "W_dec", features)
        if W_dec.shape[-1] != len(self._columns(layer)):
            raise self._misfit(f"width {W_dec.shape[-1]}")
        if self.files.cross_layer and layer + W_dec.shape[1] != self.checkpoint.config.num_hidden_layers:
            raise self._misfit(f"{layer + W_dec.shape[1]} layers")
        return W_dec if self.files.cross_layer else W_dec[:, None]

    def preactivations(self, layer: int, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token feature"]:
        return linear(self._seen(layer, x), self.tensor(layer, "W_enc"), self.tensor(layer, "b_enc"))

    def headroom(self, layer: int, x: Tensor) -> Float[Tensor, "token feature"]:
        """How far each feature is above the point at which it fires; negative where it is off."""
        pre = self.preactivations(layer, x)
        return pre - self.bar(layer, pre)

    def reconstruct(self, layer: int, inputs: dict[int, Tensor]) -> Float[Tensor, "token d_model"]:
        """The layer's output as the dictionary has it. Cross-layer sets need each earlier layer's input."""
        sources = range(layer + 1) if self.files.cross_layer else [layer]
        return self.decode(layer, inputs[layer], {each: self.encoder(each)(inputs[each]) for each in sources})

    def decode(self, layer: int, x: Tensor, features: dict[int, Tensor]) -> Float[Tensor, "token d_out"]:
        """From the layer's input, and the activations of every feature of each layer that writes to it."""
        output = self.tensor(layer, "b_dec").expand(len(x), -1)
        if (W_skip := self.files.optional(layer, "W_skip")) is not None:
            output = output + self.coding(layer).as_trained(x) @ W_skip.to(output).T
        for source, activations in features.items():
            active = activations.any(0).nonzero()[:, 0].tolist()
            output = output + activations[:, active] @ self._decoder_rows(source, active)[:, layer - source]
        return self.coding(layer).restored(output, x)

    def fingerprint(self) -> str:
        return self.files.fingerprint(self.layers)

    def identity(self) -> dict[str, object]:
        return self.files.identity()

    def pinned(self) -> str:
        return self.files.pinned()

    def caveat(self) -> str | None:
        return self.files.caveat()

    def trained_on(self) -> list[str]:
        listed = self.files.repository.at_hand(CORPUS_MEMBERS)
        return read_text(listed).splitlines() if listed else []

    def downloads_beyond(self, layers: Iterable[int]) -> bool:
        listed = any(entry.startswith("hf://") for entry in self.files.config.transcoders or ())
        return (listed or not self.files.repository.folder) and not set(self.layers) <= set(layers)


def _without_repeats(rows: Float[Tensor, "token d_model"]) -> tuple[Tensor, Tensor | slice]:
    """The rows less those that repeat the one before, and the index that restores them.

    At the site of an SAE's first edit, each edited token is still a copy of its clean one.
    """
    if rows.device.type != "cpu":  # a GPU would have to be waited for
        return rows, slice(None)
    is_new = torch.ones(len(rows), dtype=torch.bool)
    is_new[1:] = (rows[1:] != rows[:-1]).any(1)
    return rows[is_new], is_new.cumsum(0) - 1
