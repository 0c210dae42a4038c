"""The tree's layout and attention's blocks, against walking from each token to the first."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from circuit_claims.engine.forward import blocks
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.tree import ROOT, Tree
from tests.kit.nodes import edited_node

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1, max_size=5)
RUNS = st.lists(
    st.tuples(st.integers(0, 4), st.integers(0, 8), st.integers(0, 2), st.booleans()), max_size=12
)


def lineage(tree, node):
    return [] if node == ROOT else [node, *lineage(tree, tree.parent[node])]


def assert_sees_its_ancestors(this_round, window):
    tree, reach, seen = this_round.tree, min(window, this_round.longest), []
    for group in blocks.in_blocks(
        this_round, this_round.nodes, blocks.Heads(1, 1, reach), torch.float32, share_patterns=True
    ):
        assert group.first_row == len(seen)
        patterns = range(len(group.value_nodes)) if group.pattern_of_block is None else group.pattern_of_block
        for values, pattern in zip(group.value_nodes, patterns, strict=True):
            pairs = torch.stack([group.key_nodes[pattern], values], 1)
            for query, mask in zip(group.query_nodes[pattern], group.mask[pattern, 0], strict=True):
                seen.append((int(query), sorted(pairs[mask == 0].tolist())))
    for row, node in enumerate(this_round.nodes.tolist()):
        source = tree.original if tree.frozen[node] else range(len(tree))
        assert seen[row] == (source[node], sorted([source[n], n] for n in lineage(tree, node)[:window]))


@settings(max_examples=60)
@given(SEQUENCES, RUNS, st.sampled_from([1, 3, 99]), st.sampled_from([1, 4, 128]))
def test_each_query_sees_its_ancestors_once_and_nothing_else(sequences, runs, window, size):
    tree = Tree(torch.device("cpu"))
    paths = [tree.path(tokens) for tokens in sequences]
    ends = [path[-1] for path in paths]
    for sequence, position, start, frozen in runs:
        path = paths[sequence % len(paths)]
        node = tree.parent[path[position % len(path)]]
        for original in path[position % len(path) :]:
            node = edited_node(tree, original, node, start, frozen)
        ends.append(node)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_MOST_QUERIES", size)
        patch.setattr(blocks, "_PAIRS_PLANNED", 100)
        assert_sees_its_ancestors(Round(tree), window)
        tree.children(tree.children(np.array(ends), np.full(len(ends), 7)), np.arange(len(ends)) % 2)
        assert_sees_its_ancestors(Round(tree), window)


def test_the_tokens_of_each_answer_are_neighbours():
    """So that a block gathers the keys of few answers."""
    tree = Tree(torch.device("cpu"))
    prompt = tree.path((1, 2))
    steps = [np.array([edited_node(tree, prompt[1], prompt[0], 1, frozen=True) for _ in range(5)])]
    Round(tree)
    for token in (3, 4, 5):
        steps.append(tree.children(steps[-1], np.full(5, token)))
    assert Round(tree).nodes[3:].tolist() == np.stack(steps[1:], 1).ravel().tolist()
