#!/usr/bin/env bash
# Where in the cell does a protein go? ESM-2, fine-tuned with LAMB on DeepLoc:
#   examples/finetune_deeploc.sh DATA_FOLDER RUN_FOLDER [training flags]
# DATA_FOLDER holds train.csv and test.csv, plain or compressed, with the columns id, sequence and location.
# Sorting signals lie at a protein's two ends, so a long one is cut in the middle.
set -euo pipefail
data=${1:?usage: finetune_deeploc.sh DATA_FOLDER RUN_FOLDER} run=${2:?usage: finetune_deeploc.sh DATA_FOLDER RUN_FOLDER}
exec python -m finetune_classifier --pretrained facebook/esm2_t6_8M_UR50D --save "$run" \
  --train-data-path "$data"/train.csv* --test-data-path "$data"/test.csv* --label-column location \
  --seq-length 512 --keep-ends --frozen-layers 4 --optimizer lamb --lr 3e-3 \
  --global-batch-size 16 --micro-batch-size 8 --epochs 4 --select-by accuracy --keep-checkpoints 1 "${@:3}"
