#!/usr/bin/env bash
# AFT-local on the characters of a text, such as Tiny Shakespeare: examples/characters.sh TEXT RUN_FOLDER [flags]
set -euo pipefail
text=${1:?usage: characters.sh TEXT RUN_FOLDER} run=${2:?usage: characters.sh TEXT RUN_FOLDER}
python -m pretrain_aft --data-path "$text" --tokenizer-type Character --split 9,1 --save "$run" --hidden-dropout 0 \
  --num-layers 4 --hidden-size 128 --seq-length 64 --micro-batch-size 12 --train-iters 2000 --lr 3e-3 "${@:3}"
megalite generate "$run" --prompt "" --temperature 0.8
