"""The ways to run a model under edits. Each turns its arguments into a query, and gives what the source answers."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, overload

from circuit_claims.errors import ClaimsError
from circuit_claims.files import Frozen, explained
from circuit_claims.lab.generating import generate
from circuit_claims.lab.result import TOP, Result
from circuit_claims.lab.source import Source
from circuit_claims.spec.chat import Messages
from circuit_claims.spec.edits import AnyEdit, Attention, Feature, Head, Watch, default_attention
from circuit_claims.spec.grid import Grid
from circuit_claims.spec.position import Position, as_typed
from circuit_claims.spec.readings import AttributionQuery, LensQuery, LossQuery, ReadQuery
from circuit_claims.spec.request import Request
from circuit_claims.spec.sites import Edge, Site

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from circuit_claims.lab.activations import Lens
    from circuit_claims.lab.attribution import Attribution
    from circuit_claims.lab.losses import Losses
    from circuit_claims.lab.sweep import Sweep
    from circuit_claims.spec.metric import Metric


class Shape(NamedTuple):
    layers: int
    heads: int
    width: int


Prompts = str | Messages | Sequence[str | Messages]
"""One prompt, or a list of them."""
Answers = Sequence[str] | Sequence[Sequence[str]]
"""One list for all prompts, or a list for each."""
Donors = Sequence[str | Messages | Sequence[str | Messages]]
Where = Position | slice | Sequence[int | str]


def _is_one(prompts: Prompts) -> TypeGuard[str | Messages]:
    return isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Mapping | int))


def _listed(prompts: Prompts) -> Sequence[Any]:
    return [prompts] if _is_one(prompts) else prompts


def _for_each(answers: Answers, prompts: Sized) -> Sequence[object]:
    if isinstance(answers, str):
        raise ClaimsError("`answers` takes a list: put even a single one in square brackets")
    return [answers] * len(prompts) if all(isinstance(answer, str) for answer in answers) else answers


def _asked[Q: Frozen](
    kind: type[Q], method: str, edits: Sequence[object], attention: Attention | None, **fields: object
) -> Q:
    for edit in edits:
        if not isinstance(edit, AnyEdit):
            raise ClaimsError(f"{method}() takes a prompt and then edits, one by one, and got {edit!r:.60}")
    with explained("request" if kind is Request else method):
        return kind.model_validate(
            fields | {"edits": edits, "attention": attention or default_attention({"edits": edits})}
        )


class Experiments(Source):
    def run(
        self,
        prompt: str | Messages,
        *edits: AnyEdit,
        answers: Sequence[str] = (),
        watch: Sequence[str | Watch] = (),
        attention: Attention | None = None,
        top: int = TOP,
    ) -> Result:
        """One prompt, with any edits, as a `Result`. `watch` takes the names of the subject's supernodes too."""
        if isinstance(answers, str) or isinstance(watch, str | Watch):
            raise ClaimsError("`answers` and `watch` take lists: put even a single one in square brackets")
        watched = tuple(
            Watch(name=w, features=self.subject.supernode(w)) if isinstance(w, str) else w for w in watch
        )
        request = _asked(
            Request, "run", edits, attention, prompt=prompt, answers=tuple(answers), watch=watched, top=top
        )
        return self.measure([request])[0]

    @overload
    def generate(
        self, prompt: str | Messages, *edits: AnyEdit, tokens: int = 20, attention: Attention | None = None
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: list[str] | list[Messages],
        *edits: AnyEdit,
        tokens: int = 20,
        attention: Attention | None = None,
    ) -> list[str]: ...

    def generate(
        self, prompt: Prompts, *edits: AnyEdit, tokens: int = 20, attention: Attention | None = None
    ) -> str | list[str]:
        """The greedy text after a prompt, or after each of a list: up to 1,000 `tokens`, or to an end token."""
        requests = [
            _asked(Request, "generate", edits, attention, prompt=each, top=1) for each in _listed(prompt)
        ]
        texts = generate(self, requests, tokens)
        return texts[0] if _is_one(prompt) else texts

    def measure(self, requests: Iterable[Request], among: Sequence[str] = ()) -> list[Result]:
        """Many requests in one batch, which is far faster than one by one.

        `among` are the answers that predictions may be, in place of the study's.
        """
        if isinstance(requests, str | Request):
            raise ClaimsError("measure() takes a list of requests: for a single prompt, use run()")
        batch = tuple(requests)
        for request in batch:
            if not isinstance(request, Request):
                raise ClaimsError(
                    f"measure() takes a list of requests, such as [Request(prompt=...)], and got {request!r:.60}"
                )
        return self.results(
            self.once((batch, *among), lambda: self.measured(batch, among or self.study.answers))
        )

    def sweep(
        self,
        prompts: Sequence[str | Messages],
        *edits: AnyEdit,
        sites: Sequence[Site | Sequence[Site]] = (),
        features: Sequence[Feature | Sequence[Feature]] = (),
        heads: Sequence[Head | Sequence[Head]] = (),
        resid: Sequence[int] = (),
        mlp: Sequence[int] = (),
        circuits: Sequence[Sequence[Edge]] = (),
        positions: Sequence[Position | slice] | None = None,
        scales: Sequence[float] | None = None,
        values: Sequence[float] = (),
        donors: Donors = (),
        donor_position: Position | slice | None = None,
        into: Sequence[Site] | None = None,
        receivers: Sequence[Site | Sequence[Site]] = (),
        direct: bool = False,
        through_mlps: bool = False,
        complement: bool = False,
        loss: bool = False,
        logprobs: bool = True,
        answers: Answers = (),
        metric: "Metric | Sequence[Metric] | None" = None,
        attention: Attention | None = None,
    ) -> "Sweep":
        """Activation patching or path patching: a run for each prompt, site, position and scale, as a `Sweep`.

        - What varies is one of `sites`, `features`, `heads`, `resid`, `mlp` and `circuits`. A list within the list
          is edited as one. With `receivers`, those vary, and all the sites named are their senders.
        - The scale is by default 1 with donors, and else 0. Features take `values` too.
        - The position is by default the last, or for circuits and with `loss` all.
        - `donors` has a donor for each prompt, or a list to average. `answers` is one list, or one for each prompt.
        - `edits` are made in every run, and none may be lasting.
        - With `loss=True`, each run also gives the mean loss on its prompt, in `.loss`.
        - With `logprobs=False` it gives only the logit difference, and is faster: no other token's logit is computed.
        - `metric` is a numpy function from the answers' log-probabilities, by run and answer, to a number for each
          run. Give one, or one for each prompt.

        A sweep may have 20 million runs, and one with a single answer takes about 16 bytes in a record. NaN or
        infinity in any is an error. Over 256 or more of a dictionary's features, at single tokens and with no other
        edit, runs that would only set a zero to zero share one unedited run.
        """
        from circuit_claims.lab.sweep import sweep  # numpy is slow to import
        from circuit_claims.spec.metric import Metrics

        if isinstance(prompts, str) or isinstance(answers, str):
            raise ClaimsError("sweep: `prompts` and `answers`: write a list, in square brackets")
        if scales is None:
            scales = () if len(values) else (1,) if len(donors) else (0,)
        if positions is None:
            positions = [slice(None) if circuits or loss else -1]
        grid = _asked(
            Grid,
            "sweep",
            edits,
            attention or (None if len(features) else "free"),
            prompts=prompts,
            sites=sites,
            features=features,
            heads=heads,
            resid=resid,
            mlp=mlp,
            circuits=circuits,
            positions=positions if isinstance(positions, int | str | slice) else [*map(as_typed, positions)],
            scales=scales,
            values=values,
            donors=donors,
            donor_position=as_typed(donor_position),
            into=into,
            receivers=receivers,
            direct=direct,
            through_mlps=through_mlps,
            complement=complement,
            loss=loss,
            logprobs=logprobs,
            answers=_for_each(answers, prompts),
        )
        if metric is not None and not logprobs:
            raise ClaimsError("sweep: a metric is a function of log-probabilities: leave out logprobs=False")
        metrics = None if metric is None else Metrics(metric, len(prompts), len(grid.answers[0]))
        return sweep(self, self.as_text(grid), metrics)

    @overload
    def read(
        self,
        prompts: Prompts,
        *edits: AnyEdit,
        site: Site | Sequence[Site],
        position: Where = -1,
        attention: Attention | None = None,
    ) -> "NDArray[np.float32]": ...

    @overload
    def read[K](
        self,
        prompts: Prompts,
        *edits: AnyEdit,
        site: Mapping[K, Site | Sequence[Site]],
        position: Where = -1,
        attention: Attention | None = None,
    ) -> "dict[K, NDArray[np.float32]]": ...

    def read(
        self,
        prompts: Prompts,
        *edits: AnyEdit,
        site: Any,
        position: Where = -1,
        attention: Attention | None = None,
    ) -> Any:
        """A site's activations, as all edits leave them, with a row for each prompt.

        Then come axes for the position, if it is a slice or a list; for the site, if that is a list; and for the head,
        if the site has heads and names none. A dict of sites gives a dict of arrays, from one pass.
        """
        from circuit_claims.lab.activations import read

        given = list(site.values()) if isinstance(site, Mapping) else [site]
        is_one = [isinstance(each, Site) for each in given]
        lists = [[each] if one else each for each, one in zip(given, is_one, strict=True)]
        fields = {"prompts": _listed(prompts), "site": lists, "position": as_typed(position)}
        arrays = read(self, self.as_text(_asked(ReadQuery, "read", edits, attention, **fields)), is_one)
        return dict(zip(site, arrays, strict=True)) if isinstance(site, Mapping) else arrays[0]

    def lens(
        self,
        prompts: Prompts,
        *edits: AnyEdit,
        sites: Sequence[Site] | None = None,
        answers: Answers = (),
        position: Where = -1,
        top: int = TOP,
        attention: Attention | None = None,
    ) -> "Lens":
        """The logit lens: what the model would predict from each site. By default, from the stream after each layer."""
        from circuit_claims.lab.activations import lens

        if sites is None:
            sites = [Site("resid_post", layer) for layer in range(self.shape.layers)]
        listed = _listed(prompts)
        fields = {
            "sites": sites,
            "answers": _for_each(answers, listed),
            "position": as_typed(position),
            "top": top,
        }
        query = _asked(LensQuery, "lens", edits, attention, prompts=listed, **fields)
        return lens(self, self.as_text(query), one_prompt=_is_one(prompts))

    def loss(self, texts: Prompts, *edits: AnyEdit, attention: Attention | None = None) -> "Losses":
        """For each text, an array: the loss in nats of each token after the first."""
        from circuit_claims.lab.losses import loss

        return loss(self, self.as_text(_asked(LossQuery, "loss", edits, attention, prompts=_listed(texts))))

    def attribute(
        self,
        prompts: Sequence[str | Messages],
        *edits: AnyEdit,
        donors: Donors,
        answers: Answers,
        metric: "Metric | Sequence[Metric] | None" = None,
        steps: int = 5,
    ) -> "Attribution":
        """Edge attribution patching with integrated gradients (EAP-IG, Hanna and others, 2024): a score for every
        edge.

        One step is plain EAP. Prompts and donors must match token for token. `metric` is as in `sweep`, and by
        default the first answer's log-probability less the second's.
        """
        from circuit_claims.lab.attribution import attribute
        from circuit_claims.spec.metric import Metrics

        if _is_one(prompts) or isinstance(donors, str):
            raise ClaimsError("attribute: `prompts` and `donors`: write a list, in square brackets")
        fields = {
            "prompts": prompts,
            "donors": donors,
            "answers": _for_each(answers, prompts),
            "steps": steps,
        }
        query = _asked(AttributionQuery, "attribute", edits, "free", **fields)
        metrics = Metrics(metric, len(prompts), len(query.answers[0]))
        return attribute(self, self.as_text(query).model_copy(update={"metric": metrics.digest}), metrics)

    @property
    def shape(self) -> Shape:
        """The model's `layers`, `heads` and `width`."""

        def read() -> list[int]:
            config = self.opened().checkpoint.config
            return [config.num_hidden_layers, config.num_attention_heads, config.hidden_size]

        return Shape(*self.derive("shape", read))
