"""One batch of runs on the fast engine: its prompts run first, and their continuations on demand."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.edits.sites import Observer, RoundOfSites, Sites
from circuit_claims.engine.forward.attention import TreeAttention
from circuit_claims.engine.forward.forward import forward
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.plan.layout import Groups, Plan
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.tree import Nodes, upload
from circuit_claims.engine.prefixes.cache import PrefixCache
from circuit_claims.engine.prefixes.reuse import Returning, Reuse
from circuit_claims.engine.readout.answers import Query, Step, finite, padded, short, steps
from circuit_claims.engine.readout.logits import Summary, summary
from circuit_claims.models.tokens import Ids
from circuit_claims.spec.request import Request


class Watched(NamedTuple):
    """By the name of the watch."""

    activations: dict[str, tuple[float, ...]]
    patterns: dict[str, tuple[float, ...]]


class Batch:
    def __init__(
        self,
        network: Network,
        plan: Plan,
        depth: int | None = None,
        observer: Observer | None = None,
        cache: PrefixCache | None = None,
    ) -> None:
        """Runs the prompts, for their watches alone if it is given a `depth`.

        An observer may want gradients, so for one the clean run goes first.
        """
        self.network, self.plan, self.runs = network, plan, plan.runs
        self._sites = Sites(network, plan, plan.edited | plan.lasting if observer else plan.lasting)
        self.effects, self._depth = self._sites.effects, plan.anatomy.depth if depth is None else depth
        self._reuse = Reuse(PrefixCache(0) if cache is None else cache, plan, self._depth)
        self._latest_asked: dict[int, tuple[Ids, int]] = {}
        """By run, some tokens and their last node, so that a long text is not retraced at each of its tokens."""
        if observer:
            self._sites.kept.update(observer.kept)
            with torch.no_grad():
                self._run(Round(plan.tree, plan.clean_nodes), None, {})
            self._run(Round(plan.tree), None, plan.edited, observer)
        else:
            plan.spare_clean_nodes()
            self._run(
                *self._reuse.next_round(plan.read_after(self._depth - 1, predicts=depth is None)), plan.edited
            )

    def _run(
        self, this_round: Round, returning: Returning | None, edited: Groups, observer: Observer | None = None
    ) -> None:
        attention, self._latest = TreeAttention(this_round), this_round
        hooks = RoundOfSites(self._sites, attention, edited, observer).hooks()
        output = forward(self.network, attention, hooks, self._depth, returning)
        self._finals = self.plan.tree.keep("final", output)

    def finals(self, nodes: Nodes, edited: Groups | None = None) -> Float[Tensor, "node d_model"]:
        """The last layer's output at these nodes. Any that are new run first, with these edits."""
        tree = self.plan.tree
        if len(tree.computed) < len(tree):
            self._run(*self._reuse.next_round(), edited or {})
        return self._finals[self._latest.table_rows(self.plan.anatomy.depth)[upload(nodes, tree.device)]]

    def _continue_donors(self, steps: int) -> None:
        """Gives the donors of lasting edits this many tokens of their own greedy answers."""
        answers = list(self.plan.answers.values())
        while answers and len(answers[0]) <= steps:
            resid = self.finals(np.array([nodes[-1] for nodes in answers]))
            tokens = torch.cat(
                [self.network.logits(some).argmax(1) for some in resid.split(self.network.logit_rows)]
            )
            for nodes, token in zip(answers, tokens.tolist(), strict=True):
                nodes.append(self.plan.tree.child(nodes[-1], token))

    def reach(self, queries: Sequence[Query]) -> tuple[Nodes, Groups]:
        """The node of each query's last token, and what lasting edits write at the nodes that are new."""
        plan, tree, lasts = self.plan, self.plan.tree, self.plan.lasts.tolist()
        lasting_steps = [len(query.tokens) for query in queries if lasts[query.request]]
        self._continue_donors(max(lasting_steps, default=0))
        nodes, continued = plan.ends[[query.request for query in queries]], plan.continued.tolist()
        computed, lasting = len(tree.computed), dict[int, int]()
        for place, (run, tokens, _) in enumerate(queries):
            if tokens:
                known, node = self._latest_asked.get(run, ((), continued[run]))
                if tokens[:-1] != known:
                    known, node = (), continued[run]
                path = tree.path(tokens[len(known) :], after=node)
                nodes[place], self._latest_asked[run] = path[-1], (tokens, path[-1])
                if lasts[run]:
                    lasting |= {node: run for node in path if node >= computed}
        if not lasting:
            return nodes, {}
        return nodes, plan.edited_later(np.array([*lasting]), np.array([*lasting.values()]))

    def summary(self, nodes: Nodes, k: int, wanted: Nodes, edited: Groups | None = None) -> Summary:
        """Of the distribution that follows each node."""
        resid, tokens = self.finals(nodes, edited), upload(wanted, self.plan.tree.device)
        parts = zip(resid.split(self.network.logit_rows), tokens.split(self.network.logit_rows), strict=True)
        summaries = [summary(self.network.logits(rows), k, read) for rows, read in parts]
        return Summary(*map(torch.cat, zip(*summaries, strict=True)))

    def logits(self, nodes: Nodes, wanted: Nodes) -> Float[Tensor, "node token"]:
        """Of the tokens that are wanted after each node, and of no others in the vocabulary."""
        tokens, places = (
            upload(each, self.plan.tree.device) for each in np.unique(wanted, return_inverse=True)
        )
        parts = zip(
            *(each.split(self.network.logit_rows) for each in (self.finals(nodes), places)), strict=True
        )
        return torch.cat([self.network.logits(rows, tokens).gather(1, read) for rows, read in parts]).float()

    def ask(self, queries: list[Query], top: int) -> list[Step]:
        """Queries that end at one node share a distribution."""
        nodes, edited = self.reach(queries)
        asked = nodes.tolist()
        wanted = dict.fromkeys(asked, tuple[int, ...]())
        for node, query in zip(asked, queries, strict=True):
            wanted[node] = tuple({*wanted[node], *query.wanted})
        lists = list(wanted.values())
        found = steps(self.summary(np.array([*wanted]), max(top, 2), padded(lists), edited), lists)
        by_node = dict(zip(wanted, found, strict=True))
        return [by_node[node] for node in asked]

    def watched_numbers(self) -> Float[Tensor, " number"]:
        """By run, watch, position and target, on the host."""
        return finite(self._sites.watches.numbers.cpu())

    def watched(self, requests: Sequence[Request]) -> list[Watched]:
        """For the requests that these runs were resolved from."""
        values, rows = map(short, self.watched_numbers().tolist()), self.runs.watches
        found = [Watched({}, {}) for _ in requests]
        sizes = rows["positions"] * rows["targets"] * rows["width"]
        for run, place, size in zip(
            rows["run"].tolist(), rows["place"].tolist(), sizes.tolist(), strict=True
        ):
            watch = requests[run].watch[place]
            table = found[run].patterns if watch.is_of_attention else found[run].activations
            table[watch.name] = table.get(watch.name, ()) + tuple(islice(values, size))
        return found

    def idle_edits(self) -> list[tuple[int, ...]]:
        """For each run, the places of its edits that changed nothing."""
        idle: list[tuple[int, ...]] = [()] * len(self.runs)
        for run, place in np.argwhere(self.effects.idle(self.effects.flags().cpu())).tolist():
            idle[run] += (place,)
        return idle
