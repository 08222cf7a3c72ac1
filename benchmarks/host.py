"""The host's time for a step: the real depth at width 8 on one thread, where the kernels cost almost nothing."""

from functools import partial

from benchmarks import text
from benchmarks.harness import Case, plain_steps
from megalite.model.msa.plain import PlainMSA, make_random_samples

_THIN = "--num-layers 12 --hidden-size 8"
_MSA = f"{_THIN} --num-attention-heads 2 --max-tokens 128 --max-length 16"
_BERT = f"{_THIN} --num-attention-heads 2 --vocab-size 32 --seq-length 32 --micro-batch-size 4 --bert-no-binary-head"
_AFT = f"{_THIN} --vocab-size 32 --seq-length 64 --micro-batch-size 2 --aft-bias-rank 4"

_PLAIN_MSA = {"plain": partial(plain_steps, PlainMSA)}
_case = partial(Case, compiled=(True,), threads=1)
CASES = [
    _case("host-msa", "cpu", "pretrain_msa", _MSA, make_random_samples, _PLAIN_MSA),
    _case("host-msa-ragged", "cpu", "pretrain_msa", _MSA, partial(make_random_samples, ragged=True), _PLAIN_MSA),
    _case("host-bert", "cpu", "pretrain_bert", _BERT, text.sequences, {"plain": text.PLAIN_BERT}),
    _case("host-aft", "cpu", "pretrain_aft", _AFT, text.windows, {"plain": text.PLAIN_AFT}),
]
