"""Today's blocks against other libraries' and against formulas."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megalite.config import Config
from megalite.data.samples import pack_tokens
from megalite.kernels import tied_rows
from megalite.model import BertModel, MSAModel
from megalite.nn.recording import recording_attention

BLOCKS = {
    "normalization": "RMSNorm",
    "swiglu": True,
    "qk_layernorm": True,
    "disable_bias_linear": True,
    "untie_embeddings_and_output_weights": True,
    "position_embedding_type": "rope",
}


def make_bert(**blocks):
    sizes = {"num_layers": 2, "hidden_size": 32, "padded_vocab_size": 20, "hidden_dropout": 0.0, "bert_norm": "pre"}
    model = BertModel(0, config=Config(**sizes, **blocks))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def test_an_encoder_with_every_block_is_qwen_3_without_its_causal_mask():
    transformers = pytest.importorskip("transformers")
    ours = make_bert(**BLOCKS)
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 20, "head_dim": 8}
    config = transformers.Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=4, rms_norm_eps=1e-5)
    theirs = transformers.Qwen3Model(config)
    weights = {"embed_tokens": ours.tokens.weight, "norm": ours.norm.weight}
    for index, layer in ours.layers.items():
        mixer = layer.mixer
        own = {
            f"self_attn.{name}_proj": part.flatten(0, 1)
            for name, part in zip("qkv", mixer.qkv.weight.view(4, 3, 8, 32).unbind(1), strict=True)
        }
        modules = {"self_attn.o_proj": mixer.out, "self_attn.q_norm": mixer.q_norm, "self_attn.k_norm": mixer.k_norm}
        modules |= {"input_layernorm": layer.mixer_norm, "post_attention_layernorm": layer.mlp_norm}
        modules |= {f"mlp.{name}_proj": getattr(layer.mlp, name) for name in ("gate", "up", "down")}
        own |= {name: module.weight for name, module in modules.items()}
        weights |= {f"layers.{index}.{name}": weight for name, weight in own.items()}
    theirs.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})

    tokens = torch.randint(20, (1, 13))
    states = theirs(tokens, attention_mask={"full_attention": torch.zeros(1, 1, 13, 13)}).last_hidden_state
    expected = ours.head(states) @ ours.output.weight.T + ours.head.bias
    torch.testing.assert_close(ours(tokens)[0], expected, atol=1e-4, rtol=0)
    assert not any("bias" in name for name, _ in ours.layers.named_parameters())


def test_the_flop_count_knows_the_gated_mlp():
    counted, measured = [], []
    for blocks in ({}, BLOCKS):
        model = make_bert(**blocks)
        with FlopCounterMode(display=False) as counter:
            model.encode(pack_tokens({"tokens": [torch.arange(13).numpy()]}), None)
        counted.append(model.flops / 3)  # it counts the backward pass too
        measured.append(
            counter.get_flop_counts()["Global"].get(torch.ops.aten.addmm, 0)
            + counter.get_flop_counts()["Global"].get(torch.ops.aten.mm, 0)
        )
    assert counted[1] - counted[0] == measured[1] - measured[0] != 0


@pytest.mark.parametrize("multiple", [1, 8])
@pytest.mark.parametrize("reach", [1, 4, 32])
def test_the_distance_bias_and_its_gradient_are_the_plain_ones(multiple, reach, monkeypatch):
    monkeypatch.setattr(tied_rows, "column_multiple", lambda _: multiple)
    torch.manual_seed(0)
    shapes = [(3, 11), (1, 2), (4, 7)]
    sizes = [rows * columns for rows, columns in shapes]
    qkv = torch.randn(3, sum(sizes), 2, 4, dtype=torch.float64)
    bias = torch.randn(2, 2 * reach + 1, dtype=torch.float64, requires_grad=True)
    alignments = tied_rows.Alignments.of(shapes, [rows for rows, _ in shapes], torch.device("cpu"))
    ours, _ = tied_rows.tied_row_attention(*qkv, alignments, bias=bias)
    parts = (part.unflatten(1, shape[::-1]) for part, shape in zip(qkv.split(sizes, 1), shapes, strict=True))
    plain = torch.cat([tied_rows.tied_row_attention_reference(*part, bias).flatten(0, 1) for part in parts])
    seed = torch.randn_like(plain)
    torch.testing.assert_close(*((one, torch.autograd.grad(one, bias, seed)) for one in (ours, plain)))


def test_with_rotary_positions_row_attention_depends_on_the_distance_alone():
    model = MSAModel(config=Config(num_layers=1, hidden_size=16, init_method_std=0.3, position_embedding_type="rope"))
    with recording_attention() as maps:
        model.eval()(torch.full((3, 9), 7))
    logits = maps[0].log()
    relative = logits - logits.diagonal(0, 1, 2)[..., None]
    torch.testing.assert_close(relative[:, 1:, 1:], relative[:, :-1, :-1], atol=1e-3, rtol=0)
    assert relative.abs().max() > 0.1
