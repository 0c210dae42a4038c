"""Reads config.json so that it means the same under transformers 4 and 5, whichever of them wrote it."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PretrainedConfig

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, read_text
from circuit_claims.models.architectures import Architecture, architecture_of
from circuit_claims.models.hub import Repository

Settings = dict[str, Any]
"""The contents of a JSON file."""

_READS_ROPE_PARAMETERS = not transformers.__version__.startswith("4.")
_SCALINGS_IN_BOTH_VERSIONS = ("default", "linear", "dynamic", "yarn", "llama3")
# How to load is the subject's choice. An `attn_implementation` can even name code on the hub.
_NOT_THE_FILES_TO_SAY = ("dtype", "torch_dtype", "attn_implementation", "_attn_implementation")


class _OnlyInVersion5(ValueError):
    """A rotary embedding that transformers 4 cannot be told to compute."""


def read_settings(repository: Repository, path: Path) -> Settings:
    with explained(f"{repository.name}/{path.name}"):
        settings = json.loads(read_text(path))
        if not isinstance(settings, dict):
            raise ValueError("is not a JSON object")
    return settings


def read_config(repository: Repository) -> tuple[Architecture, PretrainedConfig]:
    """The config of the text model, which for Gemma-3 may be one part of the checkpoint."""
    settings = read_settings(repository, repository.file("config.json"))
    with explained(f"{repository.name}/config.json"):
        try:
            architecture = architecture_of(settings, repository.name)
            _refuse_what_would_be_ignored(settings)
            if settings["model_type"] == "gemma3":
                settings = _text_part(settings)
                architecture = architecture_of(settings, repository.name)
                _refuse_what_would_be_ignored(settings)
            settings = _with_rotary_keys_of_version_4(settings)
            kept = {key: value for key, value in settings.items() if key not in _NOT_THE_FILES_TO_SAY}
            return architecture, AutoConfig.for_model(**kept)
        except ClaimsError:
            raise
        except Exception as error:  # a config class raises whatever its arithmetic or its validator does
            raise ValueError(" ".join(str(error).split())) from None


def _text_part(settings: Settings) -> Settings:
    untied = {"tie_word_embeddings": False} if settings.get("tie_word_embeddings") is False else {}
    return {**(settings.get("text_config") or {}), **untied, "model_type": "gemma3_text"}


def _refuse_what_would_be_ignored(settings: Settings) -> None:
    if {"AutoConfig", "AutoModel", "AutoModelForCausalLM"} & set(settings.get("auto_map") or ()):
        raise ValueError(
            "auto_map names the model's own code, which is never run. If it is a plain "
            f"{settings['model_type']} model, delete that key"
        )
    for key in ("per_layer_config", "transformers_weights", "pruned_heads", "add_cross_attention"):
        if settings.get(key):
            raise ValueError(f"{key} is not supported: use the plain checkpoint")
    if settings.get("is_causal") is False:
        raise ValueError("is_causal: false is not supported: use the plain causal checkpoint")
    if settings["model_type"] == "mistral" and settings.get("layer_types"):
        raise ValueError("layer_types makes this a Ministral model, which is not supported")


def _with_rotary_keys_of_version_4(settings: Settings) -> Settings:
    """Version 5 reads the keys of 4, but 4 ignores `rope_parameters` and runs with its default base."""
    settings = dict(settings)
    parameters = settings.pop("rope_parameters", None)
    if not parameters and "rope_theta" in (settings.get("rope_scaling") or {}):
        parameters = settings.pop("rope_scaling")  # version 5's other name for it
    try:
        translated = _translate(parameters, settings["model_type"]) if parameters else {}
    except _OnlyInVersion5 as error:
        if _READS_ROPE_PARAMETERS:
            return settings | {"rope_parameters": parameters}
        raise ValueError(f"rope_parameters: {error} needs transformers 5: upgrade it") from None
    for key, value in translated.items():
        # Version 4 saves both, after it has run (or trained) a checkpoint of 5's with the wrong one.
        if key in settings and _plain(settings[key]) != _plain(value):
            raise ValueError(
                f"rope_parameters means {key} = {value}, but the file also says {key} = {settings[key]}, "
                "and transformers 4 and 5 would each run another: delete the one that was not trained with"
            )
    settings |= translated
    if settings["model_type"] == "gpt_neox":
        return _with_neox_keys(settings)
    if settings.pop("partial_rotary_factor", None) not in (None, 1):
        raise ValueError(f"partial_rotary_factor is not supported in a {settings['model_type']} model")
    return settings


def _translate(parameters: Settings, model_type: str) -> Settings:
    by_layer_type = any(isinstance(value, dict) for value in parameters.values())
    if by_layer_type != (model_type == "gemma3_text"):
        shape = "split" if by_layer_type else "not split"
        raise ValueError(f"rope_parameters is {shape} by layer type, unlike that of any {model_type} model")
    if not by_layer_type:
        return _translate_one(parameters)
    local = _translate_one(parameters.get("sliding_attention") or {})
    if local["rope_scaling"] or "partial_rotary_factor" in local:
        raise _OnlyInVersion5("scaling in the sliding layers")
    local_base = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    return _translate_one(parameters.get("full_attention") or {}) | local_base


def _translate_one(parameters: Settings) -> Settings:
    scaling = dict(parameters)
    own_keys = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind not in _SCALINGS_IN_BOTH_VERSIONS:
        raise _OnlyInVersion5(f"rope_type {kind!r}")
    return own_keys | {"rope_scaling": None if kind == "default" else scaling | {"rope_type": kind}}


def _plain(value: object) -> object:
    """A rotary setting, in one of the ways to write it."""
    if not isinstance(value, dict):
        return value
    scaling = _translate_one(value)["rope_scaling"]
    return scaling and {key: setting for key, setting in scaling.items() if key != "type"}


def _with_neox_keys(settings: Settings) -> Settings:
    """GPT-NeoX has two names for each setting. Version 4 obeys the first, and version 5 the second."""
    for usual, own in (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")):
        if usual in settings:
            value = settings.pop(usual)
            if settings.setdefault(own, value) != value:
                raise ValueError(
                    f"{usual} is {value} but {own} is {settings[own]}, and transformers 4 and 5 would each "
                    "run another: delete the one that was not trained with"
                )
    return settings
