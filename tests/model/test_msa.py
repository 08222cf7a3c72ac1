"""The MSA Transformer against fair-esm's, and against itself in other company."""

import argparse
import re

import pytest
import torch
import torch.nn.functional as F

from megalite.config import Config
from megalite.data.samples import Packed
from megalite.model import MSAModel
from megalite.model.msa.settings import PRESETS
from megalite.model.msa_model import bert_extended_attention_mask

CONFIG = Config(num_layers=2, hidden_size=24, num_attention_heads=3, hidden_dropout=0.0, fake_input=True)
NAMES = {
    r"layers\.(\d+)\.(row|column)_norm": r"layers.\1.\2_self_attention.layer_norm",
    r"layers\.(\d+)\.(row|column)\.out": r"layers.\1.\2_self_attention.layer.out_proj",
    r"layers\.(\d+)\.(row|column)\.qkv": r"layers.\1.\2_self_attention.layer.{}_proj",
    r"layers\.(\d+)\.mlp_norm": r"layers.\1.feed_forward_layer.layer_norm",
    r"layers\.(\d+)\.mlp\.up": r"layers.\1.feed_forward_layer.layer.fc1",
    r"layers\.(\d+)\.mlp\.down": r"layers.\1.feed_forward_layer.layer.fc2",
    r"tokens": "embed_tokens",
    r"embedding\.positions": "embed_positions",
    r"embedding\.rows\.weight": "msa_position_embedding",
    r"embedding\.norm": "emb_layer_norm_before",
    r"norm": "emb_layer_norm_after",
    r"head\.norm": "lm_head.layer_norm",
    r"head": "lm_head",
}


def perturbed(model):
    """Biases start at 0 and gains at 1, which would hide a mistake in their use."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def in_fair_esm_s_names(tensors):
    result = {}
    for name, tensor in tensors.items():
        theirs = next(re.sub(old, new, name) for old, new in NAMES.items() if re.match(old, name))
        if "{}" in theirs:
            parts = tensor.unflatten(0, (CONFIG.num_attention_heads, 3, -1)).unbind(1)
            result |= {theirs.format(letter): part.flatten(0, 1) for letter, part in zip("qkv", parts, strict=True)}
        else:
            result[theirs] = tensor
    return result


def test_logits_and_gradients_are_fair_esm_s(device):
    esm = pytest.importorskip("esm")
    ours = perturbed(MSAModel(config=CONFIG)).to(device)
    sizes = {"layers": 2, "embed_dim": 24, "ffn_embed_dim": 96, "attention_heads": 3, "max_positions": 1024}
    rest = {"dropout": 0, "attention_dropout": 0, "activation_dropout": 0, "max_tokens": 2**14}
    alphabet = esm.Alphabet.from_architecture("MSA Transformer")
    theirs = esm.MSATransformer(argparse.Namespace(**sizes, **rest, embed_positions_msa=True), alphabet).to(device)
    parameters = dict(theirs.named_parameters())

    def leading(tensor, like):  # their vocabulary has one token more, and their row table more dimensions
        return tensor.reshape(-1, *like.shape[1:])[: len(like)]

    for name, weight in in_fair_esm_s_names(ours.state_dict()).items():
        leading(parameters[name].data, weight).copy_(weight)
    tokens = torch.randint(2, 32, (7, 13), device=device)  # 1 is their padding
    labels = torch.randint(32, tokens.shape, device=device).where(torch.rand(tokens.shape, device=device) < 0.3, -1)
    positions = torch.arange(13, device=device) + 2

    expected = theirs(tokens[None])["logits"][0, ..., :32]
    torch.testing.assert_close(ours(tokens, position_ids=positions)[0], expected, atol=1e-4, rtol=0)
    ours(tokens, lm_labels=labels, position_ids=positions)[0].sum().backward()
    F.cross_entropy(expected.flatten(0, 1), labels.flatten(), ignore_index=-1, reduction="sum").backward()
    gradients = in_fair_esm_s_names({name: parameter.grad for name, parameter in ours.named_parameters()})
    assert gradients.keys() == {name for name in parameters if "contact" not in name}
    for name, gradient in gradients.items():
        torch.testing.assert_close(gradient, leading(parameters[name].grad, gradient), atol=1e-4, rtol=1e-4, msg=name)


def test_an_alignment_s_result_does_not_depend_on_its_neighbours(device):
    model = perturbed(MSAModel(config=CONFIG)).to(device).eval()
    alignments = [torch.randint(32, shape, device=device) for shape in [(3, 9), (1, 4), (6, 2), (3, 9)]]

    def encode(group):
        grids = [torch.meshgrid(*(torch.arange(n, device=device) for n in one.shape), indexing="ij") for one in group]
        parts = {"tokens": group, "rows": [grid[0] for grid in grids], "positions": [grid[1] for grid in grids]}
        tensors = {name: torch.cat([one.flatten() for one in part]) for name, part in parts.items()}
        return model.encode(Packed(tensors, [one.shape for one in group], {}), None)

    alone = torch.cat([encode([one]) for one in alignments])
    torch.testing.assert_close(encode(alignments), alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("preset", "size", "margin"), [("paper", 115.6e6, 0.05e6), ("1b", 1e9, 0.1e9)])
def test_the_presets_have_the_published_sizes(preset, size, margin):
    with torch.device("meta"):
        model = MSAModel(config=Config(**PRESETS[preset]))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(size, abs=margin)


def test_the_extended_mask_hides_padding_from_both_sides():
    mask = bert_extended_attention_mask(torch.tensor([[1, 1, 0]]))
    assert mask.tolist() == [[[[False, False, True], [False, False, True], [True, True, True]]]]
