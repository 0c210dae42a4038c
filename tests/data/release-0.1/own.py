import pytest


@pytest.mark.claim("swap", subject="planted.toml")
def test_delhi(lab, check):
    """Delhi pays in rupees."""
    check(lab.run("in Delhi:", answers=["INR"]).predicts("INR"))
