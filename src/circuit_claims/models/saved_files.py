"""Reads the folders in which SAELens and sparsify save dictionaries, under our tensor names."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from torch import Tensor

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, read_text
from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.models.coding import Coding
from circuit_claims.models.hub import Missing, OutOfReach, Repository
from circuit_claims.models.layouts import Config, DictionaryFiles, Key, TranscoderFiles, read_safetensors
from circuit_claims.models.saelens_config import SaeLensConfig
from circuit_claims.models.saved import Saved
from circuit_claims.models.sparsify_config import SparsifyConfig
from circuit_claims.spec.hosted import ALIASES

LAYOUTS = (
    "These layouts load: circuit-tracer's (config.yaml and the files that it implies or lists), "
    "SAELens's (cfg.json and sae_weights.safetensors) and sparsify's (cfg.json and sae.safetensors). "
    "For the last two, name one dictionary's folder, or a folder that has one for each layer"
)
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte)")
_SCALING_FACTORS = ("scaling_factor", "finetuning_scaling_factor")
"""Some releases of SAELens saved one with every SAE. Unless it was fine-tuned, all its entries are one."""


def open_dictionary(reference: str, k: int | None, checkpoint: Checkpoint) -> DictionaryFiles:
    """In whichever layout it is. Only its configs are read."""
    try:
        return TranscoderFiles(reference, k)
    except (Missing, OutOfReach) as error:
        no_config = error
    repository = Repository(ALIASES.get(reference, reference))
    try:
        folders = repository.folders_with("cfg.json")
    except ClaimsError as error:
        if isinstance(no_config, OutOfReach):
            raise no_config from None
        raise ClaimsError(
            f"{repository.name} has no config.yaml, and its files cannot be listed: {error}"
        ) from None
    if folders:
        return SavedFiles(repository, folders, k, checkpoint)
    if isinstance(no_config, OutOfReach):
        raise no_config
    raise Missing(f"{repository.name} holds no dictionary that is known here. {LAYOUTS}")


class SavedFiles(DictionaryFiles):
    """One dictionary, or one for each of several layers. A layer's weights are fetched when first read."""

    def __init__(self, repository: Repository, folders: list[str], k: int | None, checkpoint: Checkpoint):
        super().__init__(repository)
        self._checkpoint = checkpoint
        self._checked: set[int] = set()
        of_layers = [folder for folder in folders if not _EMBEDDING.fullmatch(folder)] or folders
        found = {folder: self._describe(folder) for folder in of_layers}
        self._folders = self._by_layer(found)
        self._saved = {layer: found[folder] for layer, folder in self._folders.items()}
        for saved in self._saved.values():
            if k not in (None, saved.coding.k):
                says = f"k = {saved.coding.k}" if saved.coding.k else "that it is not TopK"
                raise ClaimsError(f"{self.name} says {says}, and the subject k = {k}: delete the subject's")
        hooks = next(iter(self._saved.values())).hooks
        self.config = Config.model_construct(
            model_kind="transcoder_set",
            feature_input_hook=hooks.input,
            feature_output_hook=hooks.output,
            layers=sorted(self._saved),
        )

    def _describe(self, folder: str) -> Saved:
        name, checkpoint = str(PurePosixPath(folder, "cfg.json")), self._checkpoint
        with explained(f"{self.name}/{name}"):
            settings = json.loads(read_text(self.repository.file(name)))
            keys = settings.keys() if isinstance(settings, dict) else set()
            if {"d_in", "d_sae"} <= keys:
                saved = SaeLensConfig.model_validate(settings).saved(checkpoint)
            elif {"d_in", "k"} <= keys:
                config = SparsifyConfig.model_validate(settings)
                run_transcodes = config.transcode is None and self._run_transcodes(folder)
                saved = config.saved(self._hookpoint(folder), run_transcodes, checkpoint)
            else:
                raise ValueError(f"neither SAELens nor sparsify wrote this. {LAYOUTS}")
            if (saved.coding.k or 0) > saved.size:
                raise ValueError(f"k is {saved.coding.k}, but there are {saved.size} features")
        if saved.width != checkpoint.config.hidden_size:
            raise checkpoint.misfit(self.name, f"width {saved.width}")
        if saved.hooks.layer >= checkpoint.config.num_hidden_layers:
            raise checkpoint.misfit(self.name, f"a layer {saved.hooks.layer}")
        return saved

    def _hookpoint(self, folder: str) -> str:
        """sparsify names a folder after its hookpoint. With several seeds, it puts one for each in that."""
        path = Path(self.repository.folder or self.name, folder)
        return path.parent.name if re.fullmatch(r"seed\d+", path.name) else path.name

    def _run_transcodes(self, folder: str) -> bool:
        """Early releases of sparsify said so only in the config.json beside the dictionaries' folders."""
        run = self.repository if folder else self.repository.parent()
        if not (run and (path := run.at_hand("config.json"))):
            return False
        settings = json.loads(read_text(path))
        return isinstance(settings, dict) and bool(settings.get("transcode"))

    def _by_layer(self, found: dict[str, Saved]) -> dict[int, str]:
        """Each layer's folder. They must all be of one site, since a feature is named by its layer alone."""
        depth = self._checkpoint.config.num_hidden_layers
        hooks = {folder: saved.hooks for folder, saved in found.items()}
        if all((layer, "hook_resid_pre", "hook_resid_pre") in hooks.values() for layer in range(depth)):
            # The stream that leaves the last layer completes such a set, but has no number left in it.
            final = (depth - 1, "hook_resid_post", "hook_resid_post")
            hooks = {folder: each for folder, each in hooks.items() if each != final}
        folders: dict[int, str] = {}
        first = next(iter(hooks))
        for folder, (layer, *site) in hooks.items():
            if site != [hooks[first].input, hooks[first].output]:
                raise self._several(first, folder, "are of different sites")
            if folders.setdefault(layer, folder) != folder:
                raise self._several(folders[layer], folder, f"are both of layer {layer}")
        return dict(sorted(folders.items()))

    def _several(self, one: str, other: str, problem: str) -> ClaimsError:
        return ClaimsError(
            f"{self.name}: {one} and {other} {problem}: name one of them, as in {self.name}/{one}, "
            "or a folder that has one dictionary for each layer, all of one site"
        )

    def coding(self, layer: int) -> Coding:
        return self._saved[layer].coding

    def caveat(self) -> str | None:
        if not any(saved.coding.autoencoder for saved in self._saved.values()):
            return None
        hook = self.config.feature_input_hook
        return f"The features are an SAE's, read and edited at {hook}, where the post's are a transcoder's."

    def sample(self, layers: Sequence[int]) -> bytes:
        """Of every layer, since each was trained, and can be replaced, by itself."""
        parts = []
        for layer in layers:
            saved = self._saved[layer]
            parts.append(f"{layer} {saved.hooks.input} {saved.hooks.output}".encode())
            for name in ("W_enc", "W_dec"):
                parts.append(self._stored(layer, name, [0, saved.size - 1]).numpy().tobytes())
            parts.append(self._stored(layer, "b_dec", None).numpy().tobytes())
        return b"".join(parts)

    def _file(self, layer: int) -> str:
        return str(PurePosixPath(self._folders[layer], self._saved[layer].file))

    def path(self, layer: int, tensor: str = "W_enc") -> Path:
        try:
            path = self.repository.file(self._file(layer))
        except Missing as error:
            raise Missing(f"{error}. Nothing is unpickled. {LAYOUTS}") from None
        if layer not in self._checked:
            self._check_tensors(layer, path)
            self._checked.add(layer)
        return path

    def _check_tensors(self, layer: int, path: Path) -> None:
        """A tensor that nothing here would use means a step that nothing here would take."""
        file, expected = self._file(layer), self._saved[layer].shapes
        stored = {tensor.key: tensor.shape for tensor in self.repository.header(file)}
        for name in _SCALING_FACTORS:
            factor = read_safetensors(path, [Key(name)], None)
            if factor is not None and (factor == 1).all():
                del stored[name]
        if unknown := sorted(stored.keys() - expected.keys()):
            raise ClaimsError(
                f"{self.name}: {file} holds {', '.join(unknown)}, which is not supported. If it is a "
                "checkpoint from training, save it for inference; otherwise fold that into the weights"
            )
        for name, shape in expected.items():
            if stored.get(name) != shape:
                has = f"one of shape {list(stored[name])}" if name in stored else "none"
                raise ClaimsError(
                    f"{self.name}: cfg.json implies a tensor {name} of shape {list(shape)}, "
                    f"but {file} has {has}: get both again"
                )

    def _read(self, layer: int, name: str, rows: Sequence[int] | None) -> Tensor | None:
        saved = self._saved[layer]
        if "b_gate" in saved.shapes and name in ("W_enc", "b_enc", "threshold"):
            return self._gated(layer, name, rows)
        if saved.keys.get(name, Key(name)).name not in saved.shapes:
            return None
        tensor = self._stored(layer, name, rows)
        if name == "threshold":
            return tensor.relu()  # SAELens applies ReLU as well
        if saved.unit_decoder and name in ("W_enc", "b_enc", "W_dec"):
            lengths: Tensor = self._stored(layer, "W_dec", rows).norm(dim=1)
            if name == "W_dec":
                return tensor / lengths.masked_fill(lengths == 0, 1)[:, None]
            return tensor * (lengths if name == "b_enc" else lengths[:, None])
        return tensor

    def _gated(self, layer: int, name: str, rows: Sequence[int] | None) -> Tensor:
        """A gated SAE is a JumpReLU: its gate and its magnitude both grow with the same projection."""
        gain, b_mag = self._stored(layer, "r_mag", rows).exp(), self._stored(layer, "b_mag", rows)
        if name == "W_enc":
            return self._stored(layer, "W_enc", rows) * gain[:, None]
        return b_mag if name == "b_enc" else (b_mag - gain * self._stored(layer, "b_gate", rows)).relu()

    def _stored(self, layer: int, name: str, rows: Sequence[int] | None) -> Tensor:
        tensor = read_safetensors(self.path(layer), [self._saved[layer].keys.get(name, Key(name))], rows)
        assert tensor is not None  # `path` has checked the names
        return tensor.float()
