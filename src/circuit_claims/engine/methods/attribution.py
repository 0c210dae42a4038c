"""Edge attribution patching, with gradients integrated along the way from the donor's embeddings to the prompt's.

It is the method of Hanna, Pezzelle and Belinkov (2024). An edge's score is its sender's change from the donor to the
prompt, times the metric's gradient at its receiver's input. Tokens before the first that differs have no change, so
they run once, with no gradient.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.base import Engine
from circuit_claims.engine.batch import Batch
from circuit_claims.engine.edits.activations import Dense
from circuit_claims.engine.edits.operations import Operations
from circuit_claims.engine.edits.sites import Observer
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.methods.activations import Arrays
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.plan.positions import Source
from circuit_claims.engine.plan.resolver import Resolver, Row
from circuit_claims.engine.plan.runs import EDIT, OWN, WATCH, Of, Operation, Runs
from circuit_claims.engine.plan.tree import Nodes, ragged
from circuit_claims.engine.readout.answers import Query, finite
from circuit_claims.errors import ClaimsError
from circuit_claims.models.anatomy import kind_of, layer_of
from circuit_claims.models.tokens import Ids
from circuit_claims.spec.edits import Donor
from circuit_claims.spec.graph import Graph
from circuit_claims.spec.metric import Metrics
from circuit_claims.spec.position import Slice
from circuit_claims.spec.readings import AttributionQuery
from circuit_claims.spec.sites import Site

_OWN_EDITS = 2
"""They come before the query's, in each run."""
_MEMORY = 6
"""A token with a gradient takes about as much as so many without."""
_ROWS_AT_A_TIME = 128
"""Each has a copy for every head, and those should stay in a CPU's cache."""


def _along_the_way(steps: int) -> list[float]:
    """How far from the donor each gradient is taken: at each step's start, as the authors do.

    A single one is taken at the prompt.
    """
    return [1.0] if steps == 1 else [step / steps for step in range(steps)]


def _require_same_length(resolver: Resolver, prompt: str, donor: Donor) -> None:
    for each in donor if isinstance(donor, tuple) else [donor]:
        if (theirs := resolver.positions.length(each)) != (ours := resolver.positions.length(prompt)):
            raise ClaimsError(
                f"attribute: the donor {each!r} has {theirs} tokens and the prompt {prompt!r} has {ours}: "
                "give donors that match their prompts token for token"
            )


class Attributor:
    """Making one loads no weights, and raises whatever is wrong with the query.

    Each prompt has a run for each step, and then one as it is, in which the senders are read.
    """

    def __init__(self, engine: Engine, query: AttributionQuery, metrics: Metrics) -> None:
        anatomy, resolver, reader = engine.checkpoint.anatomy, Resolver(engine.dictionary), engine.reader()
        self._query, self._metrics, self._each = query, metrics, query.steps + 1
        anatomy.check_edges(whole_graph=True)
        self._graph = Graph(anatomy.depth, anatomy.heads("q", 0), anatomy.heads("k", 0), anatomy.is_parallel)
        self._candidates = [
            reader.candidates(*asked) for asked in zip(query.prompts, query.answers, strict=True)
        ]
        [route], rows, changed = resolver.targets.routes((Site("embed"),)), list[Row](), []
        for number, (prompt, donor) in enumerate(zip(query.prompts, query.donors, strict=True)):
            _require_same_length(resolver, prompt, donor)
            span, source = resolver.borrowed(prompt, Slice(None, None), donor, None)
            if not query.edits:
                span, source = resolver.positions.from_first_difference(prompt, span, source)
            changed.append((*span, source.first))
            edits = resolver.edit_rows(0, prompt, query.edits, beside=Of.SITES)
            for run, share in enumerate([*_along_the_way(query.steps), None], number * self._each):
                if share is not None:  # that share of the prompt's embeddings, and the rest of the donor's
                    rows.append((run, 0, *span, *route, Operation.SET, *Source(OWN), share, False))
                    rows.append((run, 1, *span, *route, Operation.ADD, *source, 1 - share, False))
                rows += [(run, _OWN_EDITS + place, *rest) for _, place, *rest in edits]
        self._firsts, self._sizes, self._sources = np.array(changed).T
        prompts = np.array([resolver.positions.sequence(prompt) for prompt in query.prompts]).repeat(
            self._each
        )
        edited = np.array(rows, EDIT)
        self._runs = resolver.tabulated(prompts, np.zeros(len(prompts), bool), edited, np.empty(0, WATCH))

    def run(self, engine: FastEngine) -> Arrays:
        receivers, count = self._graph.receivers(), len(self._query.prompts)
        scores = torch.zeros(len(self._graph.senders()), len(receivers), dtype=torch.float64)
        alone = Runs(self._runs.sequences, self._runs.prompts[:: self._each], self._runs.frozen[:count])
        senders = list(map(engine.checkpoint.anatomy.number, self._graph.senders()))
        self._runs = engine.with_means(self._runs, senders)
        idle, further = [], _MEMORY * self._each * int(self._sizes.max())
        with engine.working("attributing", count) as done:
            for part, its_idle in engine.in_batches(
                alone, lambda some: self._batch(engine, some), done, further
            ):
                scores += finite(part.cpu())
                idle.append(its_idle)
        edges = [scores[: self._graph.senders_before(site), column] for column, site in enumerate(receivers)]
        return {
            "scores": (torch.cat(edges) / count).float().numpy(),
            "graph": np.array(self._graph, np.int32),
            "idle_edits": np.concatenate(idle),
        }

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _batch(self, engine: FastEngine, some: slice) -> tuple[Float[Tensor, "sender receiver"], np.ndarray]:
        plan = Plan(engine.dictionary, self._runs[some.start * self._each : some.stop * self._each])
        prompt, further = ragged(self._sizes[some])
        by_run = [
            plan.nodes(prompt * self._each + run, self._firsts[some][prompt] + further)
            for run in range(self._each)
        ]
        donors = partial(Operations(plan).whole_means, (self._sources[some][prompt] + further).tolist())
        seen = _Seen(engine, self._graph, np.array(by_run[:-1]), by_run[-1], donors)
        batch = Batch(engine.network, plan, observer=seen.observer())
        logprobs = self._logprobs(batch, some)
        slopes = [
            self._metrics.gradient(prompt, its) / self._query.steps
            for prompt, its in enumerate(finite(logprobs.detach().cpu()).numpy(), some.start)
        ]
        objective = (logprobs * torch.from_numpy(np.array(slopes, np.float32)).to(engine.device)).sum()
        idle = batch.effects.idle(batch.effects.flags().cpu())[self._each - 1 :: self._each, _OWN_EDITS:]
        return seen.scores(objective), idle

    def _logprobs(self, batch: Batch, some: slice) -> Float[Tensor, "prompt step answer"]:
        """Of whole answers, each in its likelier spelling."""
        steps, answers = self._query.steps, self._query.answers[some]
        asked: dict[Query, int] = {}
        read, ways = list[tuple[int, int, int]](), list[Ids]()
        for prompt, candidates in enumerate(self._candidates[some]):
            spelt = [(s[0], s[-1]) for s in (candidates.spellings[answer] for answer in answers[prompt])]
            for run in range(prompt * self._each, prompt * self._each + steps):
                rows = {
                    start: asked.setdefault(Query(run, start, ()), len(asked)) for start in candidates.wanted
                }
                for tokens in chain.from_iterable(spelt):
                    read += [(rows[tokens[:n]], token, len(ways)) for n, token in enumerate(tokens)]
                    ways.append(tokens)
        logprobs = batch.network.logits(batch.finals(*batch.reach(list(asked)))).log_softmax(
            1, dtype=torch.float32
        )
        row, token, way = torch.tensor(read, device=logprobs.device).T
        sums = logprobs.new_zeros(len(ways)).index_add(0, way, logprobs[row, token])
        return sums.view(len(answers), steps, -1, 2).amax(-1)


class _Seen:
    """One batch's senders and receivers. A *place* is a position of a prompt, at or after its first change."""

    def __init__(
        self, engine: FastEngine, graph: Graph, steps: Nodes, edited: Nodes, donors: Callable[[Dense], Tensor]
    ) -> None:
        """By place: its node in each step's run, that in the prompt's own, and a site's mean on the donors."""
        self._network, self._graph = engine.network, graph
        self._steps, self._edited, self._donors = steps, edited, donors
        number = engine.checkpoint.anatomy.number
        self._senders = {number(site) for site in graph.senders()}
        self._receivers = {number(site): site for site in graph.receivers()}
        self._streams = {number(Site("resid_pre", layer)) for layer in range(graph.layers)}
        self._changes: list[Float[Tensor, "sender place d_model"]] = []
        self._entering: dict[int, Tensor] = {}
        self._inputs: dict[int, tuple[Tensor, Tensor]] = {}
        """By receiver: its rows, and which of them are the steps' nodes."""

    def observer(self) -> Observer:
        return Observer({*self._senders, *self._receivers, *self._streams}, self._senders, self._see)

    def _see(self, arriving: Tensor, seen: Dense) -> None:
        if seen.site in self._receivers:
            self._inputs[seen.site] = arriving, seen.own_rows(self._steps.ravel())
        elif seen.site in self._streams:
            self._entering[layer_of(seen.site)] = seen.table.detach()[seen.rows(self._steps.ravel()), 0]
        else:
            self._changes.append(self._change(seen))
            if kind_of(seen.site) == "embed":  # no weight has a gradient, so the graph starts here
                seen.table = seen.table.detach().requires_grad_()

    @torch.no_grad()
    def _change(self, seen: Dense) -> Float[Tensor, "sender place d_model"]:
        """What each adds to the stream in the prompt, less what it would add with the donor's value."""
        network, layer, own = self._network, layer_of(seen.site), seen.table[seen.rows(self._edited)]
        change = (own.float() - self._donors(seen)).transpose(0, 1)
        if kind_of(seen.site) != "z":
            return change
        change = change @ network.writing_weights(layer).float()
        if not network.architecture.after_attention:
            return change
        output = network.attention_out(layer, own.flatten(1)).float()
        return network.after_attention(layer, output) - network.after_attention(layer, output - change)

    def scores(self, objective: Tensor) -> Float[Tensor, "sender receiver"]:
        gradients = torch.autograd.grad(
            objective, [rows for rows, _ in self._inputs.values()], materialize_grads=True
        )
        by_site, changes = (
            dict(zip(self._inputs, gradients, strict=True)),
            torch.cat(self._changes).flatten(1),
        )
        columns = []
        for site, receiver in self._receivers.items():
            at_inputs = self._at_the_input(site, by_site.pop(site)[self._inputs[site][1]])
            senders = self._graph.senders_before(receiver)
            products = changes[:senders] @ at_inputs.flatten(1).T
            columns.append(torch.nn.functional.pad(products, (0, 0, 0, len(changes) - senders)))
        return torch.cat(columns, 1)

    def _at_the_input(
        self, site: int, gradient: Float[Tensor, "row width"]
    ) -> Float[Tensor, "head place d_model"]:
        """Summed over the steps. A head's is taken back through its own projection, and the norm."""
        by_step = gradient.unflatten(0, self._steps.shape)
        if kind_of(site) not in "qkv":
            return gradient.float().view(*self._steps.shape, -1).sum(0)[None]
        layer, (weights, _) = layer_of(site), self._network.reading_weights(site)
        total = torch.zeros(len(weights), by_step.shape[1], weights.shape[1], device=gradient.device)
        for stream, at_heads in zip(
            self._entering[layer].unflatten(0, self._steps.shape), by_step, strict=True
        ):
            for start in range(0, len(stream), _ROWS_AT_A_TIME):
                some = slice(start, start + _ROWS_AT_A_TIME)
                copies = stream[some].expand(len(weights), -1, -1).contiguous().requires_grad_()
                normalized = self._network.before_attention(layer, copies)
                after_norm = at_heads[some].unflatten(1, (len(weights), -1)).transpose(0, 1) @ weights.mT
                total[:, some] += torch.autograd.grad(normalized, copies, after_norm)[0]
        return total
