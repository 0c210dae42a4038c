"""What a search may be told. This imports nothing heavy, so that `--help` can give the defaults."""

from dataclasses import dataclass

NEURONS, TRAINED_FEATURES = 64, 16
"""A supernode's usual size. A dictionary's features are sparse, so fewer of them do the work."""


@dataclass(frozen=True)
class Settings:
    features: int | None = None
    """The most that a group may have. By default it is the usual size, or twice that if that is not enough."""
    contrasts: bool = False
    """Whether the study's `contrasts` count as outsiders too."""


def usual_size(has_dictionary: bool) -> int:
    return TRAINED_FEATURES if has_dictionary else NEURONS
