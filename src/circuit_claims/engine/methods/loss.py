"""The loss at every token of many texts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from circuit_claims.engine.base import Engine
from circuit_claims.engine.batch import Batch
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.methods.activations import Arrays
from circuit_claims.engine.plan.runs import Runs, distinct
from circuit_claims.engine.plan.tree import ragged
from circuit_claims.engine.readout.answers import finite
from circuit_claims.errors import ClaimsError
from circuit_claims.spec.readings import LossQuery
from circuit_claims.spec.request import Request


def runs_of(engine: Engine, query: LossQuery) -> Runs:
    first = Request(prompt=query.prompts[0], edits=query.edits, attention=query.attention)
    runs = engine.resolve([first.model_copy(update={"prompt": text}) for text in query.prompts])
    require_predictions(runs, query.prompts)
    return replace(runs, reads_all_logits=True)


def require_predictions(runs: Runs, texts: Sequence[str]) -> None:
    lengths = runs.lengths()
    if lengths.min() < 2:
        raise ClaimsError(
            f"loss: {texts[int(lengths.argmin())]!r} is one token, so none is predicted: give more"
        )
    is_seen = runs.edits["position"] < lengths[runs.edits["run"]] - 1
    if unseen := set(runs.edits["place"].tolist()) - set(runs.edits["place"][is_seen].tolist()):
        raise ClaimsError(
            f"loss: edit {min(unseen) + 1} is at the last token, after which nothing is predicted: "
            "give it position=slice(None), or the positions that you mean"
        )


def token_losses(batch: Batch) -> NDArray[np.float32]:
    """Of every run, end to end. Runs that share a token, and the one after it, share its logits."""
    plan, (run, position) = batch.plan, ragged(batch.plan.lengths - 1)
    nodes, following = plan.nodes(run, position), np.array(plan.tree.token)[plan.nodes(run, position + 1)]
    first, of_token = distinct(nodes, following)
    logprobs = batch.summary(nodes[first], 1, following[first, None]).wanted
    losses: NDArray[np.float32] = -finite(logprobs.cpu()).numpy()[of_token, 0]
    return losses


def loss(engine: FastEngine, runs: Runs, edits: int) -> Arrays:
    """`losses` are those of every text, end to end."""
    runs, counts = engine.with_means(runs), runs.lengths() - 1
    ends = np.append(0, counts.cumsum())
    losses, idle = np.empty(ends[-1], np.float32), np.zeros((len(runs), edits), bool)

    def run(some: slice) -> None:
        batch = engine.batch(runs[some])
        losses[ends[some.start] : ends[some.stop]] = token_losses(batch)
        idle[some] = batch.effects.idle(batch.effects.flags().cpu())[:, :edits]

    with engine.working("scoring texts", len(runs)) as done:
        list(engine.in_batches(runs, run, done, further=0))
    return {"losses": losses + np.float32(0), "counts": counts.astype(np.int32), "idle_edits": idle}
