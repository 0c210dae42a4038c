"""Runs the same prompts and answers again and again under changing feature edits, with a gradient: for training.

Everything clean is computed once. Each later call runs only the edited tokens, from the first edited layer on.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.network import Site, Tap, in_turn
from circuit_claims.engine.tree import ROOT, Nodes, Round, Tree
from circuit_claims.models.tokens import Tokens

Features = Mapping[int, Sequence[int]]
"""By layer, in order. Laid end to end, they are the columns of a `Change`."""


class Take(NamedTuple):
    """A prompt that is edited at one position, and the answer whose probability is wanted. Attention is frozen."""

    prompt: Tokens
    position: int
    answer: Tokens
    lasting: bool


class Change(NamedTuple):
    """At each edited token, a feature goes `weight` of the way to `scale` times its clean value, plus `given`."""

    weight: Float[Tensor, "edited feature"]
    scale: Float[Tensor, "edited feature"]
    given: Float[Tensor, "edited feature"]


class Rehearsal:
    """The edited tokens are numbered take by take. `take` and `step` say which each is; step 0 is in the prompt."""

    def __init__(self, engine: FastEngine, features: Features, takes: Sequence[Take]) -> None:
        self._engine, self._takes = engine, takes
        self._tree = Tree(engine.device, keeps_queries=True)
        self._paths = [self._tree.path(take.prompt + take.answer[:-1]) for take in takes]
        steps = [len(take.answer) if take.lasting else 1 for take in takes]
        self.take = torch.arange(len(takes)).repeat_interleave(torch.tensor(steps))
        self.step = torch.cat([torch.arange(count) for count in steps])
        self._features = features
        # An edited token borrows its twin's MLP output, which is kept only where some node is to start.
        self._start = Site(min(features), engine.dictionary.output_hook).start
        self._tree.edited(twin=0, parent=ROOT, start=self._start, frozen=False)
        clean = Round(self._tree)
        taps: dict[Site, Tap] = {
            Site(layer, engine.dictionary.input_hook): partial(self._keep, layer) for layer in features
        }
        with torch.no_grad():
            engine.network.run(clean, taps)

    def _keep(self, layer: int, inputs: Tensor) -> None:
        self._tree.keep(layer, "inputs", inputs)

    def logprobs(self, change: Change) -> Float[Tensor, " take"]:
        """Of each take's answer."""
        features = self._features
        engine, dictionary, tree = self._engine, self._engine.dictionary, self._tree.fork()
        edited, reading = self._lay_out(tree)
        this_round = Round(tree)
        writes: list[tuple[int, Tensor]] = []

        def read(layer: int, columns: slice, inputs: Tensor) -> None:
            rows = this_round.table_rows(Site(layer, dictionary.input_hook).start)
            table = tree.keep(layer, "inputs", inputs)
            seen, seen_clean = (table[rows[this_round.upload(n)]] for n in (edited, this_round.twin[edited]))
            encode = dictionary.encoder(layer, features[layer])
            wanted = change.scale[:, columns] * encode(seen_clean.detach()) + change.given[:, columns]
            amounts = (change.weight[:, columns] * (wanted - encode(seen))).to(inputs.dtype)
            if (scale := dictionary.coding(layer).output_scale(seen)) is not None:
                amounts = amounts * scale
            W_dec = dictionary.decoder(engine.network.decoder, layer, features[layer])
            writes.extend(
                (later, amounts @ W_dec[:, later - layer]) for later in dictionary.layers_written(layer)
            )

        def write(layer: int, output: Tensor) -> Tensor:
            added = torch.stack([vectors for at, vectors in writes if at == layer]).sum(0)
            return output.index_add(0, this_round.rows(edited), added)

        taps: dict[Site, list[Tap]] = {}
        for (layer, some), stop in zip(
            features.items(), accumulate(map(len, features.values())), strict=True
        ):
            taps[Site(layer, dictionary.input_hook)] = [partial(read, layer, slice(stop - len(some), stop))]
        for layer in {later for first in features for later in dictionary.layers_written(first)}:
            taps.setdefault(Site(layer, dictionary.output_hook), []).append(partial(write, layer))
        resid = engine.network.run(this_round, {site: partial(in_turn, each) for site, each in taps.items()})
        logits = engine.network.logits(resid[this_round.rows(reading)])
        tokens = this_round.upload(np.array([token for take in self._takes for token in take.answer]))
        steps = -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")
        by_take = steps.split([len(take.answer) for take in self._takes])
        return torch.nn.utils.rnn.pad_sequence(list(by_take)).sum(0)

    def _lay_out(self, tree: Tree) -> tuple[Nodes, Nodes]:
        """The nodes that are edited, and those whose next token is a token of an answer."""
        edited, reading = [], []
        for take, path in zip(self._takes, self._paths, strict=True):
            nodes, length = list(path), len(take.prompt)
            for at in range(take.position, len(path)):
                parent = nodes[at - 1] if at else ROOT
                nodes[at] = tree.edited(path[at], parent, self._start, frozen=at < length)
            edited += [nodes[take.position], *(nodes[length:] if take.lasting else ())]
            reading += nodes[length - 1 :]
        return np.array(edited), np.array(reading)
