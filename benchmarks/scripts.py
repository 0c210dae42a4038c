"""What a researcher writes in ten minutes for each job: batches through transformers, with forward hooks.

Each is at its best: fused attention, no gradient, logits only where they are read, and no layer past the last wanted.
They know GPT-2, Llama and Gemma-2, and take prompts of one length as a tensor.
"""

from contextlib import ExitStack, suppress

import torch
import transformers

TOKENS_A_BATCH, LOGIT_ROWS = (16384, 4096) if torch.cuda.is_available() else (2048, 256)
"""Products are no faster beyond these."""


class _Stop(Exception):
    pass


def _stop(*_):
    raise _Stop


def _first(output):
    return output[0] if isinstance(output, tuple) else output


def _batches(tokens):
    return torch.arange(len(tokens)).split(max(1, TOKENS_A_BATCH // tokens.shape[1]))


class Script:
    every_logit = True
    """Whether it computes the whole vocabulary's, as for probabilities, or only its answers'."""

    def __init__(self, folder, device):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = model.to(device).eval().requires_grad_(False)
        self.is_gpt2, self.heads = model.config.model_type == "gpt2", model.config.num_attention_heads
        decoder = model.base_model
        self.blocks, self.norm = (decoder.h, decoder.ln_f) if self.is_gpt2 else (decoder.layers, decoder.norm)
        self.outs = [block.attn.c_proj if self.is_gpt2 else block.self_attn.o_proj for block in self.blocks]

    def _last(self, tokens):
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]

    def _difference(self, tokens, answers):
        if self.every_logit:
            logits = self._last(tokens).gather(1, answers)
        else:
            stream = self.model.base_model(tokens, use_cache=False).last_hidden_state[:, -1, :, None]
            logits = self._capped((self.model.lm_head.weight[answers] @ stream)[..., 0])
        return logits[:, 0] - logits[:, 1]

    def _capped(self, logits):
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _z(self, tokens):
        """By layer, prompt, position and head."""
        seen = []
        with ExitStack() as hooks:
            for out in self.outs:
                hooks.enter_context(out.register_forward_pre_hook(lambda _, x: seen.append(x[0])))
            self._last(tokens)
        return torch.stack(seen).unflatten(-1, (self.heads, -1))

    def _setting(self, layer, head, position, value):
        def hook(_, inputs):
            inputs[0].unflatten(-1, (self.heads, -1))[:, position, head] = value

        return self.outs[layer].register_forward_pre_hook(hook)

    def patch_heads(self, tokens, donors, answers, heads, position):
        """The logit difference, by prompt and head. A batch holds several heads."""
        return self._with_each_head_set(tokens, self._z(donors), answers, heads, position)

    def mean_ablate_heads(self, tokens, donors, answers, heads):
        """The same, with each head at the last token set to its mean on the donors."""
        total = sum(self._z(donors[some])[:, :, -1:].sum(1, keepdim=True) for some in _batches(donors))
        means = (total / len(donors)).expand(-1, len(tokens), -1, -1, -1)
        return self._with_each_head_set(tokens, means, answers, heads, -1)

    def _with_each_head_set(self, tokens, donated, answers, heads, position):
        found = []
        runs = torch.tensor([(*head, prompt) for head in heads for prompt in range(len(tokens))])
        for some in _batches(tokens[runs[:, 2]]):
            with ExitStack() as hooks:
                for layer in runs[some, 0].unique().tolist():
                    rows = (runs[some, 0] == layer).nonzero()[:, 0]
                    _, head, prompt = runs[some][rows].T

                    def hook(_, inputs, rows=rows, head=head, value=donated[layer][prompt, position, head]):
                        inputs[0].unflatten(-1, (self.heads, -1))[rows, position, head] = value

                    hooks.enter_context(self.outs[layer].register_forward_pre_hook(hook))
                found.append(self._difference(tokens[runs[some, 2]], answers[runs[some, 2]]))
        return torch.cat(found).view(len(heads), -1).T

    def with_a_head_zeroed(self, tokens, answers, head):
        """The logit difference. The top ten are found too, as ours are."""
        with self._setting(*head, -1, 0):
            logprobs = torch.cat([self._last(tokens[some]).log_softmax(-1) for some in _batches(tokens)])
        logprobs.topk(10)
        right, wrong = logprobs.gather(1, answers).T
        return right - wrong

    def steered(self, tokens, layer, vector, count, end):
        """The ids of up to `count` new tokens, with the vector added to an MLP's output from each prompt's last token on."""

        def add(_, __, output):
            output[:, -1] += vector

        block = self.blocks[layer]
        with getattr(block, "post_feedforward_layernorm", block.mlp).register_forward_hook(add):
            found, cache, ended = [], None, False
            for _ in range(count):
                output = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
                tokens, cache = output.logits.argmax(-1), output.past_key_values
                found.append(tokens)
                if (ended := ended | (tokens == end)).all():
                    break
        return torch.cat(found, 1)

    def loss(self, tokens, head):
        """By text and token, with this head zeroed."""
        with self._setting(*head, slice(None), 0):
            return torch.cat([self._loss(tokens[some]) for some in _batches(tokens)])

    def loss_without(self, tokens, direction):
        """By text and token, with this direction projected out of the stream before each block."""
        unit = direction / direction.norm()

        def project_out(_, inputs):
            return inputs[0] - (inputs[0] @ unit)[..., None] * unit, *inputs[1:]

        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_pre_hook(project_out))
            return torch.cat([self._loss(tokens[some]) for some in _batches(tokens)])

    def _loss(self, tokens):
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
        )
        return losses.view(len(tokens), -1)

    def streams(self, tokens, layers):
        """After each of these layers at the last token, by prompt and layer."""
        found = []
        for some in _batches(tokens):
            seen = []
            with ExitStack() as hooks, suppress(_Stop):
                for layer in layers:
                    keep = lambda _, __, output, seen=seen: seen.append(_first(output)[:, -1].clone())  # noqa: E731
                    hooks.enter_context(self.blocks[layer].register_forward_hook(keep))
                hooks.enter_context(self.blocks[max(layers)].register_forward_hook(_stop))
                self._last(tokens[some])
            found.append(torch.stack(seen, 1))
        return torch.cat(found)

    def patterns(self, tokens):
        """By prompt, position, layer, head and the position attended to. Only eager attention gives them."""
        self.model.set_attn_implementation("eager")
        found = [
            torch.stack(
                self.model.base_model(tokens[some], use_cache=False, output_attentions=True).attentions, 1
            )
            for some in _batches(tokens)
        ]
        self.model.set_attn_implementation("sdpa")
        return torch.cat(found).permute(0, 3, 1, 2, 4)

    def lens(self, tokens, answer):
        """The answer's log-probability, by prompt and layer. The top ten are found too, as ours are."""
        streams, found = self.streams(tokens, range(len(self.blocks))), []
        for rows in streams.flatten(0, 1).split(LOGIT_ROWS):
            logprobs = self._capped(self.model.lm_head(self.norm(rows))).log_softmax(-1)
            logprobs.topk(10)
            found.append(logprobs[:, answer].clone())
        return torch.cat(found).view(streams.shape[:2])

    def paths_into_queries(self, tokens, donors, answers, senders, receivers):
        """On GPT-2, at the last token. One pass for each sender, in which its change enters those queries."""
        changes, found = (self._z(donors) - self._z(tokens))[:, :, -1], []
        for layer, head in senders:
            sent = changes[layer, :, head] @ self.outs[layer].weight.unflatten(0, (self.heads, -1))[head]
            with ExitStack() as hooks:
                for at in {at for at, _ in receivers if at > layer}:
                    block, streams = self.blocks[at], []
                    into = [each for its, each in receivers if its == at]

                    def receive(module, _, output, block=block, streams=streams, into=into, sent=sent):
                        changed = module.forward(block.ln_1(streams.pop()[:, -1] + sent))
                        by_head = [
                            each.unflatten(-1, (3 * self.heads, -1)) for each in (output[:, -1], changed)
                        ]
                        by_head[0][:, into] = by_head[1][:, into]

                    hooks.enter_context(
                        block.register_forward_pre_hook(lambda _, x, s=streams: s.append(x[0]))
                    )
                    hooks.enter_context(block.attn.c_attn.register_forward_hook(receive))
                found.append(self._difference(tokens, answers))
        return torch.stack(found, 1)
