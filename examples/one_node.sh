#!/usr/bin/env bash
# The paper's MSA Transformer on the 8 GPUs of one node: examples/one_node.sh DATA RUN_FOLDER [training flags]
set -euo pipefail
exec "$(dirname "$0")/launch.sh" --standalone --nproc_per_node="${GPUS:-8}" -m pretrain_msa \
  --data-path "${1:?usage: one_node.sh DATA RUN_FOLDER}" --save "${2:?usage: one_node.sh DATA RUN_FOLDER}" \
  --config "$(dirname "$0")/large_msa.yaml" "${@:3}"
