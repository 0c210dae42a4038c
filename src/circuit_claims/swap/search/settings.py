"""What a search may be told, and may choose. This imports nothing heavy, so that `--help` can give the defaults."""

from dataclasses import dataclass

NEURONS, TRAINED_FEATURES = (64, 256), (16, 32)
"""The sizes that a supernode may have. A dictionary's features are sparse, so fewer of them do the work."""
SCALES = (2.0, 4.0, 8.0)
"""Of the injection."""


@dataclass(frozen=True)
class SearchOptions:
    features: int | None = None
    """The most that a group may have. By default the search chooses."""
    contrasts: bool = False
    """Whether the study's `contrasts` count as outsiders too."""

    def sizes(self, has_dictionary: bool) -> tuple[int, ...]:
        return (self.features,) if self.features else TRAINED_FEATURES if has_dictionary else NEURONS
