"""The default engine: splits requests into batches that fit in memory, and runs them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.base import Engine
from circuit_claims.engine.batch import Batch
from circuit_claims.engine.network import Hooks, Network
from circuit_claims.engine.reading import Reader, finite
from circuit_claims.engine.tree import ATTENTION, Round, Tree
from circuit_claims.models.checkpoint import is_out_of_memory
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.models.tokens import Tokens
from circuit_claims.progress import progress
from circuit_claims.spec.request import Measurement, Request, Steer

T = TypeVar("T")
R = TypeVar("R")
_CPU_BYTES = 1 << 29


class FastEngine(Engine):
    name = "fast"

    @cached_property
    def network(self) -> Network:
        model = self.checkpoint.load(self.device, self.dtype, ATTENTION)
        return Network(model, self.checkpoint.architecture)

    def load(self) -> None:
        _ = self.network

    @cached_property
    def batch_tokens(self) -> int:
        """Set by the model and the device's total memory, not by what is free, so rounding is repeatable."""
        config, budget = self.checkpoint.config, _CPU_BYTES
        if self.device.type == "cuda":
            budget = torch.cuda.get_device_properties(self.device).total_memory // 6
        d_head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kept = 2 * config.num_hidden_layers * config.num_key_value_heads * d_head
        passing = 4 * config.intermediate_size + 16 * config.hidden_size
        return min(16384, max(1, budget // ((kept + passing) * self.dtype.itemsize)))

    def measure(self, requests: Sequence[Request], among: Sequence[str] = ()) -> list[Measurement]:
        reader = self.reader(among)
        return self._each(requests, lambda some: self._measure(some, reader))

    def margins(self, requests: Sequence[Request]) -> list[dict[str, float]]:
        """Each answer's margin alone, for a search: half the work, since no prediction is followed."""
        reader = self.reader()
        return self._each(requests, lambda some: reader.read(some, Batch(self, self.network, some).ask, True))

    def watched(self, requests: Sequence[Request]) -> list[dict[str, tuple[float, ...]]]:
        """The watched activations alone, for a search: one pass over the prompts."""

        def run(some: Sequence[Request]) -> list[dict[str, tuple[float, ...]]]:
            batch = Batch(self, self.network, some)
            batch.grow()
            return batch.activations()

        return self._each(requests, run)

    def _each(self, requests: Sequence[Request], run: Callable[[Sequence[Request]], list[R]]) -> list[R]:
        self.check(requests)
        # Requests on one prompt go together, so that each batch has few clean prompts to compute.
        order = sorted(range(len(requests)), key=lambda i: requests[i].prompt)
        batches = self._in_batches([requests[i] for i in order], self._cost, run, "measuring")
        results = dict(zip(order, (result for batch in batches for result in batch), strict=True))
        return [results[i] for i in range(len(requests))]

    def _measure(self, requests: Sequence[Request], reader: Reader) -> list[Measurement]:
        batch = Batch(self, self.network, requests)
        results = reader.read(requests, batch.ask)
        return [
            request.answered(**result, activations=activations, idle_edits=idle)
            for request, result, activations, idle in zip(
                requests, results, batch.activations(), batch.idle_edits(), strict=True
            )
        ]

    def _cost(self, request: Request) -> tuple[list[Tokens], int]:
        """The clean sequences that a request needs, and how many edited tokens."""
        prompts, edited = [request.prompt], 0
        for edit in request.edits:
            if isinstance(edit, Steer):
                prompts += edit.toward + edit.away
            elif edit.donor is not None:
                prompts.append(edit.donor)
            first = self.vocabulary.positions(request.prompt, getattr(edit, "position", -1))[0]
            edited = max(edited, len(self.vocabulary.prompt(request.prompt)) - first)
        return [self.vocabulary.prompt(prompt) for prompt in prompts], edited + 1

    def trace(
        self, sequences: Sequence[Tokens], layers: Collection[int], hooks: Sequence[str], last: bool = True
    ) -> dict[int, list[Float[Tensor, "token width"]]]:
        """Clean tensors by layer and hook, on the CPU: each sequence's last token, or each distinct token."""

        def run(batch: Sequence[Tokens]) -> dict[int, list[Tensor]]:
            tree = Tree(self.device)
            ends = [tree.path(tokens)[-1] for tokens in batch]
            silent = self.checkpoint.silent_positions
            this_round = Round(tree)
            rows = this_round.rows(ends if last else [n for n, p in enumerate(tree.position) if p >= silent])
            seen = {}

            def tap(layer: int, found: Hooks) -> None:
                if layer in layers:
                    seen[layer] = [finite(found[hook][rows].cpu()) for hook in hooks]

            self.network.run(this_round, tap, depth=max(layers) + 1)
            return seen

        parts = list(self._in_batches(sequences, lambda tokens: ([tokens], 0), run, "reading activations"))
        return {
            layer: [torch.cat(tensors) for tensors in zip(*(part.pop(layer) for part in parts), strict=True)]
            for layer in layers
        }

    def activations(self, prompts: Sequence[str], layers: Collection[int]) -> Iterator[tuple[int, Tensor]]:
        """Every feature at each prompt's last token, with one layer's dictionary in memory at a time."""
        traced = self.trace(
            [self.vocabulary.prompt(p) for p in prompts], layers, [self.dictionary.input_hook]
        )
        for layer, [inputs] in traced.items():
            yield layer, self.dictionary.encoder(layer)(inputs.to(self.device)).float().cpu()

    def _preactivations(self, prompt: str, layers: Collection[int]) -> dict[int, Float[Tensor, " feature"]]:
        assert isinstance(self.dictionary, Transcoders)
        traced = self.trace([self.vocabulary.prompt(prompt)], layers, [self.dictionary.input_hook])
        return {
            layer: self.dictionary.preactivations(layer, inputs.to(self.device))[0]
            for layer, [inputs] in traced.items()
        }

    def directions(self, layer: int, features: Sequence[int]) -> Float[Tensor, "feature d_model"]:
        """What a unit of each feature adds to the residual stream, over all the layers that it writes."""
        return self.dictionary.decoder(self.network.decoder, layer, features).float().sum(1).cpu()

    def reconstruction_errors(self, prompts: Sequence[str], layers: Collection[int]) -> list[float]:
        """At each prompt's last token, the squared error over the squared MLP output, across `layers`."""
        dictionary = self.dictionary
        if not isinstance(dictionary, Transcoders) or not layers:
            return [0.0] * len(prompts)
        read = range(max(layers) + 1) if dictionary.files.cross_layer else layers
        sequences = [self.vocabulary.prompt(prompt) for prompt in prompts]
        traced = self.trace(sequences, read, [dictionary.input_hook, dictionary.output_hook])
        inputs = {layer: tensors[0].to(self.device) for layer, tensors in traced.items()}
        real = torch.cat([traced[layer][1] for layer in layers], 1).float()
        rebuilt = torch.cat([dictionary.reconstruct(layer, inputs) for layer in layers], 1).float().cpu()
        return [round(e, 4) for e in finite((rebuilt - real).square().sum(1) / real.square().sum(1)).tolist()]

    def _in_batches(
        self,
        items: Sequence[T],
        cost: Callable[[T], tuple[list[Tokens], int]],
        run: Callable[[Sequence[T]], R],
        label: str,
    ) -> Iterator[R]:
        start = 0
        if items:
            self.load()  # the download's progress comes before ours
        with progress(label, len(items)) as bar:
            while start < len(items):
                stop, tokens = self._fill(items, start, cost)
                try:
                    with torch.no_grad():
                        result = run(items[start:stop])
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if stop - start == 1:
                        what = f"even one prompt of {tokens:,} tokens does not fit"
                        raise self.checkpoint.out_of_memory(what, self.device, self.dtype) from None
                    self.batch_tokens = tokens // 2
                    continue
                yield result
                bar.update(stop - start)
                start = stop

    def _fill(
        self, items: Sequence[T], start: int, cost: Callable[[T], tuple[list[Tokens], int]]
    ) -> tuple[int, int]:
        """Where the batch that begins at `start` ends, and its size. Shared tokens count once."""
        tree, seen, edited, size = Tree(self.device), set(), 0, 0
        for stop in range(start, len(items)):
            sequences, extra = cost(items[stop])
            for tokens in sequences:
                if tokens not in seen:
                    seen.add(tokens)
                    tree.path(tokens)
            edited += extra
            # One long prompt may fill the budget alone: its edits still get a share.
            budget = self.batch_tokens + max(map(len, sequences)) * (self.batch_tokens >= 256)
            if stop > start and len(tree.token) + edited > budget:
                return stop, min(size, self.batch_tokens)
            size = len(tree.token) + edited
        return len(items), min(size, self.batch_tokens) if len(items) - start > 1 else size
