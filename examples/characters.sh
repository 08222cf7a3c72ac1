#!/usr/bin/env bash
# AFT-local on the characters of a text, such as Tiny Shakespeare: examples/characters.sh TEXT RUN_FOLDER [flags]
set -euo pipefail
text=${1:?usage: characters.sh TEXT RUN_FOLDER} run=${2:?usage: characters.sh TEXT RUN_FOLDER}
python -m pretrain_aft --config "$(dirname "$0")/characters.yaml" --data-path "$text" --save "$run" "${@:3}"
megalite generate "$run" --prompt "" --temperature 0.8
