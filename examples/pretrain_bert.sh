#!/usr/bin/env bash
# From raw text to a small BERT in Hugging Face's format: examples/pretrain_bert.sh TEXT FOLDER [training flags]
set -euo pipefail
text=${1:?usage: pretrain_bert.sh TEXT FOLDER} folder=${2:?usage: pretrain_bert.sh TEXT FOLDER}
megalite preprocess --input "$text" --output-prefix "$folder/data" --split-sentences --vocab-size 4000
python -m pretrain_bert --data-path "$folder/data" --split 95,5 --save "$folder/run" \
  --num-layers 2 --hidden-size 128 --seq-length 64 --micro-batch-size 32 --train-iters 4000 "${@:3}"
megalite export "$folder/run" --output "$folder/exported"
