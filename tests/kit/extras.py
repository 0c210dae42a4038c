"""Skips a test where an extra is missing, as circuit-tracer is beside transformers 5."""

import pytest

from circuit_claims.extras import installed


def needs(extra):
    return pytest.mark.skipif(not installed(extra), reason=f"it needs the {extra} extra")
