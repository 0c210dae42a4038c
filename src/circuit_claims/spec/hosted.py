"""The dictionaries whose features Neuronpedia hosts."""

from dataclasses import dataclass

ALIASES = {"gemma": "mwhanna/gemma-scope-transcoders", "llama": "mntss/transcoder-Llama-3.2-1B"}
"""circuit-tracer's short names."""


@dataclass(frozen=True)
class SourceSet:
    model: str
    name: str
    repositories: tuple[str, ...]
    """Its copies on the hub."""
    is_default: bool = True
    """Whether a link or a graph means this set when it names the model alone."""

    def page(self, layer: int, feature: int) -> str:
        return f"https://www.neuronpedia.org/{self.model}/{layer}-{self.name}/{feature}"


HOSTED = (
    SourceSet(
        "gemma-2-2b",
        "gemmascope-transcoder-16k",
        ("mwhanna/gemma-scope-transcoders", "mntss/gemma-scope-transcoders"),
    ),
    SourceSet("gemma-2-2b", "clt-hp", ("mntss/clt-gemma-2-2b-2.5M",), is_default=False),
    SourceSet("qwen3-4b", "transcoder-hp", ("mwhanna/qwen3-4b-transcoders",)),
)


def hosted_as(reference: str) -> SourceSet | None:
    name = ALIASES.get(reference, reference).partition("@")[0]
    return next((each for each in HOSTED if name in each.repositories), None)
