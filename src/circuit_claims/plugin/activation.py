"""Switches on the rest of the plugin, once a test that may be a claim is collected."""

import pytest

from circuit_claims.collector import collect_seldom
from circuit_claims.plugin.collection import Collection
from circuit_claims.plugin.fixtures import Fixtures
from circuit_claims.plugin.runner import Runner

_PARTS = pytest.StashKey[tuple[Collection, Fixtures]]()


def activate(config: pytest.Config) -> Collection:
    if _PARTS not in config.stash:
        config.add_cleanup(collect_seldom())
        config.addinivalue_line("markers", "gpu: needs real weights")
        config.addinivalue_line("markers", "beyond: a control, not one of the source's claims")
        collection = Collection(config)
        runner = Runner(collection)
        config.pluginmanager.register(collection)
        config.pluginmanager.register(runner)
        config.stash[_PARTS] = collection, Fixtures(config, runner)
    collection, fixtures = config.stash[_PARTS]
    fixtures.register_new()  # a test module may have registered a finding
    return collection
