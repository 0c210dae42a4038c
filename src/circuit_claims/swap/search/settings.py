"""What a search may be told, and the constants that it runs with.

The constants were chosen on `world`'s development countries and on benchmarks/studies/development.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    features: int | None = None
    """The most that a group may have; by default `neurons` or `trained`."""
    contrasts: bool = False
    """Whether the study's `contrasts` count as outsiders too."""
    seed: int = 0

    neurons: int = 64
    trained: int = 16
    """A dictionary's features are sparse, so fewer do the work."""
    shortlisted: int = 6
    """How many times a supernode's size its shortlist is."""
    leak: float = 0.15
    """In a large study, a feature may fire on less than this share of the other groups' members."""
    risk: float = 0.1
    """In a small one, its estimated chance of firing on a new member of another group is below this."""
    caution: float = 2.0
    """The weight, in the loss, of a feature's risk."""
    steps: int = 16
    rate: float = 1.25

    def size(self, of_trained_features: bool) -> int:
        return self.features or (self.trained if of_trained_features else self.neurons)
