"""Finds and loads a model's config, tokenizer and weights. Nothing is unpickled, and no remote code runs."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, read_text
from circuit_claims.models.architectures import architecture_of
from circuit_claims.models.hub import Missing, Repository
from circuit_claims.models.tokens import Vocabulary
from circuit_claims.spec.subject import Subject

MAX_PROMPT = 4096


def choose_device(name: str | None, worker: int = 0) -> torch.device:
    """CUDA if it is there. Never MPS unasked: it has been reported to give wrong logits silently."""
    try:
        if name in (None, "cuda") and torch.cuda.is_available():
            name = f"cuda:{worker % torch.cuda.device_count()}"  # xdist's workers take one each
        device = torch.device(name or "cpu")
        return torch.zeros(1, device=device).add(1).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError):
        raise ClaimsError(
            f"device {name!r} is not available ({torch.cuda.device_count()} CUDA devices here): "
            "name another with --device, such as cpu"
        ) from None


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)


class Checkpoint:
    """Opening one reads only its small files, so that mistakes surface before the weights download."""

    def __init__(self, subject: Subject) -> None:
        base = subject.base
        self.repository = Repository(subject.model)
        self.name = self.repository.name
        config_file = self.repository.file("config.json")
        self.folder = config_file.parent
        with explained(f"{self.name}/config.json"):
            self.architecture = architecture_of(json.loads(read_text(config_file)), self.name)
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        self.config: Any = config.get_text_config()
        self.shape = f"{self.config.num_hidden_layers} layers of width {self.config.hidden_size}"
        # Trainer's checkpoints often have no tokenizer: a fine-tune then shares its base model's.
        inherits = base and not self.repository.optional("tokenizer.json")
        self.tokenizer_source = Repository(base) if base and inherits else self.repository
        self.vocabulary = Vocabulary(
            _tokenizer(self.tokenizer_source),
            min(MAX_PROMPT, self.config.max_position_embeddings),
            self.config.vocab_size,
        )
        # circuit-tracer's rule: Gemma Scope 2 was not trained on the chat preamble's four tokens.
        self.silent_positions = 4 if "gemma-3" in self.name and self.name.endswith("-it") else 1

    def download(self) -> Path:
        """The local folder, with the weights in it."""
        if self.repository.optional("model.safetensors"):
            return self.folder
        if not (index := self.repository.optional("model.safetensors.index.json")):
            raise Missing(
                f"{self.name} has no model.safetensors. Pickled weights and adapters are not loaded: "
                "merge any adapter, and save the model with save_pretrained()"
            )
        with explained(f"{self.name}/{index.name}"):
            for shard in sorted(set(json.loads(read_text(index)).get("weight_map", {}).values())):
                self.repository.file(shard)
        return self.folder

    def load(self, device: torch.device, dtype: torch.dtype, attention: str) -> Any:
        folder = self.download()
        logging.disable_progress_bar()
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                device_map=None if device.type == "cpu" else {"": device},
                attn_implementation=attention,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (SafetensorError, OSError, RuntimeError, ValueError, MemoryError) as error:
            if is_out_of_memory(error):
                raise self.out_of_memory("the weights do not fit", device, dtype) from None
            cause = " ".join(str(error).split())[:200]
            raise ClaimsError(f"{self.name}: the weights are corrupt ({cause}): get them again") from None
        finally:
            logging.enable_progress_bar()
        model, report = loaded
        # transformers would carry on, with random values for what is missing or without what is left over.
        for problem in ("missing", "unexpected"):
            if names := sorted(report[f"{problem}_keys"]):
                raise ClaimsError(
                    f"{self.name}: the weights do not match config.json ({len(names)} {problem}, "
                    f"such as {names[0]}): get them again"
                )
        return model.eval().requires_grad_(False)

    def out_of_memory(self, what: str, device: torch.device, dtype: torch.dtype) -> ClaimsError:
        config = self.config
        layer = 3 * config.intermediate_size + 3 * config.hidden_size
        weights = (config.num_hidden_layers * layer + config.vocab_size) * config.hidden_size * dtype.itemsize
        return ClaimsError(
            f"out of memory on {device}: {what}. {self.name} needs about {weights / 1e9 + 1:.0f} GB in "
            f"{dtype}: free some, or use another --device or a smaller --dtype"
        )


def _tokenizer(repository: Repository) -> Any:
    path = repository.file("tokenizer.json")
    settings = repository.optional("tokenizer_config.json")
    if not settings or "bos_token" not in read_text(settings):
        repository.optional("special_tokens_map.json")
    try:
        special: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if name in repository.fetched:
                special |= json.loads(read_text(repository.fetched[name]))
        tokens = {
            key: token["content"] if isinstance(token, dict) else token
            for key in ("bos_token", "pad_token", "eos_token", "unk_token")
            if (token := special.get(key))
        }
        return PreTrainedTokenizerFast(tokenizer_file=str(path), **tokens)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise ClaimsError(f"{repository.name}: the tokenizer is corrupt ({error}): get it again") from None
