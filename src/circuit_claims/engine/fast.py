"""The default engine: splits requests into batches that fit in memory, and runs them."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from circuit_claims.engine.base import Engine
from circuit_claims.engine.batch import Batch
from circuit_claims.engine.edits.features import value_bias
from circuit_claims.engine.forward.hooks import depth_to
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.forward.products import pack
from circuit_claims.engine.means.averager import Averager, Averages, Wanted
from circuit_claims.engine.means.means import Means
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.plan.runs import Runs
from circuit_claims.engine.plan.splitter import Splitter
from circuit_claims.engine.prefixes.cache import PrefixCache, capacity
from circuit_claims.engine.proof import prove
from circuit_claims.engine.readout.answers import Query, Reader, finite
from circuit_claims.engine.readout.guesses import guess_answers
from circuit_claims.models.checkpoint import is_out_of_memory
from circuit_claims.models.config import most_positions
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.models.tokens import Ids
from circuit_claims.models.weights import empty_model
from circuit_claims.progress import progress
from circuit_claims.spec.edits import Steer, Watch
from circuit_claims.spec.ids import Tokens
from circuit_claims.spec.position import Slice
from circuit_claims.spec.request import Measurement, Request
from circuit_claims.spec.sites import Site
from circuit_claims.spec.subject import Subject

_CPU_BYTES = 1 << 29
_CPU_TOKENS, _GPU_TOKENS = 1 << 14, 1 << 16
_CPU_TOKENS_READ = 1 << 11
"""Readings share no clean run. Products gain nothing from more rows, and the allocator stops reusing their memory."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Results are many small objects with no cycles, and each few thousand would start a search of the whole heap.

    `test_requests_that_are_already_built`, in the benchmarks, times both ways.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Read(NamedTuple):
    """Of one batch."""

    numbers: Float[Tensor, " number"]
    """By run, watch, position, site and head."""
    idle_edits: list[tuple[int, ...]]


class FastEngine(Engine):
    name = "fast"

    def __init__(self, subject: Subject, device: str | None = None, worker: int = 0) -> None:
        super().__init__(subject, device, worker)
        self._means = Means(self.checkpoint.anatomy)
        self._prefixes: PrefixCache | None = None
        if isinstance(self.dictionary, Transcoders):
            engine = weakref.proxy(self)  # a cycle would keep the weights after the engine is dropped
            self.dictionary.value_bias = lambda layer, with_norm: value_bias(engine.network, layer, with_norm)

    @cached_property
    def network(self) -> Network:
        network = Network(self.checkpoint.load(self.device, self.dtype), self.checkpoint.anatomy)
        prove(network, self._plain(network))
        pack(network.model)
        return network

    @cached_property
    def plain_model(self) -> PreTrainedModel:
        return self._plain(self.network)

    def _plain(self, network: Network) -> PreTrainedModel:
        """As transformers builds it, around the same weights."""
        model = empty_model(self.checkpoint.config, self.dtype)
        model.load_state_dict(network.weights(), assign=True)
        torch.nn.Module.to(model, self.device)
        model.eval().requires_grad_(False)
        return model

    @property
    def is_loaded(self) -> bool:
        return "network" in vars(self)

    def load(self) -> None:
        _ = self.network

    @cached_property
    def batch_tokens(self) -> int:
        """Set by the model and the device's total memory, not by what is free, so rounding is repeatable."""
        config, budget, most = self.checkpoint.config, _CPU_BYTES, _CPU_TOKENS
        if self.device.type == "cuda":
            budget, most = torch.cuda.get_device_properties(self.device).total_memory // 6, _GPU_TOKENS
        layers, query_heads = self.checkpoint.anatomy.layers, config.num_attention_heads
        # Linear attention keeps its inputs, and a layer with no keys of its own keeps a copy of another's.
        keys_and_values = sum(
            2 * (layer.key_heads or query_heads) * layer.d_head or config.hidden_size for layer in layers
        )
        neurons = max(layer.neurons for layer in layers) or 4 * config.hidden_size
        one_layers_work = 4 * neurons + 16 * config.hidden_size
        bytes_a_token = (keys_and_values + one_layers_work) * self.dtype.itemsize
        return min(most, max(1, budget // bytes_a_token))

    def with_means(self, runs: Runs, sites: Collection[int] = ()) -> Runs:
        """With the means over large sets of donors taken beforehand: wherever edits read them, and at `sites`."""
        return self._means.supply(runs, sites, self._average)

    def _average(self, wanted: Wanted) -> Averages:
        averager = Averager(self.network, self.dictionary, wanted)
        with self.working("averaging donors", len(averager.donors)) as done:
            parts = self.in_batches(averager.donors, averager.part, done, further=0, only_reads=True)
            return averager.total(parts)

    def batch(self, runs: Runs, depth: int | None = None, guessed: Sequence[Query] = ()) -> Batch:
        """What is `guessed` runs in the same pass as the prompts."""
        plan = Plan(self.dictionary, runs)
        for run, tokens, _ in guessed:
            plan.tree.path(tokens, after=int(plan.continued[run]))
        if self._prefixes is None or len(self._prefixes) == self._prefixes.capacity:
            self._prefixes = PrefixCache(capacity(self.checkpoint.anatomy, self.device, self.dtype))
        return Batch(self.network, plan, depth, cache=self._prefixes)

    def forget_prefixes(self) -> None:
        self._prefixes = None

    @_collector_paused()
    def measure(self, requests: Sequence[Request], among: Sequence[str] = ()) -> list[Measurement]:
        order = sorted(range(len(requests)), key=list(map(_what_it_shares, requests)).__getitem__)
        ordered, reader = [requests[i] for i in order], self.reader(among)
        runs = self.with_means(self.resolve(ordered))

        def run(some: slice) -> list[Measurement]:
            return self._measure(reader, ordered[some], runs[some])

        with self.working("measuring", len(runs)) as done:
            results = dict(zip(order, chain.from_iterable(self.in_batches(runs, run, done)), strict=True))
        return [results[i] for i in range(len(requests))]

    def _measure(self, reader: Reader, requests: Sequence[Request], runs: Runs) -> list[Measurement]:
        guessed = guess_answers(reader, requests, runs, most_positions(self.network.config))
        batch = self.batch(runs, guessed=guessed)
        ask = partial(batch.ask, top=max([request.top for request in requests]))
        results = reader.read(requests, ask, guessed)
        return [
            request.answered(
                **result,
                activations=seen.activations,
                patterns=seen.patterns,
                idle_edits=idle,
                zeroed=self.zeroed(request),
            )
            for request, result, seen, idle in zip(
                requests, results, batch.watched(requests), batch.idle_edits(), strict=True
            )
        ]

    def read(self, requests: Sequence[Request]) -> Iterator[Read]:
        """What these requests watch, a batch at a time. No layer runs beyond the last site that is watched."""
        runs = self.with_means(self.resolve(requests))
        watched = runs.entries(runs.watches[np.unique(runs.watches["target"], return_index=True)[1]])["site"]
        depth = depth_to(np.unique(watched).tolist())

        def run(some: slice) -> Read:
            batch = self.batch(runs[some], depth)
            return Read(batch.watched_numbers(), batch.idle_edits())

        with self.working("reading activations", len(runs)) as done:
            yield from self.in_batches(runs, run, done, further=0, only_reads=True)

    def logits(self, prompt: str) -> Float[Tensor, "position vocab"]:
        watch = Watch(name="logits", sites=(Site("logits"),), position=Slice(None, None))
        [read] = self.read([Request(prompt=prompt, watch=(watch,))])
        return read.numbers.view(len(self.vocabulary.prompt(prompt)), -1)

    def trace(
        self, sequences: Sequence[Ids], layers: Collection[int], hooks: Sequence[str], last: bool = True
    ) -> dict[int, list[Float[Tensor, "token width"]]]:
        """Clean tensors by layer and hook, on the CPU: at each sequence's last token, or at all."""
        sites = [self.dictionary.site(hook, layer) for layer in layers for hook in hooks]
        watches = tuple(
            Watch(name=str(i), sites=(s,), position=-1 if last else Slice(None, None))
            for i, s in enumerate(sites)
        )
        requests = [Request(prompt=Tokens(ids), watch=watches) for ids in sequences]
        anatomy = self.checkpoint.anatomy
        widths = [anatomy.heads(kind, layer) * anatomy.width(kind, layer) for kind, layer, _ in sites]
        counts = [1 if last else len(ids) for ids in sequences]
        numbers = torch.cat([each.numbers for each in self.read(requests)]).to(self.dtype)
        parts = numbers.split([count * width for count in counts for width in widths])
        by_site = (torch.cat(parts[i :: len(sites)]).view(-1, width) for i, width in enumerate(widths))
        return {layer: list(islice(by_site, len(hooks))) for layer in layers}

    def activations(self, sequences: Sequence[Ids], layers: Collection[int]) -> Iterator[tuple[int, Tensor]]:
        """Every feature at each sequence's last token, with one layer's dictionary in memory at a time."""
        traced = self.trace(sequences, layers, [self.dictionary.input_hook])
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

    @contextmanager
    def working(self, label: str, total: int) -> Iterator[Callable[[int], object]]:
        """Shows progress, and gives the function that advances it."""
        if total:
            self.load()  # the download's progress comes before ours
        with progress(label, total) as bar:
            yield bar.update

    def in_batches[R](
        self,
        runs: Runs,
        run: Callable[[slice], R],
        done: Callable[[int], object],
        further: int = 1,
        only_reads: bool = False,
    ) -> Iterator[R]:
        """Calls `run` on stretches of `runs` that fit in memory, if each goes on for `further` tokens."""
        start, splitter, failed = 0, Splitter(runs, further, self.device), None
        most = _CPU_TOKENS_READ if only_reads and self.device.type == "cpu" else inf
        while start < len(runs):
            stop, tokens = splitter.fill(start, int(min(self.batch_tokens, most)))
            try:
                with torch.inference_mode():
                    result = run(slice(start, stop))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if stop - start == 1 and failed == (start, stop):
                    what = f"even one prompt of {tokens:,} tokens does not fit"
                    raise self.checkpoint.out_of_memory(what, self.device, self.dtype) from None
                self.forget_prefixes()  # so even a single run gets a second try
                failed = start, stop
                if stop - start > 1:
                    self.batch_tokens = min(tokens, self.batch_tokens) // 2
                continue
            yield result
            done(stop - start)
            start = stop


def _what_it_shares(request: Request) -> tuple[list[tuple[str, ...]], str]:
    """Requests with the same means, and then the same prompt, go together: a batch has few clean prompts."""
    means = [e.donor for e in request.edits if not isinstance(e, Steer) and type(e.donor) is tuple]
    return means, request.prompt
