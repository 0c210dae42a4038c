"""What the plugin's entry point shares with the parts that load later."""

from pathlib import Path

import pytest

UPDATE = "circuit_claims_update"
"""The attribute of a test report in which a worker sends its results to xdist's controller."""
STATUS = "circuit_claims_status"
"""The attribute of a test report that holds its `Status`, as a plain tuple."""
BRIEF = pytest.StashKey[bool]()
COLLECTED = pytest.StashKey[set[Path]]()
"""The files in which pytest has looked for tests."""
MARKER = "claim(id, ...): a finding, judged by circuit-claims's `check` fixture"


def be_brief(config: pytest.Config) -> None:
    """For a run of claims alone: unless -v or -q says otherwise, pytest prints no header and no last line."""
    if config.option.verbose == 0 and not config.option.collectonly:
        config.option.verbose, config.stash[BRIEF] = -1, True


def has_its_own_marker(config: pytest.Config) -> bool:
    """Whether the project uses the name `claim` for something else too."""
    names = (line.partition(":")[0].partition("(")[0] for line in config.getini("markers") if line != MARKER)
    return "claim" in map(str.strip, names)
