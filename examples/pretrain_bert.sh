#!/usr/bin/env bash
# From raw text to a small BERT in Hugging Face's format: examples/pretrain_bert.sh TEXT FOLDER [training flags]
set -euo pipefail
text=${1:?usage: pretrain_bert.sh TEXT FOLDER} folder=${2:?usage: pretrain_bert.sh TEXT FOLDER}
megalite preprocess --input "$text" --output-prefix "$folder/data" --split-sentences --vocab-size 4000
python -m pretrain_bert --config "$(dirname "$0")/pretrain_bert.yaml" --data-path "$folder/data" --save "$folder/run" \
  "${@:3}"
megalite export "$folder/run" --output "$folder/exported"
