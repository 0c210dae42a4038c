"""A small Gemma-2 and its transcoders, on which the post's experiment gives the numbers that its author printed.

It is a lookup table in a transformer's shape, and no evidence about Gemma. Layer 0's attention copies the city to
the last token. The post's features read their printed activations from that, and an edit to them moves one
dimension for each country. The last MLP has a neuron for each city and condition, which looks at those two
dimensions. The unembedding holds that condition's printed probabilities.

Gemma normalises what each attention and MLP writes, so a lone active neuron always writes the same number.
With sizes that are powers of two, bfloat16 then gives the same logits on any device, and a printed tie stays one.
"""

from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import save_file

import circuit_claims
from circuit_claims.swap.experiment import BASELINE, Condition
from circuit_claims.swap.trial import trial
from tests.kit import gemma, tiny


@dataclass(frozen=True)
class Printed:
    """What the author printed for one city."""

    country: str
    is_donor: bool
    activations: dict[tuple[int, int], float]
    top: dict[str, list[tuple[str, float | None]]]
    """For each of CONDITIONS. A text that is repeated is its other spelling."""


def printed() -> dict[str, Printed]:
    """The only place that reads the author's figures."""
    lab = circuit_claims.load("gemma-2-2b-published", study="currency")
    found = {}
    for city, country in lab.study.members.items():
        [other] = lab.study.others(city)
        conditions = BASELINE, Condition("negate", country), Condition("swap", other)
        measured = [trial(lab, city, condition).measurement for condition in conditions]
        watched = ((watch.features, measured[0].activations[watch.name]) for watch in measured[0].watch)
        activations = {feature: value for each in watched for feature, value in zip(*each, strict=True)}
        tops = ([(token.text, token.p) for token in m.top_tokens] for m in measured)
        top = dict(zip(CONDITIONS, tops, strict=True))
        found[city] = Printed(country, city in lab.study.donors_of(country), activations, top)
    return found


CONDITIONS = ("baseline", "negated", "swap")
INJECTED_SCALE = 2
LAYERS, WIDTH, VOCABULARY, FEATURES = 26, 64, 512, 16384
THRESHOLD = 5.0
LOGIT_CAP = 30.0
UNPRINTED_PROBABILITY = 0.4
# GMT comes before GBP, with which it ties for Bangalore.
WORDS = ["GMT", " GMT", "GB", "IND", *gemma.WORDS]

# Where things lie in the residual stream. The constant is so large that every norm divides by RMS.
CONSTANT, CITY, COUNTRY, CONDITION = 0, 1, 13, 15
RMS = 128
CONSTANT_READ = WIDTH**0.5
"""The constant, after a norm."""
FLAG_READ = WIDTH**0.5 / RMS
"""A city's or a condition's dimension, after a norm."""
DECODER = 1 / 64


@dataclass(frozen=True)
class Gate:
    """A neuron is on where this sum is positive.

    The own country's features have lost 0 (clean), 1 (zeroed) or 3 (negated) times their value, and the other
    country's have gained 0 or 1 times the post's dose.
    """

    bias: float
    lost: float
    gained: float


GATES = {"baseline": Gate(2, -1, 0), "negated": Gate(-2, 1, -2), "swap": Gate(-4, 1, 2)}
OTHER_CITY, STEEPNESS = 64, 16


def save_authors_gemma(folder):
    """Writes folder/model and folder/transcoders, for `gemma.serve`."""
    cities = printed()
    _save_model(folder / "model", cities)
    _save_transcoders(folder / "transcoders", cities)


def _save_model(folder, cities):
    vocab = tiny.save_tokenizer(folder, WORDS, size=VOCABULARY)
    config = transformers.Gemma2Config(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=len(cities) * len(CONDITIONS),
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=16,
        vocab_size=VOCABULARY,
        final_logit_softcapping=LOGIT_CAP,
        tie_word_embeddings=False,
    )
    model = transformers.Gemma2ForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()  # a norm's gain is one plus its weight, and attention with no keys is uniform
    embed, unembed = model.model.embed_tokens.weight, model.lm_head.weight
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[-1].mlp
    embed[:, CONSTANT] = RMS
    mlp.up_proj.weight[:, CONSTANT] = 1 / CONSTANT_READ
    with_no_city = 2.0 * (torch.arange(VOCABULARY) == vocab["USD"])
    unembed[:, CONSTANT] = with_no_city / CONSTANT_READ

    for i, (city, row) in enumerate(cities.items()):
        embed[vocab[f" {city}"], CITY + i] = 1 / 64
        attention.v_proj.weight[i, CITY + i] = 2**16  # far above the epsilon of the norm that follows
        attention.o_proj.weight[CITY + i, i] = 1
        donor = next(each for each in cities.values() if each.is_donor and each.country != row.country)
        for j, condition in enumerate(CONDITIONS):
            neuron = i * len(CONDITIONS) + j
            mlp.gate_proj.weight[neuron] = _gate_weights(GATES[condition], CITY + i, row, donor)
            mlp.down_proj.weight[CONDITION + neuron, neuron] = 1
            unembed[:, CONDITION + neuron] = (_logits(row.top[condition], vocab) - with_no_city) / FLAG_READ
    model.save_pretrained(folder, max_shard_size="700KB")


def _country_dimension(country):
    return COUNTRY + list(gemma.SUBJECT.supernodes).index(country)


def _gate_weights(gate, city_dimension, row, donor):
    own_value = sum(row.activations.values()) * DECODER / RMS
    dose = INJECTED_SCALE * sum(donor.activations.values()) * DECODER / RMS
    weights = torch.zeros(WIDTH)
    weights[CONSTANT] = (gate.bias - OTHER_CITY) / CONSTANT_READ
    weights[city_dimension] = OTHER_CITY / FLAG_READ
    weights[_country_dimension(row.country)] = -gate.lost / own_value
    weights[_country_dimension(donor.country)] = gate.gained / dose
    return weights * STEEPNESS


def _logits(top, vocab):
    """Before the soft cap. Tokens that were not printed share evenly what probability is left."""
    listed = {}
    for text, p in top:
        listed[vocab[f" {text}" if vocab[text] in listed else text]] = p or UNPRINTED_PROBABILITY
    probabilities = torch.full((VOCABULARY,), (1 - sum(listed.values())) / (VOCABULARY - len(listed)))
    probabilities[list(listed)] = torch.tensor(list(listed.values()))
    logits = probabilities.log() + 1.5  # the likely ones near zero, where bfloat16 is finest
    return LOGIT_CAP * torch.atanh(logits / LOGIT_CAP)


def _blank_layer():
    return {
        "W_enc": torch.zeros(FEATURES, WIDTH),
        "W_dec": torch.zeros(FEATURES, WIDTH),
        "b_enc": torch.zeros(FEATURES),
        "b_dec": torch.zeros(WIDTH),
        "activation_function.threshold": torch.full((FEATURES,), THRESHOLD),
    }


def _save_transcoders(folder, cities):
    layers = {layer: _blank_layer() for layer in gemma.SUBJECT.layers}
    for country, features in gemma.SUBJECT.supernodes.items():
        for layer, index in features:
            layers[layer]["W_dec"][index, _country_dimension(country)] = DECODER
            for i, row in enumerate(cities.values()):
                layers[layer]["W_enc"][index, CITY + i] = row.activations[layer, index] / FLAG_READ
    gemma.save_transcoders(folder, WIDTH, layers=())
    save_file(_blank_layer(), folder / "layer_0.safetensors")
    for layer in range(1, LAYERS):
        if layer in layers:
            save_file(layers[layer], folder / f"layer_{layer}.safetensors")
        else:
            (folder / f"layer_{layer}.safetensors").hardlink_to(folder / "layer_0.safetensors")
