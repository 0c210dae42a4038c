"""Set-up for this repository only: the short option names, and which folder a bare `pytest` means."""

import re

from circuit_claims.plugin import add_options


def pytest_addoption(parser):
    add_options(parser, "")


def pytest_configure(config):
    """Collects either the claims or the machinery's tests, so that neither pays for the other's imports."""
    if config.args_source == config.ArgsSource.TESTPATHS:
        option = config.option
        claims = re.search(r"(?<!not )\b(gpu|beyond)\b|not beyond", option.markexpr)
        config.args = ["tests_gpu" if claims or option.claims_subject or option.claims_study else "tests"]
