"""Runs a round of the tree through a transformers model's own `forward`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from circuit_claims.engine.forward.attention import RUNNING, TreeAttention
from circuit_claims.engine.forward.hooks import Finished, Hook, Hooks
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.forward.unshared import unshared
from circuit_claims.engine.prefixes.reuse import Returning
from circuit_claims.errors import ClaimsError
from circuit_claims.models.architectures import has
from circuit_claims.models.config import most_positions

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each shape, where every round has a shape of its own."""


def forward(
    network: Network,
    attention: TreeAttention,
    hooks: Mapping[int, Hook],
    depth: int | None = None,
    returning: Returning | None = None,
) -> Float[Tensor, "row d_model"]:
    """The residual stream of that attention's round after `depth` layers, or after all of them."""
    this_round, names, limit = attention.round, network.architecture, most_positions(network.config)
    if this_round.longest > limit:
        raise ClaimsError(
            f"a prompt and its answer run past the model's {limit:,} positions: shorten the prompt"
        )
    hooked = Hooks(network, attention, hooks, len(network.blocks) if depth is None else depth, returning)
    with ExitStack() as stack, sdpa_kernel(_KERNELS), suppress(Finished):
        stack.callback(RUNNING.reset, RUNNING.set(attention))
        for handle in hooked.attach():
            stack.enter_context(handle)
        first_output = []  # which has no rows, and whatever form this family's blocks give theirs
        if hooked.idle:
            stack.enter_context(
                network.blocks[0].register_forward_hook(lambda *call: first_output.append(call[-1]))
            )
        for layer, block in enumerate(network.blocks):
            if layer in hooked.idle:
                stack.enter_context(running(block, lambda *_, **__: first_output[0]))
            elif has(block, names.linear_attention):
                module = block.get_submodule(names.linear_attention)
                stack.enter_context(running(module, partial(unshared, module.forward, this_round, layer)))
            elif layer < this_round.first_layer:
                module = block.get_submodule(names.attention)
                stack.enter_context(running(module, partial(_without_tokens, network, layer)))
        network.decoder(
            input_ids=this_round.tokens[None],
            position_ids=this_round.positions[None],
            # transformers takes a mask with four axes as it is, and so builds none for every pair of rows.
            attention_mask=torch.zeros(1, 1, 1, 1, device=this_round.tree.device),
            use_cache=False,
            output_attentions=False,
            output_hidden_states=False,
        )
    if returning:
        returning.finish()
    return hooked.result


@contextmanager
def running(module: nn.Module, instead: Callable[..., object]) -> Iterator[None]:
    """Runs a function in place of a module, between its hooks."""
    module.forward = instead
    try:
        yield
    finally:
        del module.forward


def _without_tokens(
    network: Network, layer: int, hidden_states: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    """Lets a block run on no rows, at no cost but with its hooks. Only its attention could not."""
    width = network.anatomy.heads("z", layer) * network.anatomy.width("z", layer)
    projection = network.blocks[layer].get_submodule(network.architecture.attention_out)
    return projection(hidden_states.new_empty(1, 0, width)), None
