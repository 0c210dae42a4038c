"""What a researcher writes in ten minutes: whole prompts in a batch, through transformers, with forward hooks.

It knows Gemma-2 with per-layer JumpReLU transcoders, prompts of one length, and free attention.
"""

from contextlib import ExitStack

import torch


class Hooks:
    def __init__(self, model, dictionary, features):
        self.model, self.features, self.rows = model, sorted(features), {}
        for layer in {layer for layer, _ in features}:
            ids = [index for at, index in self.features if at == layer]
            weights = [dictionary.tensor(layer, name, ids) for name in ("W_enc", "b_enc", "W_dec")]
            columns = [self.features.index((layer, index)) for index in ids]
            self.rows[layer] = (
                *weights,
                dictionary.threshold(layer)[ids],
                torch.tensor(columns).to(model.device),
            )

    @torch.no_grad()
    def run(self, tokens, position, values=None):
        """Sets the features to `values` at `position`. Returns the last logits, and the features as they were."""
        seen = torch.zeros(len(tokens), len(self.features), dtype=self.model.dtype, device=tokens.device)
        with ExitStack() as hooks:
            for layer, (W_enc, b_enc, W_dec, threshold, columns) in self.rows.items():

                def read(_, inputs, W_enc=W_enc, b_enc=b_enc, threshold=threshold, columns=columns):
                    x = inputs[0][:, position]
                    x = (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(
                        x.dtype
                    )
                    pre = torch.nn.functional.linear(x, W_enc, b_enc)
                    seen[:, columns] = pre * (pre > threshold)

                def write(_, __, output, W_dec=W_dec, columns=columns):
                    output[:, position] += (values - seen)[:, columns] @ W_dec

                block = self.model.model.layers[layer]
                hooks.enter_context(block.pre_feedforward_layernorm.register_forward_pre_hook(read))
                if values is not None:
                    hooks.enter_context(block.post_feedforward_layernorm.register_forward_hook(write))
            return self.model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1], seen

    def swaps(self, prompts, donor, negated, scales, position, answer, batch=1000):
        """For each prompt and scale, the answer's log-probability once `negated` are times -2, and the other
        features are that scale times their value at the donor's last token.
        """
        clean, injected = self.run(prompts, position)[1], self.run(donor[None], -1)[1]
        is_negated = torch.tensor([feature in negated for feature in self.features], device=prompts.device)
        which = torch.arange(len(prompts), device=prompts.device).repeat_interleave(len(scales))
        factors = torch.tensor(scales, dtype=torch.float32, device=prompts.device).repeat(len(prompts))
        values = torch.where(is_negated, -2 * clean[which], (factors[:, None] * injected).to(clean.dtype))
        logprobs = [
            self.run(prompts[rows], position, some)[0].log_softmax(-1, dtype=torch.float32)[:, answer].clone()
            for rows, some in zip(which.split(batch), values.split(batch), strict=True)
        ]
        return torch.cat(logprobs).cpu().numpy()
