#!/usr/bin/env bash
# One run on four layouts, drawn in one picture: examples/four_layouts.sh FOLDER [training flags]
set -euo pipefail
folder=${1:?usage: four_layouts.sh FOLDER [training flags]}
shift
flags=(--fp32 --msa-shuffle --global-batch-size 4 --max-tokens 1024 --train-iters 150 --log-interval 2 "$@")
train() { torchrun --standalone --nproc_per_node="$2" -m pretrain_msa "${flags[@]}" --save "$folder/$1" "${@:3}"; }

train one-process 1
train tensor-2 2 --tensor-model-parallel-size 2 --micro-batch-size 4
train pipeline-3 3 --pipeline-model-parallel-size 3 --recompute-activations
train 2x2x2 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --use-distributed-optimizer
megalite report "$folder"/{one-process,tensor-2,pipeline-3,2x2x2} --metrics "lm loss" "grad norm" \
  --output "$folder/layouts.png"
