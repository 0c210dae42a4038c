"""The same requests through circuit-tracer's nnsight backend, one at a time. The fast engine must equal it."""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.base import Engine
from circuit_claims.engine.edits.idle import differs
from circuit_claims.engine.forward.products import pack, speed_up_products
from circuit_claims.engine.plan.overlaps import surviving
from circuit_claims.engine.plan.runs import ONE, OWN, Origin, Runs, Table
from circuit_claims.engine.readout.answers import Query, Reader, Step, finite, short, summarise
from circuit_claims.errors import Unsupported
from circuit_claims.extras import require_extra
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.models.tokens import Ids
from circuit_claims.progress import progress
from circuit_claims.spec.edits import Edit, Watch
from circuit_claims.spec.request import Measurement, Request
from circuit_claims.spec.subject import Subject

if TYPE_CHECKING:
    from circuit_tracer.graph import Graph

    from circuit_claims.engine.reference.tracer import Replacement

Activations = Float[Tensor, "layer position feature"]
_GRAPH_BATCH = 64


class Intervention(NamedTuple):
    """As circuit-tracer takes them."""

    layer: int
    position: int
    feature: int
    value: float | Tensor


def _entries(runs: Runs, dictionary: Transcoders) -> Table:
    """Of a single run, in which a position tells nodes apart."""
    entries = runs.entries(runs.edits)
    entries["node"] = entries["position"]
    return surviving(entries, dictionary)


def _can_run(request: Request) -> bool:
    """circuit-tracer is given each value beforehand, so it cannot add to what a feature has become."""
    plain = all(isinstance(edit, Edit) and edit.add is None and not edit.lasting for edit in request.edits)
    return plain and not any(watch.targets for watch in request.watch)


class ReferenceEngine(Engine):
    """Making one loads no weights. It raises `Unsupported` if circuit-tracer cannot run the subject here."""

    name = "circuit-tracer"
    dictionary: Transcoders

    def __init__(self, subject: Subject, device: str | None = None, worker: int = 0) -> None:
        require_extra("circuit-tracer", "the reference engine")
        if not subject.transcoders:
            raise Unsupported("circuit-tracer needs transcoders, and this subject's features are neurons")
        try:
            from circuit_claims.engine.reference.tracer import check_supported
        except Exception as error:  # packages that do not fit each other fail at import in any way
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:160]
            raise Unsupported(
                f"circuit-tracer cannot be imported beside transformers {version('transformers')} ({cause}): "
                "install the circuit-tracer extra again, which brings the versions that it needs"
            ) from None
        super().__init__(subject, device, worker)
        check_supported(self.dictionary)
        self._replacement: Replacement | None = None

    def covering(self, layers: Collection[int]) -> Any:
        """circuit-tracer's model, with real transcoders at these layers and at the supernodes' at least."""
        from circuit_claims.engine.reference.tracer import Replacement

        layers = {*layers, *self.subject.layers}
        if self._replacement is None:
            weights = self.checkpoint.load(self.device, self.dtype)
            speed_up_products(weights)
            pack(weights)
            sample_layer = min(layers, default=self.dictionary.layers[0])
            self._replacement = Replacement(weights, self.dictionary, sample_layer)
        self._replacement.cover(layers)
        return self._replacement.model

    def measure(self, requests: Sequence[Request], among: Sequence[str] = ()) -> list[Measurement | None]:
        """None for a request that needs more than setting and reading features in the prompt."""
        self.check(requests)
        parts = (part for r in requests for part in (*r.edits, *r.watch) if isinstance(part, Edit | Watch))
        self.covering({layer for part in parts for layer, _ in part.features})
        clean: dict[Ids, Activations] = {}
        measurements, reader = [], self.reader(among)
        with progress("measuring with circuit-tracer", len(requests)) as bar, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for request in requests:
                measurements.append(self._measure(request, clean, reader) if _can_run(request) else None)
                bar.update()
        return measurements

    def logits(self, prompt: str) -> Float[Tensor, "position vocab"]:
        logits: Tensor = self.covering(()).get_activations(self.tokens(prompt))[0]
        return logits[0]

    def interventions(self, request: Request, clean: dict[Ids, Activations]) -> list[Intervention]:
        """`clean` holds the activations of prompts without edits, and gains those that it lacks."""
        runs, interventions = self.resolve([request]), []

        def activation(origin: Origin, layer: int, feature: int) -> Tensor:
            tokens = runs.sequences[origin.sequence]
            if tokens not in clean:
                _, activations = self.covering(()).get_activations(torch.tensor(tokens, device=self.device))
                clean[tokens] = activations.cpu().to_sparse()  # nearly all are zero
            return clean[tokens][layer, origin.position, feature]

        wanted = _entries(runs, self.dictionary)[["site", "position", "index", "source", "factor"]]
        for site, position, feature, source, value in wanted.tolist():
            layer = self.dictionary.layer_writing(site)
            if source != ONE:
                origins = [Origin(runs.prompts[0], position)] if source == OWN else runs.sources[source]
                value *= torch.stack([activation(origin, layer, feature) for origin in origins]).mean()
            interventions.append(Intervention(layer, position, feature, value))
        return interventions

    def graph(self, prompt: str, features: int) -> "Graph":
        import circuit_tracer

        model = self.covering(set(self.dictionary.layers))
        return circuit_tracer.attribute(
            self.tokens(prompt), model, batch_size=_GRAPH_BATCH, max_feature_nodes=features
        )

    def tokens(self, prompt: str) -> Tensor:
        return torch.tensor(self.vocabulary.prompt(prompt), device=self.device)

    def _measure(self, request: Request, clean: dict[Ids, Activations], reader: Reader) -> Measurement:
        model, prompt = self.covering(()), self.tokens(request.prompt)
        interventions, frozen = self.interventions(request, clean), request.attention == "frozen"
        logits, activations = model.feature_intervention(prompt, interventions, freeze_attention=frozen)
        known: dict[Ids, Tensor] = {(): logits[0, -1].clone()}
        logits, activations = None, activations.cpu()  # frees the device for the continuations
        generate = partial(
            model.feature_intervention_generate, prompt, interventions, freeze_attention=frozen
        )

        def ask(queries: list[Query]) -> list[Step]:
            for query in sorted(queries, key=lambda query: -len(query.tokens)):
                if query.tokens not in known:
                    known.update(self._continue(generate, request.prompt, query.tokens))
            return summarise(torch.stack([known[query.tokens] for query in queries]), queries, request.top)

        watched = {
            watch.name: [
                short(finite(activations[layer, position, feature]).item())
                for where, features in watch.by_position()
                for position in self.vocabulary.positions(request.prompt, where)
                for layer, feature in features
            ]
            for watch in request.watch
        }
        [result] = reader.read([request], ask)
        idle = self._idle_edits(request, interventions, activations)
        return request.answered(**result, activations=watched, idle_edits=idle, zeroed=self.zeroed(request))

    def _idle_edits(
        self, request: Request, interventions: list[Intervention], activations: Activations
    ) -> tuple[int, ...]:
        effective = set()
        places = _entries(self.resolve([request]), self.dictionary)["place"].tolist()
        for place, (layer, position, feature, value) in zip(places, interventions, strict=True):
            current = activations[layer, position, feature, None]
            moved = differs(torch.as_tensor(value).to(current), current)
            if moved and self.dictionary.decoder(None, layer, [feature]).any():
                effective.add(place)
        return tuple(place for place in range(len(request.edits)) if place not in effective)

    def _preactivations(self, prompt: str, layers: Collection[int]) -> dict[int, Float[Tensor, " feature"]]:
        model = self.covering(layers)
        _, preactivations = model.get_activations(self.tokens(prompt), apply_activation_function=False)
        return {layer: preactivations[layer, -1] for layer in layers}

    def greedy(self, prompt: str, new_tokens: int) -> dict[str, Any]:
        """Options with which circuit-tracer generates exactly this many tokens."""
        # generate() hides any token that equals the pad token, and SmolLM2's is its BOS.
        unused = next(id for id in count() if id not in self.vocabulary.prompt(prompt))
        plain = {"do_sample": False, "eos_token_id": None, "pad_token_id": unused}
        return plain | {"max_new_tokens": new_tokens, "return_activations": False}

    def _continue(
        self, generate: Callable[..., tuple[str, Tensor, None]], prompt: str, forced: Ids
    ) -> dict[Ids, Tensor]:
        """The logits after each of the `forced` tokens, and after the greedy token that follows them."""
        start = len(self.vocabulary.prompt(prompt))

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            step = ids.shape[1] - start
            if step >= len(forced):
                return scores
            return torch.full_like(scores, -torch.inf).index_fill_(1, ids.new_tensor([forced[step]]), 0)

        steps = len(forced) + 2  # after the prompt, after each forced token, and after the greedy one
        _, logits, _ = generate(**self.greedy(prompt, steps), logits_processor=[force])
        logits = logits[-steps:]
        path = (*forced, int(logits[len(forced)].argmax()))
        return {path[:n]: logits[n] for n in range(1, len(path) + 1)}
