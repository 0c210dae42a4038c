"""The default engine: splits requests into batches that fit in memory, and runs them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.attention import ATTENTION
from circuit_claims.engine.base import Engine
from circuit_claims.engine.batch import Batch
from circuit_claims.engine.edits import Mask
from circuit_claims.engine.network import Network, Site
from circuit_claims.engine.reading import Query, Reader, finite
from circuit_claims.engine.tree import Round, Tree
from circuit_claims.models.checkpoint import is_out_of_memory
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.models.tokens import Tokens
from circuit_claims.progress import progress
from circuit_claims.spec.request import Measurement, Request, Steer

T = TypeVar("T")
R = TypeVar("R")
_CPU_BYTES = 1 << 29
_MOST_TOKENS = 16384
_CRAMPED = 256
"""Only running out of memory leaves a batch fewer tokens than this."""


class _Cost(NamedTuple):
    """The tokens that one item puts in a batch. Other items may share its clean sequences."""

    sequences: list[Tokens]
    own_tokens: int = 0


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
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        keys_and_values = 2 * config.num_hidden_layers * kv_heads * d_head
        one_layers_work = 4 * self.checkpoint.architecture.d_mlp(config) + 16 * config.hidden_size
        bytes_a_token = (keys_and_values + one_layers_work) * self.dtype.itemsize
        return min(_MOST_TOKENS, max(1, budget // bytes_a_token))

    def measure(self, requests: Sequence[Request], among: Sequence[str] = ()) -> list[Measurement]:
        reader = self.reader(among)
        return self._each(requests, lambda some: self._measure(some, reader))

    def margins(self, requests: Sequence[Request]) -> list[dict[str, float]]:
        """Each answer's margin alone, for a search: half the work, since no prediction is followed."""
        reader = self.reader()
        return self._each(requests, lambda some: reader.read(some, Batch(self, self.network, some).ask, True))

    def watched(self, requests: Sequence[Request]) -> list[dict[str, tuple[float, ...]]]:
        """The watched activations alone, for a search: one pass over the prompts."""
        return self._each(requests, lambda some: Batch(self, self.network, some).activations())

    def logprobs(
        self, requests: Sequence[Request], answers: Sequence[Tokens], mask: Mask | None = None
    ) -> Float[Tensor, " request"]:
        """The log-probability of each request's answer, with a gradient for the mask's weights.

        The requests run as one batch, since a backward pass keeps all of them in memory anyway.
        """
        self.check(requests)
        queries = [
            Query(index, answer[:step], wanted=(token,))
            for index, answer in enumerate(answers)
            for step, token in enumerate(answer)
        ]
        logits = self.network.logits(Batch(self, self.network, requests, mask).resid(queries))
        wanted = torch.tensor([query.wanted for query in queries], device=self.device)
        steps = logits.log_softmax(-1, dtype=torch.float32).gather(1, wanted)[:, 0]
        by_answer = steps.split([len(answer) for answer in answers])
        return torch.nn.utils.rnn.pad_sequence(list(by_answer)).sum(0)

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

    def _cost(self, request: Request) -> _Cost:
        prompts, edited = [request.prompt], 0
        for edit in request.edits:
            if isinstance(edit, Steer):
                prompts += edit.toward + edit.away
            elif edit.donor is not None:
                prompts.append(edit.donor)
            position = -1 if isinstance(edit, Steer) else edit.position
            first = self.vocabulary.positions(request.prompt, position)[0]
            edited = max(edited, len(self.vocabulary.prompt(request.prompt)) - first)
        return _Cost([self.vocabulary.prompt(prompt) for prompt in prompts], edited + 1)  # and its answer's

    def trace(
        self, sequences: Sequence[Tokens], layers: Collection[int], hooks: Sequence[str], last: bool = True
    ) -> dict[int, list[Float[Tensor, "token ..."]]]:
        """Clean tensors by layer and hook, on the CPU: each sequence's last token, or each distinct token."""

        def run(batch: Sequence[Tokens]) -> dict[int, list[Tensor]]:
            tree = Tree(self.device)
            ends = [tree.path(tokens)[-1] for tokens in batch]
            silent = self.checkpoint.silent_positions
            this_round = Round(tree)
            rows = this_round.rows(ends if last else [n for n, p in enumerate(tree.position) if p >= silent])
            seen: dict[Site, Tensor] = {}

            def read(site: Site, tensor: Tensor) -> None:
                seen[site] = finite(tensor[rows].cpu())

            sites = [Site(layer, hook) for layer in layers for hook in hooks]
            self.network.run(this_round, {site: partial(read, site) for site in sites}, max(layers) + 1)
            return {layer: [seen[Site(layer, hook)] for hook in hooks] for layer in layers}

        parts = list(self._in_batches(sequences, lambda tokens: _Cost([tokens]), run, "reading activations"))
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
        """At each prompt's last token, the squared error over the squared true output, across `layers`."""
        dictionary = self.dictionary
        if not isinstance(dictionary, Transcoders) or not layers:
            return [0.0] * len(prompts)
        read = range(max(layers) + 1) if dictionary.files.cross_layer else layers
        sequences = [self.vocabulary.prompt(prompt) for prompt in prompts]
        traced = self.trace(sequences, read, [dictionary.input_hook, dictionary.output_hook])
        inputs = {layer: tensors[0].to(self.device) for layer, tensors in traced.items()}
        real = torch.cat([dictionary.coding(layer).target(traced[layer][1].float()) for layer in layers], 1)
        rebuilt = torch.cat([dictionary.reconstruct(layer, inputs) for layer in layers], 1).float().cpu()
        size = real.square().sum(1).clamp(min=1e-12)  # an output of zero gives a large error, not NaN
        return [round(e, 4) for e in finite((rebuilt - real).square().sum(1) / size).tolist()]

    def _in_batches(
        self,
        items: Sequence[T],
        cost: Callable[[T], _Cost],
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

    def _fill(self, items: Sequence[T], start: int, cost: Callable[[T], _Cost]) -> tuple[int, int]:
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
            allowance = max(map(len, sequences)) if self.batch_tokens >= _CRAMPED else 0
            if stop > start and len(tree) + edited > self.batch_tokens + allowance:
                return stop, min(size, self.batch_tokens)
            size = len(tree) + edited
        alone = len(items) - start == 1
        return len(items), size if alone else min(size, self.batch_tokens)
