#!/usr/bin/env bash
# A chat model from two files of prompts and replies: examples/dialogue.sh PROMPTS REPLIES FOLDER [training flags]
set -euo pipefail
folder=${3:?usage: dialogue.sh PROMPTS REPLIES FOLDER}
megalite preprocess --input "$1" --replies "$2" --output-prefix "$folder/data" --vocab-size 2000
python -m pretrain_aft --config "$(dirname "$0")/dialogue.yaml" --data-path "$folder/data" --save "$folder/run" "${@:4}"
echo "chat with it: megalite generate $folder/run --top-p 0.9"
