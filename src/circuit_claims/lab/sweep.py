"""A sweep's results, as arrays."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from circuit_claims.errors import ClaimsError, Unavailable
from circuit_claims.extras import require_extra
from circuit_claims.lab.arrays import ALTERED
from circuit_claims.lab.describing import describe_edit, listed_sites
from circuit_claims.lab.display import REPLAYED, Part, Shown, counted
from circuit_claims.lab.readings import Reading, reading
from circuit_claims.lab.source import Source
from circuit_claims.lab.sweep_table import table
from circuit_claims.spec.grid import Grid
from circuit_claims.spec.metric import Metrics

if TYPE_CHECKING:
    import pandas as pd

    from circuit_claims.lab.readings import Measure


def sweep(source: Source, grid: Grid, metrics: Metrics | None) -> "Sweep":
    def prepare() -> "Measure":
        from circuit_claims.engine.methods.sweep import Sweeper

        return Sweeper(source.opened(), grid).run

    try:
        return Sweep(grid, reading(source, "sweep", grid, prepare), metrics)
    except Unavailable:
        if grid.logprobs or not source.replayed:
            raise
    # A record of the whole sweep has its logit differences too.
    return sweep(source, grid.model_copy(update={"logprobs": True}), metrics)


class Sweep(Shown):
    """What `lab.sweep` gives. Every array's first four axes are the prompt, the site, the position and the scale.

    None can be changed. A case that passes on a sweep in which no edit changed anything is not tested.
    """

    def __init__(self, grid: Grid, found: Reading, metrics: Metrics | None) -> None:
        self.grid, self._found, self._metrics = grid, found, metrics
        self._scores = found.array(
            "logprobs" if grid.logprobs else "logits", *grid.shape, len(grid.answers[0])
        )
        self.idle_edits: NDArray[np.bool_] = found.array("idle_edits", *grid.shape, len(grid.edits) + 1)
        """Along a fifth axis, whether each fixed edit and then the one that varies changed nothing."""
        self.texts = found.texts
        """Of the tokens in `top`."""
        if grid.logprobs and ((self.logprobs > 0).any() or (self.lead < 0).any() or (self.top < 0).any()):
            raise ClaimsError(f"the record's sweep: {ALTERED}")

    def _of_the_vocabulary(self, name: str, *further: int) -> NDArray[Any]:
        if not self.grid.logprobs:
            raise ClaimsError(
                f"this sweep has only logit differences: for its {name}, leave out logprobs=False"
            )
        return self._found.array(name, *self.grid.shape, *further)

    @property
    def logprobs(self) -> NDArray[np.float32]:
        """Of each whole answer, in its likeliest spelling, along a fifth axis."""
        return self._of_the_vocabulary("logprobs", len(self.grid.answers[0]))

    @property
    def top(self) -> NDArray[np.int32]:
        """The id of the likeliest next token. That is one token, and not a whole prediction."""
        return self._of_the_vocabulary("top")

    @property
    def lead(self) -> NDArray[np.float32]:
        """That token's lead in log-probability over the runner-up; 0 is a tie."""
        return self._of_the_vocabulary("lead")

    @property
    def loss(self) -> NDArray[np.float32]:
        """With `loss=True`: the mean loss over the prompt's tokens after its first, in nats."""
        if not self.grid.loss:
            raise ClaimsError("this sweep has no loss: ask for it with loss=True")
        return self._found.array("loss", *self.grid.shape)

    @cached_property
    def metric(self) -> NDArray[np.float64]:
        """That which was given; or else the logit difference, or a lone answer's log-probability."""
        answers = self._scores.shape[-1]
        metrics = self._metrics or Metrics(None, len(self._scores), answers)
        found = [metrics.of(prompt, its.reshape(-1, answers)) for prompt, its in enumerate(self._scores)]
        return np.reshape(found, self.grid.shape)

    @property
    def idle(self) -> NDArray[np.bool_]:
        """Where the edit that varies changed nothing, as when a zero is scaled."""
        return self.idle_edits[..., -1]

    @property
    def tied(self) -> NDArray[np.bool_]:
        """Where `top` is only one of several equally likely tokens."""
        tied: NDArray[np.bool_] = self.lead == 0
        return tied

    def logit_difference(self) -> NDArray[np.float32]:
        """Each prompt's first answer less its second."""
        if self._scores.shape[-1] < 2:
            raise ClaimsError("a logit difference needs two answers: add them to the sweep's answers")
        difference: NDArray[np.float32] = self._scores[..., 0] - self._scores[..., 1]
        return difference

    def _parts(self) -> list[Part]:
        grid, runs = self.grid, self.idle.size
        parts: list[Part] = [
            f"A sweep of {counted(runs, 'run')}: {_what_varies(grid)}, with {grid.attention} attention."
        ]
        parts += [f"In every run: {describe_edit(edit)}." for edit in grid.edits]
        parts += table(grid, *self._headline())
        if idle := int(self.idle.sum()):
            parts.append(f"In {idle:,} of {runs:,} runs the edit changed nothing.")
        return parts + [REPLAYED] * self._found.replayed

    def _headline(self) -> tuple[NDArray[np.floating], str]:
        """The most telling number that the sweep has, and what it is."""
        if self._metrics:
            return self.metric, "The metric"
        if self.grid.loss:
            return self.loss, "The loss in nats"
        names = [repr(answer) for answer in self.grid.answers[0]]
        if not names:
            return self.lead, "The likeliest token's lead in log-probability"
        if len(set(self.grid.answers)) > 1:
            names = ["each prompt's first answer", "its second"][: len(names)]
        if len(names) == 1:
            return self.logprobs[..., 0], f"The log-probability of {names[0]}"
        return self.logit_difference(), f"The logit difference between {names[0]} and {names[1]}"

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each run. It needs the `pandas` extra."""
        require_extra("pandas", "to_pandas()")
        import pandas as pd

        grid = self.grid
        axes = {
            "prompt": grid.prompts,
            grid.axis: grid.varied,
            "position": grid.positions,
            "scale" if grid.scales else "value": grid.scales or grid.values,
        }
        places = np.unravel_index(np.arange(self.idle.size), grid.shape)
        columns = {
            name: pd.Series(axis).to_numpy()[at]
            for (name, axis), at in zip(axes.items(), places, strict=True)
        }
        for place, answers in enumerate(zip(*grid.answers, strict=True)):
            columns[f"answer_{place}"] = pd.Series(answers).to_numpy()[places[0]]
            columns |= {f"logprob_{place}": self.logprobs[..., place].ravel()} if grid.logprobs else {}
        columns |= {"metric": self.metric.ravel()} if self._metrics else {}
        columns |= {"loss": self.loss.ravel()} if grid.loss else {}
        if grid.logprobs:
            columns["top"] = pd.Series(self.top.ravel()).map(self.texts).to_numpy()
            columns |= {"lead": self.lead.ravel(), "tied": self.tied.ravel()}
        else:
            columns["logit_difference"] = self.logit_difference().ravel()
        return pd.DataFrame(columns | {"idle": self.idle.ravel()})


def _what_varies(grid: Grid) -> str:
    if grid.circuits:
        return f"each circuit in turn {'is knocked out' if grid.complement else 'runs alone'}"
    how = "taken from a donor" if grid.donors else "set to a value" if grid.values else "scaled"
    way = ", and through the MLPs between" * grid.through_mlps
    if grid.receivers:
        return f"{listed_sites(grid.patches()[0][0])} is {how}, for each receiver in turn{way}"
    into = (
        ", for the logits alone"
        if grid.direct
        else f", for {listed_sites(grid.into)} alone"
        if grid.into
        else ""
    )
    return f"each site in turn is {how}{into}{way}"
