"""Draws requests for the tiny models, and measures how far two answers to one are apart."""

import math

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from circuit_claims import Edit, Patch, Request, Steer, Watch
from circuit_claims.extras import installed
from tests.kit.tiny import FEATURES, LAYERS, WIDTH

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

needs_circuit_tracer = pytest.mark.skipif(not installed("circuit-tracer"), reason="needs circuit-tracer")

EVERY_FEATURE = [(layer, i) for layer in range(LAYERS) for i in range(FEATURES)]
prompts = st.tuples(
    st.sampled_from(["", "same ", "same start "]), st.text("abcdefg:", min_size=2, max_size=7)
).map("".join)


@st.composite
def edits(draw, prompt):
    features = draw(st.lists(st.sampled_from(EVERY_FEATURE), min_size=1, max_size=6, unique=True))
    position = draw(
        st.integers(-len(prompt) - 1, len(prompt))
        | st.just(-1)
        | st.builds(slice, st.integers(0, 2), st.none())
    )
    amount = draw(st.sampled_from([-2.0, 2.0, 0.0]) | st.floats(-4, 4))
    source = draw(st.sampled_from(["value", "scale", "donor"]))
    if source == "donor":
        return Edit(
            features=features,
            position=position,
            scale=amount,
            donor=draw(prompts),
            donor_position=draw(st.integers(-2, 2)),
        )
    return Edit(features=features, position=position, **{source: amount})


@st.composite
def requests(draw):
    prompt = draw(prompts)
    return Request(
        prompt=prompt,
        edits=draw(st.lists(edits(prompt), max_size=3)),
        attention=draw(st.sampled_from(["frozen", "free"])),
        answers=[draw(st.text("abc", min_size=1, max_size=3))],
        watch=[Watch(name="all", features=EVERY_FEATURE, position=slice(None))],
        top=3,
    )


def gap(a, b):
    """The largest difference in log-probability or activation; infinite if they predict different things."""
    if a.prediction != b.prediction or [t.id for t in a.top_tokens] != [t.id for t in b.top_tokens]:
        return math.inf

    def numbers(m):
        probabilities = [*(token.p for token in m.top_tokens), *m.answers.values()]
        activations = [value for values in (m.activations | m.patterns).values() for value in values]
        return [m.lead, *map(math.log, probabilities), *m.margins.values(), *activations]

    gaps = [abs(x - y) for x, y in zip(numbers(a), numbers(b), strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


EVERY_HEAD = [(layer, head) for layer in range(LAYERS) for head in range(4)]


def _some(items):
    return st.lists(st.sampled_from(items), min_size=1, max_size=5, unique=True)


@st.composite
def any_edit(draw, prompt):
    """For a prompt that holds one "!". Each character is a token."""
    position = draw(
        st.sampled_from([-1, -1, "!", slice(None), slice(2, None), slice(-3, -1)])
        | st.integers(0, len(prompt))
    )
    common = {"position": position, "lasting": draw(st.booleans())}
    amount = draw(st.sampled_from([1.0, 1.0, 0.0, -2.0, 0.5]))
    as_long = st.text("abcdefg", min_size=len(prompt) - 1, max_size=len(prompt) - 1).map(
        lambda text: f"{text}!"
    )
    source = draw(
        st.just({})
        | st.fixed_dictionaries({"donor": as_long | st.lists(as_long, min_size=1, max_size=3)})
        | st.fixed_dictionaries(
            {"donor": st.lists(prompts, min_size=1, max_size=2), "donor_position": st.just(2)}
        )
    )
    kind = draw(
        st.sampled_from(["heads", "heads", "resid", "mlp", "features", "features", "placed", "vector"])
    )
    if kind == "vector":
        vector = [math.cos(i) for i in range(WIDTH)]
        return Steer(layer=draw(st.integers(0, LAYERS - 1)), vector=vector, scale=amount, **common)
    if kind in ("features", "placed"):
        features = draw(_some(EVERY_FEATURE[::5]))
        if kind == "placed":
            features = [(layer, draw(st.integers(-3, 3)), index) for layer, index in features]
            del common["position"]
        change = draw(st.sampled_from([{"value": amount}, {"add": amount}, {"scale": amount} | source]))
        return Edit(features=features, **common, **change)
    sites = {"heads": EVERY_HEAD, "resid": range(LAYERS + 1), "mlp": range(LAYERS)}[kind]
    direct = draw(st.sampled_from([False, False, True]))
    return Patch(**{kind: draw(_some(sites))}, scale=amount, direct=direct, **common, **source)


@st.composite
def any_request(draw):
    prompt = f"{draw(prompts)}!{draw(st.text('abc', max_size=2))}"
    to = draw(st.sampled_from([0, "!", slice(1, 4)]))
    return Request(
        prompt=prompt,
        edits=draw(st.lists(any_edit(prompt), min_size=1, max_size=3)),
        attention=draw(st.sampled_from(["free", "free", "frozen"])),
        answers=[" " + draw(st.text("abc", min_size=1, max_size=2))],
        watch=[
            Watch(name="heads", heads=EVERY_HEAD, position=slice(None), to=to),
            Watch(name="features", features=EVERY_FEATURE[::7], position=slice(-2, None)),
        ],
        top=1,
    )
