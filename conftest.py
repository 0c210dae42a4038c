"""Set-up for this repository only: the short option names, and which folder a bare `pytest` means."""

import re

from circuit_claims.plugin.shared import be_brief
from circuit_claims.spec.options import OPTIONS


def pytest_addoption(parser, pluginmanager):
    group = parser.getgroup("circuit-claims")
    for name, settings in OPTIONS.items():
        if name != "strict":  # pytest has a --strict of its own, which here means ours too
            group.addoption(f"--{name}", dest=f"claims_{name.replace('-', '_')}", **settings)
    if not pluginmanager.has_plugin("xdist"):
        group.addoption("--dist", help="ignored: pyproject.toml passes it for xdist, which is switched off")


def pytest_configure(config):
    """Collects either the claims or the machinery's tests, so that neither pays for the other's imports."""
    config.option.claims_strict |= "--strict" in config.invocation_params.args
    if config.args_source == config.ArgsSource.TESTPATHS:
        option = config.option
        claims = re.search(r"(?<!not )\b(gpu|beyond)\b|not beyond", option.markexpr)
        config.args = ["tests"]
        if claims or option.claims_subject or option.claims_study:
            config.args = ["tests_gpu"]
            be_brief(config)
