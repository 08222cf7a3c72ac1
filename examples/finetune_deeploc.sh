#!/usr/bin/env bash
# Where in the cell does a protein go? ESM-2, fine-tuned with LAMB on DeepLoc:
#   examples/finetune_deeploc.sh DATA_FOLDER RUN_FOLDER [training flags]
# DATA_FOLDER holds train.csv and test.csv, plain or compressed, with the columns id, sequence and location.
set -euo pipefail
data=${1:?usage: finetune_deeploc.sh DATA_FOLDER RUN_FOLDER} run=${2:?usage: finetune_deeploc.sh DATA_FOLDER RUN_FOLDER}
exec python -m finetune_classifier --config "$(dirname "$0")/finetune_deeploc.yaml" --save "$run" \
  --train-data-path "$data"/train.csv* --test-data-path "$data"/test.csv* "${@:3}"
