"""What both engines share: a subject's checked files, and requests resolved to token positions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.plan.resolver import Resolver
from circuit_claims.engine.plan.runs import Runs
from circuit_claims.engine.readout.answers import Reader
from circuit_claims.errors import ClaimsError
from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.models.device import choose_device, unused_gpu
from circuit_claims.models.dictionary import Dictionary, Neurons, Transcoders
from circuit_claims.models.saved_files import open_dictionary
from circuit_claims.spec.edits import Feature
from circuit_claims.spec.request import Measurement, Request
from circuit_claims.spec.subject import Subject


class Engine(ABC):
    name: str

    def __init__(self, subject: Subject, device: str | None = None, worker: int = 0) -> None:
        self.device = choose_device(device, worker)
        self._unused_gpu = unused_gpu() if self.device.type == "cpu" else None
        self.dtype: torch.dtype = getattr(torch, subject.dtype)
        self.checkpoint = Checkpoint(subject)
        self.vocabulary = self.checkpoint.vocabulary
        self.dictionary: Dictionary
        if subject.transcoders:
            files = open_dictionary(subject.transcoders, subject.k, self.checkpoint)
            self.dictionary = Transcoders(files, self.checkpoint, self.device, self.dtype)
        else:
            self.dictionary = Neurons(self.checkpoint, self.device, self.dtype)
        if self.dictionary.silent_positions:
            self.vocabulary.follow_circuit_tracer()
        self.use(subject)

    def use(self, subject: Subject) -> None:
        """Takes on a subject with this model and dictionary, once its features prove to be theirs."""
        self.subject = subject
        if subject.features_of and subject.features_of != (found := self.dictionary.fingerprint()):
            raise ClaimsError(
                f"subject {subject.name}: features_of: its feature ids belong to {subject.features_of}, and "
                f"mean nothing in {self.dictionary.name} ({found}). Restore that dictionary, or find "
                "features in this one with `circuit-claims discover`"
            )
        try:
            self.dictionary.check(f for features in subject.supernodes.values() for f in features)
        except ClaimsError as error:
            raise ClaimsError(f"subject {subject.name}: supernodes: {error}") from None

    @abstractmethod
    def measure(self, requests: Sequence[Request], among: Sequence[str] = ()) -> Sequence[Measurement | None]:
        """`among` are further answers that a prediction may be. They are recognised, but not scored."""

    @abstractmethod
    def logits(self, prompt: str) -> Float[Tensor, "position vocab"]:
        """With no edit."""

    def thresholds(self, prompt: str, features: Sequence[Feature]) -> list[float]:
        """The pre-activation at which each feature starts to fire, at the prompt's last token."""
        self.dictionary.check(features)
        layers = {layer for layer, _ in features}
        if features and self.dictionary.k:
            preactivations = self._preactivations(prompt, layers).items()
            bars = {layer: self.dictionary.bar(layer, pre[None])[0] for layer, pre in preactivations}
            return [float(bars[layer][index]) for layer, index in features]
        fixed = {layer: self.dictionary.threshold(layer) for layer in layers}
        return [0.0 if (known := fixed[layer]) is None else float(known[index]) for layer, index in features]

    @abstractmethod
    def _preactivations(self, prompt: str, layers: Collection[int]) -> dict[int, Float[Tensor, " feature"]]:
        """Of every feature of each layer, at the prompt's last token."""

    def zeroed(self, request: Request) -> tuple[str, ...]:
        """The names of its watches that can only read zero."""
        silent, positions = self.dictionary.silent_positions, self.vocabulary.positions
        return tuple(
            watch.name
            for watch in (request.watch if silent else ())
            if watch.features
            and all(positions(request.prompt, at).stop <= silent for at, _ in watch.by_position())
        )

    def reader(self, among: Sequence[str] = ()) -> Reader:
        return Reader(self.vocabulary, self.subject.read == "token", among)

    @property
    def is_loaded(self) -> bool:
        return False

    def load(self) -> None:  # noqa: B027
        """Loads whatever does not depend on the requests."""

    def forget_prefixes(self) -> None:  # noqa: B027
        """From here on, not even rounding depends on what has run so far."""

    def check(self, requests: Sequence[Request]) -> None:
        """Raises what can be known without weights, which load at the first measurement."""
        self.resolve(requests)

    def resolve(self, requests: Sequence[Request]) -> Runs:
        for prompt, answers in dict.fromkeys([(request.prompt, request.answers) for request in requests]):
            for answer in answers:
                self.vocabulary.spellings(prompt, answer)
        return Resolver(self.dictionary).runs(requests)

    def describe(self, setup: dict[str, Any], requests: Sequence[Request]) -> None:
        """Brings a run's provenance up to date with these measured requests."""
        cuda = self.device.type == "cuda"
        setup |= {
            "engine": self.name,
            "device": f"{self.device} ({torch.cuda.get_device_name(self.device)})"
            if cuda
            else str(self.device),
            "unused_gpu": self._unused_gpu,
            "dtype": self.subject.dtype,
            "weights_sha256": self.checkpoint.weights_sha256,
            "threads": torch.get_num_threads(),
            "model": self.checkpoint.repository.identity(),
            "transcoders": self.dictionary.identity(),
        }
        if self.checkpoint.tokenizer_source is not self.checkpoint.repository:
            setup["tokenizer"] = self.checkpoint.tokenizer_source.identity()
        prompts, answers = setup.setdefault("prompt_tokens", {}), setup.setdefault("answer_tokens", {})
        for prompt in dict.fromkeys(request.prompt for request in requests):
            prompts[prompt] = list(self.vocabulary.prompt(prompt))
        for answer, prompt in {a: request.prompt for request in requests for a in request.answers}.items():
            answers[answer] = [list(tokens) for tokens in self.vocabulary.spellings(prompt, answer)]
