"""Trains one small transcoder for each layer, with sparsify, on activations that are collected once."""

import contextlib
import io
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from jaxtyping import Float
from safetensors.torch import save
from torch import Tensor

from circuit_claims.engine.fast import FastEngine
from circuit_claims.errors import ClaimsError
from circuit_claims.files import read_text, sha256, write
from circuit_claims.models.tokens import Tokens
from circuit_claims.progress import progress
from circuit_claims.tools.training import corpus

_BATCH = 512
_RATE = 4e-3
_CONTEXT = 128
_MIN_SAMPLES = 256
Pairs = tuple[Float[Tensor, "sample d_model"], Float[Tensor, "sample d_model"]]


@dataclass(frozen=True)
class Settings:
    features: int = 896
    k: int = 12
    samples: int = 60_000
    epochs: int = 16
    seed: int = 0


def _passages(engine: FastEngine, text: Path, settings: Settings) -> list[Tokens]:
    """Lines in a seeded order, cut to a short context, until they hold enough tokens."""
    lines = [line for line in dict.fromkeys(map(str.strip, read_text(text).splitlines())) if line]
    random.Random(settings.seed).shuffle(lines)
    passages: list[Tokens] = []
    room = settings.samples
    for line in lines:
        tokens = engine.vocabulary.encode(line)[:room]
        passages += [
            (engine.vocabulary.bos, *tokens[i : i + _CONTEXT]) for i in range(0, len(tokens), _CONTEXT)
        ]
        if (room := room - len(tokens)) == 0:
            break
    return passages


def _fit(pairs: Pairs, settings: Settings, device: torch.device, bar: Any) -> dict[str, Tensor]:
    """A TopK transcoder, saved as the JumpReLU of the same mean sparsity, which every circuit-tracer runs."""
    with contextlib.redirect_stdout(io.StringIO()):  # it announces its choice of kernel
        from sparsify import SparseCoder, SparseCoderConfig

    x, y = (tensor.to(device).float() for tensor in pairs)
    (x_mean, x_scale), (y_mean, y_scale) = ((t.mean(0), t.var(0).sum().sqrt()) for t in (x, y))
    x, y = (x - x_mean) / x_scale, (y - y_mean) / y_scale
    torch.manual_seed(settings.seed)
    config = SparseCoderConfig(
        num_latents=settings.features, k=settings.k, transcode=True, normalize_decoder=False
    )
    coder = SparseCoder(x.shape[1], config, device)
    steps = max(200, settings.epochs * (len(x) // _BATCH))
    optimizer = torch.optim.Adam(coder.parameters(), _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, steps)
    for _ in range(steps):
        chosen = torch.randint(len(x), (_BATCH,)).to(device)
        optimizer.zero_grad()
        coder(x[chosen], y[chosen]).fvu.backward()
        optimizer.step()
        schedule.step()
        bar.update(1 / steps)
    coder.requires_grad_(False)
    pre = coder.encoder(x[:8192])
    threshold = pre.flatten().topk(settings.k * len(pre)).values[-1].clamp(min=0)
    # Fold the normalisation in, and give each decoder row unit length, so activations are in the model's units.
    lengths = coder.W_dec.norm(dim=1).clamp(min=1e-6)
    gain = lengths * y_scale
    W_enc = coder.encoder.weight * gain[:, None] / x_scale
    weights = {
        "W_enc": W_enc,
        "b_enc": coder.encoder.bias * gain - W_enc @ x_mean,
        "activation_function.threshold": threshold * gain,
        "W_dec": coder.W_dec / lengths[:, None],
        "b_dec": coder.b_dec * y_scale + y_mean,
    }
    return {
        name: (w.half() if name.startswith("W_") else w).cpu().contiguous() for name, w in weights.items()
    }


def _quality(weights: dict[str, Tensor], pairs: Pairs) -> str:
    """Of the weights as saved: features active at a time, features that ever fire, variance unexplained."""
    x, y = (tensor.float() for tensor in pairs)
    pre = x @ weights["W_enc"].float().T + weights["b_enc"]
    active = pre > weights["activation_function.threshold"]
    error = ((pre * active) @ weights["W_dec"].float() + weights["b_dec"] - y).square().mean(0).sum() / y.var(
        0
    ).sum()
    if not error.isfinite():
        raise ClaimsError("training diverged: give it more, and more varied, text")
    return f"{active.sum(1).float().mean():.1f} | {int(active.any(0).sum())} | {error:.1%}"


def train(
    engine: FastEngine,
    out: Path,
    layers: list[int] | None,
    text: Path | None,
    settings: Settings,
    command: str,
) -> str:
    """Writes the transcoders, their config and a model card to `out`, and returns the card's table."""
    depth = engine.checkpoint.config.num_hidden_layers
    layers = sorted(set(layers or range(depth * 3 // 4, depth)))
    if layers[-1] >= depth:
        raise ClaimsError(f"--layers: {engine.checkpoint.name} has layers 0 to {depth - 1}")
    if settings.k > settings.features:
        raise ClaimsError("--k cannot be more than --features")
    shares: dict[str, float] = {}
    if text:
        sequences, about = (
            _passages(engine, text, settings),
            f"Every token of `{text.name}` (SHA-256 {sha256(text)}), a line at a time.",
        )
    else:
        prompts, shares = corpus.generate(settings.samples, settings.seed)
        sequences, about = (
            [engine.vocabulary.prompt(prompt) for prompt in prompts],
            corpus.describe(len(shares)),
        )
    if (
        len({t[:i] for t in sequences[:_MIN_SAMPLES] for i in range(2, len(t) + 1)})
        if text
        else len(sequences)
    ) < _MIN_SAMPLES:
        raise ClaimsError(
            f"there is too little text to train on: give at least {_MIN_SAMPLES} distinct tokens, and ideally 50,000"
        )
    sandwich = engine.checkpoint.architecture.after_mlp
    hooks = ("ln2.hook_normalized", "hook_mlp_out") if sandwich else ("mlp.hook_in", "mlp.hook_out")
    traced = engine.trace(sequences, layers, hooks, last=not text)
    rows = ["| layer | features active | features that fire | variance unexplained |", "|---|---|---|---|"]
    with progress("training", len(layers), unit_scale=True) as bar:
        for layer in layers:
            x, y = traced.pop(layer)
            cut = len(x) - min(4096, len(x) // 10)
            weights = _fit((x[:cut], y[:cut]), settings, engine.device, bar)
            rows.append(f"| {layer} | {_quality(weights, (x[cut:], y[cut:]))} |")
            write(out / f"layer_{layer}.safetensors", save(weights))
    model = engine.checkpoint.repository.identity()
    name = "@".join(str(model[key]) for key in ("name", "revision") if key in model)
    table = "\n".join(rows)
    write(
        out / "README.md",
        _CARD.format(
            model=name, command=command, about=about, table=table, held=len(x) - cut, **asdict(settings)
        ),
    )
    config = {
        "model_name": name,
        "model_kind": "transcoder_set",
        "feature_input_hook": hooks[0],
        "feature_output_hook": hooks[1],
    }
    # Last, so that an interrupted run leaves no folder that loads.
    write(
        out / "config.yaml",
        yaml.safe_dump(
            config | {"n_layers": depth, "layers": layers, "corpus_share": shares},
            sort_keys=False,
            default_flow_style=None,
        ),
    )
    return table


_CARD = """\
# Transcoders for {model}

A narrow dictionary: {features} features a layer, trained on little text. Finding a feature in it is weaker
evidence than finding one in a general dictionary such as Gemma Scope, since the corpus shapes what it holds.

    {command}

## Corpus

{about}

## Training

Each layer is a TopK transcoder (k = {k}) from EleutherAI's sparsify, trained for {epochs} epochs with seed
{seed}, and saved as the JumpReLU of the same mean sparsity. The files are in circuit-tracer's layout, for the
layers listed only. These figures are for the saved weights, on {held:,} samples kept out of training.

{table}
"""
