"""BERT and ESM-2 against transformers, through import and export."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

from megalite import load_model
from megalite.checkpoint.convert import settings_in
from megalite.checkpoint.folder import require_checkpoint
from megalite.checkpoint.tensors import TensorReader
from megalite.cli import main
from megalite.config import Config
from megalite.config.command_line import parse_command_line
from megalite.data.bert_dataset import build_datasets
from megalite.model import BertStage
from megalite.mpu.grid import Axis, get_grid
from megalite.mpu.shards import Held, Shard, model_shards
from megalite.specs import find_spec
from megalite.training.plan import count_parameters
from tests.jobs import curve, on_ranks, start, train

transformers = pytest.importorskip("transformers")
BERT, ESM, CLASSIFIER = "google-bert/bert-base-uncased", "facebook/esm2_t6_8M_UR50D", "finetune_classifier.py"
PAIRS = ["The capital of France is [MASK].", "Na\u00efve caf\u00e9s"], ["It lies on the Seine.", "shut at [MASK]"]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def bert_base(hub, tmp_path_factory):
    hub(BERT)
    main(["import", BERT, "--output", str(run := tmp_path_factory.mktemp("imported") / "bert")])
    return run


def stage_logits(run, inputs):
    """Each rank loads its own rectangles, and the stages run one after the other."""
    checkpoint, pipeline = require_checkpoint(run, Axis()), get_grid().pipeline
    model = BertStage(parallel_output=False, config=settings_in(checkpoint)).eval().requires_grad_(False)
    held = [
        Held(Shard(f"model.{s.name}", s.shape, s.offsets, s.sizes), tensor.data) for s, tensor in model_shards([model])
    ]
    TensorReader(checkpoint.path).read_into(held)
    x = inputs["input_ids"]
    for stage in range(pipeline.size):
        result = model(x, inputs["attention_mask"], inputs["token_type_ids"]) if stage == pipeline.rank else None
        x = pipeline.gather_objects(result)[stage]
    return x


def test_bert_base_gives_transformers_logits_on_one_rank_and_on_four(hub, bert_base):
    inputs = dict(transformers.AutoTokenizer.from_pretrained(hub(BERT))(*PAIRS, padding=True, return_tensors="pt"))
    with torch.no_grad():
        expected, real = (
            transformers.BertForPreTraining.from_pretrained(hub(BERT))(**inputs),
            inputs["attention_mask"] > 0,
        )
    for tokens, sentences in (
        stage_logits(bert_base, inputs),
        on_ranks(stage_logits, bert_base, inputs, tensor=2, pipeline=2)[3],
    ):
        close(tokens[real], expected.prediction_logits[real])
        close(sentences, expected.seq_relationship_logits)


def test_fill_mask_gives_the_best_five(bert_base, megalite):
    lines = [line.split("\t") for line in megalite("fill-mask", bert_base, PAIRS[0][0]).splitlines()]
    assert len(lines) == 5 and lines[0][0] == "paris" and float(lines[0][1]) == pytest.approx(0.4168, abs=1e-3)


def test_esm_2_gives_transformers_outputs_after_import_and_after_export(hub, megalite, tmp_path):
    megalite("import", hub(ESM), "--output", tmp_path / "run")
    megalite("export", tmp_path / "run", "--output", tmp_path / "back")
    ours, texts = (
        load_model(tmp_path / "run", "cpu"),
        ["MKTAYIAKQR<mask>ISFVKSHFSRQLEERLGLIEVQ" + "APILSRVGDG" * 40, "MUZ<mask><mask>B"],
    )
    inputs = transformers.AutoTokenizer.from_pretrained(hub(ESM))(texts, padding=True, return_tensors="pt")
    logits, real = ours.module(inputs["input_ids"], inputs["attention_mask"])[0], inputs["attention_mask"] > 0
    for folder in (hub(ESM), tmp_path / "back"):
        theirs = transformers.EsmForMaskedLM.from_pretrained(folder).requires_grad_(False)
        close(logits[real], theirs(**inputs).logits[real])
        ids = transformers.AutoTokenizer.from_pretrained(folder)("MKTAYIAKQR", return_tensors="pt")
        close(torch.tensor(ours.embed(["mktayiakqr*"])[0]), theirs.esm(**ids).last_hidden_state[0, 1:-1])
    original, exported = (transformers.EsmModel.from_pretrained(one) for one in (hub(ESM), tmp_path / "back"))
    torch.testing.assert_close(exported.contact_head.state_dict(), original.contact_head.state_dict())


@pytest.mark.parametrize("mode", ["cls_token", "mean_tokens", "max_tokens"])
def test_a_sentence_transformers_model_pools_as_it_does_there(protbert, mode, megalite, tmp_path):
    folder = shutil.copytree(protbert[0], tmp_path / "model")
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    megalite("import", folder, "--output", tmp_path / "run")
    megalite("export", tmp_path / "run", "--output", tmp_path / "back")
    megalite("import", tmp_path / "back", "--output", tmp_path / "again")

    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    states = protbert[1].bert(**tokenizer("M K V L A A G I W", truncation=True, max_length=8, return_tensors="pt"))[0][
        0
    ]
    pooled = {"cls_token": states[0], "mean_tokens": states.mean(0), "max_tokens": states.amax(0)}[mode]
    for run in ("run", "again"):
        close(torch.tensor(load_model(tmp_path / run, "cpu").embed_whole(["MKVLAAGIW"])[0]), pooled / pooled.norm())


def batch_of(samples):
    names = {"text": "input_ids", "types": "token_type_ids", "padding_mask": "attention_mask", "labels": "labels"}
    batch = {theirs: torch.tensor(np.stack([one[ours] for one in samples])) for ours, theirs in names.items()}
    batch["labels"][batch["labels"] < 0] = -100
    return batch | {"next_sentence_label": torch.tensor([one["is_random"] for one in samples])}


def test_twenty_steps_follow_transformers_and_the_result_exports(texts, megalite, tmp_path):
    flags = (
        f"--data-path {texts}/documents.txt --hidden-size 32 --num-layers 2 --global-batch-size 4 --hidden-dropout 0"
    )
    flags += " --lr 1e-3 --lr-decay-style constant --lr-warmup-iters 0 --log-interval 1 --vocab-size 60"
    for name, steps in (("start", 0), ("end", 20)):
        train("pretrain_bert.py", tmp_path / name, flags, f"--train-iters {steps}")
        megalite("export", tmp_path / name, "--output", tmp_path / f"{name}-exported")
    theirs = transformers.BertForPreTraining.from_pretrained(tmp_path / "start-exported")
    data = build_datasets(Config.of(parse_command_line(flags.split(), None, {"model_type": "bert"})), [80, 0, 0])[0]
    peer = torch.optim.AdamW([{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in theirs.parameters()], 1e-3)
    for step, loss in curve(tmp_path / "end").items():
        expected = theirs(**batch_of([data[i] for i in range(4 * step - 4, 4 * step)])).loss
        assert loss + curve(tmp_path / "end", "sentence loss")[step] == pytest.approx(expected.item(), abs=1e-4)
        peer.zero_grad(), expected.backward(), torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0), peer.step()

    ours, text = load_model(tmp_path / "end", "cpu"), "the  sailor paints the \ufb01ne boat ."
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "end-exported")(text, return_tensors="pt")
    assert inputs["input_ids"][0, 1:-1].tolist() == ours.tokenizer.tokenize(text) and step == 20
    exported = transformers.BertForPreTraining.from_pretrained(tmp_path / "end-exported").requires_grad_(False)(
        **inputs
    )
    close(ours.module(inputs["input_ids"]), (exported.prediction_logits, exported.seq_relationship_logits))


ESM_2 = {  # layers, width, heads, and the parameters of Hugging Face's model without its contact head
    "8m": (6, 320, 20, 7_512_353),
    "35m": (12, 480, 20, 33_501_153),
    "150m": (30, 640, 20, 148_139_553),
    "650m": (33, 1280, 20, 651_042_593),
    "3b": (36, 2560, 40, 2_839_004_193),
}


@pytest.mark.parametrize("size", ESM_2)
def test_an_esm_2_preset_has_the_published_parameters(size):
    layers, width, heads, published = ESM_2[size]
    with torch.device("meta"):
        peer = pytest.importorskip("esm").model.esm2.ESM2(layers, width, heads)
    theirs = sum(one.numel() for name, one in peer.named_parameters() if "contact" not in name)
    settings = parse_command_line(["--preset", f"esm2-{size}"], None, {"model_type": "bert"})
    assert count_parameters(find_spec("bert"), settings) == theirs == published


@pytest.mark.parametrize(
    "flags",
    [
        "--preset esm2-8m",
        "--preset esm2-8m --disable-bias-linear --untie-embeddings-and-output-weights",
        "--disable-bias-linear --untie-embeddings-and-output-weights",
    ],
)
def test_what_transformers_can_hold_exports_and_comes_back_with_equal_logits(flags, megalite, tmp_path):
    (tmp_path / "data.fasta").write_text("".join(f">p{i}\n{'MKVLAAGIW' * i}\n" for i in range(1, 9)))
    flags += " --num-layers 2 --hidden-size 40 --train-iters 3 --lr 0.01 --data-path"
    train("pretrain_bert.py", tmp_path / "run", flags, tmp_path / "data.fasta")
    megalite("export", tmp_path / "run", "--output", tmp_path / "out")
    megalite("import", tmp_path / "out", "--output", tmp_path / "back")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("MKV[MASK]AW", return_tensors="pt")["input_ids"]
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out").requires_grad_(False)
    for run in ("run", "back"):
        close(load_model(tmp_path / run, "cpu").module(ids)[0], theirs(ids).logits)


@pytest.mark.parametrize(
    ("model", "block"), [("bert", "--swiglu"), ("bert", "--normalization RMSNorm"), ("msa", "--relative-position-bias")]
)
def test_export_names_the_block_that_the_format_lacks(request, model, block, megalite, tmp_path):
    train(f"pretrain_{model}.py", tmp_path, request.getfixturevalue(f"small_{model}"), block, "--train-iters 0")
    megalite("export", tmp_path, "--output", tmp_path / "out.pt", fails=[f"no {block}"])


def test_a_model_that_cannot_be_exported_says_so_before_step_1(small_bert, megalite, tmp_path):
    output = train("pretrain_bert.py", tmp_path, small_bert, "--bert-norm pre --train-iters 1")
    assert output.index("cannot be exported") < output.index("iteration 1")
    megalite("export", tmp_path, "--output", tmp_path / "out", fails=["cannot be exported"])
    assert not list(tmp_path.glob("out*"))


@pytest.fixture(scope="module")
def protbert(tmp_path_factory):
    """A small random model in ProtBert's form: a cased vocab.txt, a legacy pickle, and no model_type."""
    folder, vocabulary = (
        tmp_path_factory.mktemp("protbert"),
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"LAGVESIKRDTPNQFYHMCWXUBZO"],
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    sizes |= {"vocab_size": 30, "max_position_embeddings": 40000, "type_vocab_size": 2, "hidden_act": "gelu"}
    torch.manual_seed(0)
    model = transformers.BertForPreTraining(transformers.BertConfig(**sizes, initializer_range=0.2)).eval()
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w
        for name, w in model.state_dict().items()
    }
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (folder / "config.json").write_text(json.dumps(sizes))
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    return folder, model.requires_grad_(False)


def test_protbert_s_form_gives_transformers_ids_and_outputs(protbert, megalite, tmp_path):
    megalite("import", protbert[0], "--output", tmp_path / "run")
    ours = load_model(tmp_path / "run", "cpu")
    inputs = transformers.BertTokenizer.from_pretrained(protbert[0])("M K X X A W X", return_tensors="pt")
    assert ours.tokenizer.tokenize("MKUZAWB") == inputs["input_ids"][0, 1:-1].tolist()
    close(ours.module(inputs["input_ids"])[0], protbert[1](**inputs).prediction_logits)


def offline():
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.mark.parametrize(("source", "pooling"), [("protbert", "cls"), ("protbert", "mean"), ("esm", "mean")])
def test_a_classifier_exports_with_its_labels_and_probabilities(source, pooling, protbert, hub, megalite, tmp_path):
    generator = np.random.default_rng(0)
    sequences = [
        "".join(generator.choice(list("ACDEFGHIKLU"[: 5 + number % 2 * 6]), 5 + number)) for number in range(27)
    ]
    (tmp_path / "data.fasta").write_text(
        "".join(f">p{i} {['in side', '=out'][i % 2]}\n{one}\n" for i, one in enumerate(sequences))
    )
    sizes = {"tensor": 2, "pipeline": 2, "data": 2} if pooling == "cls" else {}
    folder = protbert[0] if source == "protbert" else hub(ESM)
    flags = (
        f"--pooling {pooling} --epochs 1 --global-batch-size 8 --micro-batch-size 4 --lr 1e-3 --data-path",
        tmp_path / "data.fasta",
    )
    train(CLASSIFIER, tmp_path / "run", *flags, "--pretrained", folder, patch=offline, **sizes)
    assert not list((tmp_path / "run").glob("*.partial"))
    megalite("export", tmp_path / "run", "--output", tmp_path / "out")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    trust = {"trust_remote_code": pooling == "mean"}
    theirs = load(tmp_path / "out", **trust).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", **trust)
    inputs = tokenizer(sequences, padding=True, return_tensors="pt")
    assert theirs(**inputs, labels=torch.arange(27) % 2).loss > 0
    if pooling == "mean":  # as the usual class it would give other answers
        with pytest.raises(ValueError, match="trust_remote_code"):
            load(tmp_path / "out", trust_remote_code=False)
    assert theirs.config.id2label == {0: "=out", 1: "in side"}
    close(torch.tensor(load_model(tmp_path / "run", "cpu").classify(sequences)), theirs(**inputs).logits.softmax(1))


def test_an_imported_model_goes_on_pretraining_on_any_layout(protbert, megalite, tmp_path):
    megalite("import", protbert[0], "--output", tmp_path / "run")
    (tmp_path / "data.fasta").write_text("".join(f">p{i}\n{'MKVLAAGIW' * i}\n" for i in range(1, 20)))
    flags = (
        "--train-iters 3 --global-batch-size 2 --log-interval 1 --load",
        tmp_path / "run",
        "--data-path",
        tmp_path / "data.fasta",
    )
    assert "--seq-length 1024, --lr 1e-05" in train("pretrain_bert.py", tmp_path / "one", *flags)
    train("pretrain_bert.py", tmp_path / "four", *flags, tensor=2, pipeline=2)
    assert curve(tmp_path / "four") == pytest.approx(curve(tmp_path / "one"), abs=1e-4)
    start("pretrain_msa.py", "--load", tmp_path / "run").fails_with("kind bert", "this script's is msa")


class Trap:
    def __reduce__(self):
        return print, ("unpickled",)


def test_a_pickle_is_never_run(megalite, tmp_path):
    torch.save({"args": Trap()}, tmp_path / "model.pt")
    assert "unpickled" not in megalite(
        "import", tmp_path / "model.pt", "--output", tmp_path / "run", fails=["not safe"]
    )
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
