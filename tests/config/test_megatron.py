"""The command lines that people bring."""

import json

import pytest

from megalite import UserError
from megalite.config.command_line import parse_command_line
from megalite.data.indexed import open_corpus
from megalite.formats.proteins import TOKENS
from megalite.tokenizer import restore_tokenizer
from tests.jobs import curve, train

BERT_LARGE = (
    "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 512 --max-position-embeddings 512 "
    "--micro-batch-size 4 --global-batch-size 32 --train-iters 2000000 --lr-decay-iters 990000 --lr 0.0001 "
    "--min-lr 1.0e-5 --lr-decay-style linear --lr-warmup-fraction .01 --weight-decay 1e-2 --clip-grad 1.0 --fp16 "
    "--data-path corpus --vocab-file vocab.txt --split 949,50,1 --log-interval 100 --save-interval 10000 "
    "--eval-interval 1000 --eval-iters 10 --save run --load run"
)


@pytest.mark.parametrize(
    "more",
    [
        "--data-impl mmap --distributed-backend nccl --DDP-impl torch --local_rank=0",
        "--attention-backend auto --tensorboard-dir logs",
    ],
)
def test_the_published_bert_warms_up_for_a_share_of_the_decay(more, capsys):
    settings = parse_command_line(f"{BERT_LARGE} {more}".split(), None, {"model_type": "bert"})
    assert settings.optimizer.lr_warmup_iters == 9900


def test_flags_are_renamed_noted_or_refused(capsys):
    flags = "--DDP-impl local --batch-size=3 --local-rank=0 --checkpoint-activations --warmup .1"
    values = parse_command_line(flags.split()).flatten()
    assert (values["micro_batch_size"], values["recompute_activations"], values["lr_warmup_iters"]) == (3, True, 20)
    with pytest.raises(UserError, match=r"--recompute-granularity is not supported.*--recompute-activations"):
        parse_command_line(["--recompute-granularity", "full"])


def test_protein_msa_s_launch_line_runs(alignments, megalite, tmp_path):
    (tmp_path / "msa_vocab.txt").write_text("\n".join(TOKENS))
    vocabulary = "--vocab-file", tmp_path / "msa_vocab.txt"
    tool = "--dataset-impl", "mmap", "--tokenizer-type", "MSA", "--workers", 1
    megalite("preprocess", "--input", alignments, "--output-prefix", tmp_path / "set", *vocabulary, *tool)
    flags = (
        "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --micro-batch-size 1 --global-batch-size 2 "
        "--seq-length 32 --max-position-embeddings 32 --max-msa-position-embeddings 8 --train-iters 2 --data-impl mmap "
        "--lr 0.0001 --lr-decay-style linear --clip-grad 1.0 --lr-warmup-iters 1 --log-interval 1 --eval-iters 1 "
        "--max-tokens 128 --max-aligns 8 --max-length 32 --fp16 --no-scaled-masked-softmax-fusion --msa-shuffle "
        "--checkpoint-activations --add-msa-positional-embedding --add-post-embedding-layernorm --split 990,9,1 "
        "--mask-prob 0.1 --override-lr-scheduler"
    )
    run = tmp_path / "run"
    places = "--load", run, "--tensorboard-dir", tmp_path / "board", "--data-path", tmp_path / "set_text_document"
    output = train("examples/megatron_style.py", run, flags, *vocabulary, *places)
    assert "--add-post-embedding-layernorm is not needed" in output and len(curve(run)) == 2
    assert json.loads((run / "iter_0000002/state.json").read_text())["model"]["flags"]["max_row_embeddings"] == 8


def test_preprocessing_takes_megatron_s_flags(texts, megalite, tmp_path):
    text = "One line.\nAnother  line.\n\nThe last."
    (tmp_path / "part1.jsonl").write_text(json.dumps({"body": text}))
    old = "--json-key body --dataset-impl mmap --chunk-size 32 --partitions 2 --log-interval 10 --split-sentences"
    flags = "preprocess", "--input", tmp_path / "part*.jsonl", "--output-prefix", tmp_path / "set", *old.split()
    expected = {
        "": ["One line.", "Another line.", "The last."],
        "--keep-newlines": ["One line.\n", "Another  line.\n\n", "The last."],
    }
    for keep, sentences in expected.items():
        assert megalite(*flags, "--tokenizer-type", "Character", *keep.split()).count("has no effect") == 4
        corpus = open_corpus(str(tmp_path / "set_text_sentence"))
        tokenizer = restore_tokenizer(corpus.description["tokenizer"])
        assert [tokenizer.detokenize(corpus[item]) for item in range(len(corpus))] == sentences

    (tmp_path / "vocab.txt").write_text("[UNK]\none\nline\n")
    assert "LowerCase with 7 tokens" in megalite(*flags, "--vocab", tmp_path / "vocab.txt")
    words = "--input", texts / "documents.txt", "--output-prefix", tmp_path / "pieces", "--vocab-size", 50
    assert "SentencePieceTokenizer with" in megalite("preprocess", *words, "--tokenizer-type=GPTSentencePieceTokenizer")
