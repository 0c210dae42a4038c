"""The same requests through circuit-tracer's nnsight backend, one at a time. The fast engine must equal it."""

import warnings
from collections.abc import Collection, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from circuit_claims.engine.base import Engine, differs
from circuit_claims.engine.reading import Query, Reader, Step, finite, short, summarise
from circuit_claims.errors import ClaimsError
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.models.tokens import Tokens
from circuit_claims.progress import progress
from circuit_claims.spec.request import Measurement, Request, Steer

Intervention = tuple[int, int, int, Any]


class ReferenceEngine(Engine):
    name = "circuit-tracer"
    model: Any = None
    _layers: set[int]

    def covering(self, layers: set[int]) -> Any:
        """circuit-tracer's model, with real transcoders at these layers and at the supernodes' at least."""
        if self.model is None or not layers <= self._layers:
            self.model = None
            self.model = self._replacement_model(layers.union(self.subject.layers))
        return self.model

    def _replacement_model(self, layers: set[int]) -> Any:
        """circuit-tracer wants a transcoder at every layer: those outside `layers` get one of zeros."""
        from circuit_tracer import ReplacementModel

        if not isinstance(self.dictionary, Transcoders):
            raise ClaimsError("circuit-tracer needs transcoders, and this subject's features are neurons")
        self._layers = layers = layers or {self.dictionary.layers[0]}
        build = _cross_layer if self.dictionary.files.cross_layer else _per_layer
        transcoders = build(self.dictionary, layers)
        folder = self.checkpoint.download()
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            self.checkpoint.repository.optional(name)
        if self.checkpoint.tokenizer_source is not self.checkpoint.repository:
            raise ClaimsError(
                f"circuit-tracer needs tokenizer files in {self.checkpoint.name}: copy the base's"
            )
        # Loading it our way first refuses corrupt or missing tensors, which circuit-tracer would not.
        self.checkpoint.load(torch.device("meta"), self.dtype, "eager")
        try:
            model = ReplacementModel.from_pretrained_and_transcoders(
                str(folder), transcoders, backend="nnsight", device=self.device, dtype=self.dtype
            )
        except KeyError as hook:
            raise ClaimsError(f"circuit-tracer has no hook {hook} for this architecture") from None
        model.zero_positions = slice(0, self.checkpoint.silent_positions)  # its rule reads the hub's name
        model.tokenizer.model_input_names = ["input_ids", "attention_mask"]
        return model

    def measure(self, requests: Sequence[Request], among: Sequence[str] = ()) -> list[Measurement | None]:
        """None for a request with a `Steer`, which is no feature edit."""
        self.check(requests)
        parts = (part for r in requests for part in (*r.edits, *r.watch) if not isinstance(part, Steer))
        self.covering({layer for part in parts for layer, _ in part.features})
        clean: dict[str, Tensor] = {}
        measurements, reader = [], self.reader(among)
        with progress("measuring with circuit-tracer", len(requests)) as bar, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for request in requests:
                steered = any(isinstance(edit, Steer) for edit in request.edits)
                measurements.append(None if steered else self._measure(request, clean, reader))
                bar.update()
        return measurements

    def interventions(self, request: Request, clean: dict[str, Tensor]) -> list[Intervention]:
        interventions = []
        for (position, (layer, feature)), (factor, source, _) in self.assignments(request).items():
            value = factor * self._clean(source[0], clean)[layer, source[1], feature] if source else factor
            interventions.append((layer, position, feature, value))
        return interventions

    def tokens(self, prompt: str) -> Tensor:
        return torch.tensor(self.vocabulary.prompt(prompt), device=self.device)

    def _clean(self, prompt: str, clean: dict[str, Tensor]) -> Tensor:
        if prompt not in clean:
            clean[prompt] = self.model.get_activations(self.tokens(prompt))[1]
        return clean[prompt]

    def _measure(self, request: Request, clean: dict[str, Tensor], reader: Reader) -> Measurement:
        interventions, frozen = self.interventions(request, clean), request.attention == "frozen"
        prompt = self.tokens(request.prompt) if frozen and interventions else self._text(request.prompt)
        logits, activations = self.model.feature_intervention(prompt, interventions, freeze_attention=frozen)
        known: dict[Tokens, Tensor] = {(): logits[0, -1]}
        generate = partial(
            self.model.feature_intervention_generate, prompt, interventions, freeze_attention=frozen
        )

        def ask(queries: list[Query]) -> list[Step]:
            for query in sorted(queries, key=lambda query: -len(query.tokens)):
                if query.tokens not in known:
                    known.update(self._continue(generate, request.prompt, query.tokens))
            return summarise(torch.stack([known[query.tokens] for query in queries]), queries, request.top)

        watched = {
            watch.name: [
                short(finite(activations[layer, position, feature]).item())
                for position in self.vocabulary.positions(request.prompt, watch.position)
                for layer, feature in watch.features
            ]
            for watch in request.watch
        }
        [result] = reader.read([request], ask)
        idle = self._idle_edits(request, interventions, activations)
        return request.answered(**result, activations=watched, idle_edits=idle)

    def _idle_edits(
        self, request: Request, interventions: list[Intervention], activations: Tensor
    ) -> tuple[int, ...]:
        busy = set()
        for assignment, (layer, position, feature, value) in zip(
            self.assignments(request).values(), interventions, strict=True
        ):
            current = activations[layer, position, feature]
            moved = differs(torch.as_tensor(value).to(current), current)
            if moved and self.dictionary.decoder(None, layer, [feature]).any():
                busy.add(assignment.edit)
        return tuple(place for place in range(len(request.edits)) if place not in busy)

    def _preactivations(self, prompt: str, layers: Collection[int]) -> dict[int, Tensor]:
        model = self.covering(set(layers))
        _, preactivations = model.get_activations(self.tokens(prompt), apply_activation_function=False)
        return {layer: preactivations[layer, -1] for layer in layers}

    def greedy(self, prompt: str, new_tokens: int) -> dict[str, Any]:
        """Options for plain greedy generation, whatever the checkpoint's own generation config says."""
        # generate() hides any token that equals the pad token, and SmolLM2's is its BOS.
        unused = next(id for id in count() if id not in self.vocabulary.prompt(prompt))
        plain = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None, "pad_token_id": unused}
        return plain | {"max_new_tokens": new_tokens, "return_activations": False}

    def _continue(self, generate: Any, prompt: str, forced: Tokens) -> dict[Any, Tensor]:
        """The logits after each of the `forced` tokens, and after the greedy token that follows them."""
        start = len(self.vocabulary.prompt(prompt))

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            if (n := ids.shape[1] - start) < len(forced):
                scores = torch.full_like(scores, -torch.inf).index_fill_(1, ids.new_tensor([forced[n]]), 0)
            return scores

        _, logits, _ = generate(**self.greedy(prompt, len(forced) + 2), logits_processor=[force])
        logits = logits[-len(forced) - 2 :]
        path = (*forced, int(logits[len(forced)].argmax()))
        return {path[:n]: logits[n] for n in range(1, len(path) + 1)}

    def _text(self, prompt: str) -> str:
        """With nothing frozen circuit-tracer takes only a string: this is one that gives our exact tokens."""
        tokens = self.vocabulary.prompt(prompt)
        for text in (self.vocabulary.text(tokens), self.vocabulary.text(tokens[1:])):
            if tuple(self.model.tokenizer(text).input_ids) == tokens:
                return text
        raise ClaimsError(f"circuit-tracer tokenizes {prompt!r} differently: use the default engine")


def _per_layer(dictionary: Transcoders, layers: set[int]) -> Any:
    from circuit_tracer.transcoder import SingleLayerTranscoder, TranscoderSet
    from circuit_tracer.transcoder.activation_functions import JumpReLU, TopK

    config, k = dictionary.checkpoint.config, dictionary.files.config.k
    skips = dictionary.files.optional(min(layers), "W_skip") is not None

    def transcoder(layer: int, activation: Any) -> Any:
        size, device, dtype = dictionary.size(min(layers)), dictionary.device, dictionary.dtype
        return SingleLayerTranscoder(
            config.hidden_size, size, activation, layer, skips, device=device, dtype=dtype
        )

    built = dict.fromkeys(range(config.num_hidden_layers), transcoder(0, torch.relu))
    for layer in layers:
        threshold = dictionary.threshold(layer)
        # Built here, not by its loaders, some of which run TopK as ReLU.
        activation = TopK(k) if k else torch.relu if threshold is None else JumpReLU(threshold.clone())
        built[layer] = transcoder(layer, activation)
        for name in ("W_enc", "W_dec", "b_enc", "b_dec", "W_skip")[: 4 + skips]:
            getattr(built[layer], name).data.copy_(dictionary.tensor(layer, name))
    return TranscoderSet(built, dictionary.input_hook, dictionary.output_hook, dictionary.name)


def _cross_layer(dictionary: Transcoders, layers: set[int]) -> Any:
    from circuit_tracer.transcoder.cross_layer_transcoder import load_clt

    for layer in dictionary.layers:
        folder = dictionary.files.path(layer).parent
        if layer in layers:
            dictionary.files.path(layer, "W_dec")
    hooks = dictionary.input_hook, dictionary.output_hook
    return load_clt(str(folder), *hooks, dictionary.name, device=dictionary.device, dtype=dictionary.dtype)
