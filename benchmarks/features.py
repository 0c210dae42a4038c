"""Each thing that a lab can do, `n` times over, as a user asks for it. `tag` makes the prompts new to the lab."""

import numpy as np

from circuit_claims import Edit, Patch, Request, Steer, Watch

FEATURES = {}
NAMES = ["Mary", "John", "Alice", "Tom"]
ANSWERS = [" a"]
LAYER = 8


def feature(work):
    FEATURES[work.__name__.replace("_", " ")] = work
    return work


def sentence(tag, name):
    return f"{tag}: {name} went to"


def each(lab, n, tag, edit, **fields):
    """`edit` is given a number and a scale that no other request has."""
    requests = [
        Request(
            prompt=sentence(tag, NAMES[i % 4]), edits=edit(i, 2 + i / n), answers=ANSWERS, top=1, **fields
        )
        for i in range(n)
    ]
    return lab.measure(requests)


@feature
def set_a_feature(lab, n, tag):
    return each(lab, n, tag, lambda i, size: [Edit(features=[(LAYER, i % 2000)], value=size)])


@feature
def add_to_a_feature(lab, n, tag):
    return each(lab, n, tag, lambda i, size: [Edit(features=[(LAYER, i % 2000)], add=size)])


@feature
def lasting_edit_from_a_donor(lab, n, tag):
    features, donor = [(LAYER, i) for i in range(8)], sentence(tag, "Sam")
    return each(lab, n, tag, lambda _, size: [Edit(features=features, scale=size, donor=donor, lasting=True)])


@feature
def patch_a_head(lab, n, tag):
    donor = sentence(tag, "Sam")
    return each(lab, n, tag, lambda i, size: [Patch(heads=[(LAYER, i % 8)], donor=donor, scale=size)])


@feature
def patch_a_head_directly(lab, n, tag):
    return each(lab, n, tag, lambda i, size: [Patch(heads=[(i % LAYER, i % 8)], scale=size, direct=True)])


@feature
def patch_from_a_mean_of_100_donors(lab, n, tag):
    donors = [sentence(tag, number) for number in range(100)]
    return each(lab, n, tag, lambda i, size: [Patch(heads=[(LAYER, i % 8)], donor=donors, scale=size)])


@feature
def patch_the_stream_at_a_word(lab, n, tag):
    donor = sentence(tag, "Sam")
    return each(lab, n, tag, lambda _, size: [Patch(resid=[LAYER], donor=donor, position="went", scale=size)])


@feature
def steer_by_a_difference(lab, n, tag):
    means = {"layer": LAYER, "toward": [sentence(tag, "Sam")], "away": [sentence(tag, "Eve")]}
    return each(lab, n, tag, lambda _, size: [Steer(**means, scale=size)])


@feature
def steer_by_a_vector(lab, n, tag):
    vectors = np.random.default_rng(0).normal(size=(n, lab.shape.width))
    return each(lab, n, tag, lambda i, _: [Steer(layer=LAYER, vector=vectors[i])])


@feature
def watch_features_and_heads(lab, n, tag):
    features = Watch(name="features", features=[(LAYER, i) for i in range(76)])
    heads = Watch(name="heads", heads=[(LAYER + i // 8, i % 8) for i in range(24)], to="went")
    return each(lab, n, tag, lambda _, size: [Patch(mlp=[LAYER - 1], scale=size)], watch=[features, heads])


@feature
def measure_new_prompts(lab, n, tag):
    return lab.measure([Request(prompt=sentence(tag, i), answers=ANSWERS, top=1) for i in range(n)])


@feature
def sweep_new_prompts(lab, n, tag):
    prompts, donors = ([sentence(tag, 2 * i + odd) for i in range(n)] for odd in (0, 1))
    return lab.sweep(prompts, heads=[(LAYER, 0)], donors=donors, answers=ANSWERS).top.ravel()


@feature
def sweep_features(lab, n, tag):
    features = [(LAYER, i % 16384) for i in range(n)]
    return lab.sweep([sentence(tag, "Mary")], features=features, values=[5], answers=ANSWERS).to_pandas()


@feature
def ablate_every_feature(lab, n, tag):
    """Nearly all are zero, so the large run has forty times as many."""
    features = [(LAYER, i % 24576) for i in range(n if n < 10 else 40 * n)]
    return lab.sweep([sentence(tag, "Mary")], features=features, answers=ANSWERS).top.ravel()


@feature
def sweep_with_long_answers(lab, n, tag):
    scales, answers = np.linspace(0, 2, n), [" Kuala Lumpur", " Ljubljana"]
    return lab.sweep([sentence(tag, "Mary")], mlp=[LAYER], scales=scales, answers=answers).top.ravel()


@feature
def sweep_the_positions_of_a_long_prompt(lab, n, tag):
    """Of 200 tokens or more. Each run recomputes the later tokens, so there are at most 48 runs."""
    prompt, positions = sentence(tag, "Mary and " * 100), range(-1, -200, -200 // min(n, 48))
    return lab.sweep([prompt], resid=[LAYER], positions=positions, answers=ANSWERS).top.ravel()


@feature
def generate_tokens(lab, n, tag):
    edit = Edit(features=[(LAYER, 3)], add=1, lasting=True)
    assert lab.generate(sentence(tag, "Mary"), edit, tokens=min(n, 200))
    return range(min(n, 200))


@feature
def list_active_features(lab, n, tag):
    return lab.active(sentence(tag, "Mary"), top=min(n, 1000), layers=[LAYER])
