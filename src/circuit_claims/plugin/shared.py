"""What the plugin's entry point shares with the parts that load later."""

from pathlib import Path

import pytest

UPDATE = "circuit_claims_update"
"""The attribute of a test report in which a worker sends its results to xdist's controller."""
REPEAT = "circuit_claims_repeat"
"""Set on the report of an error that has been shown already. It still fails the run."""
COLLECTED = pytest.StashKey[set[Path]]()
"""The files in which pytest has looked for tests."""
MARKER = "claim(id, ...): a finding, judged by circuit-claims's `check` fixture"


def has_its_own_marker(config: pytest.Config) -> bool:
    """Whether the project uses the name `claim` for something else too."""
    names = (line.partition(":")[0].partition("(")[0] for line in config.getini("markers") if line != MARKER)
    return "claim" in map(str.strip, names)
