#!/usr/bin/env bash
# The 1B MSA Transformer on several nodes. Run this on each, with RANK_OF_NODE from 0 and folders that all can see:
#   NODES=4 RANK_OF_NODE=0 FIRST_NODE=hostname examples/many_nodes.sh DATA RUN_FOLDER [training flags]
set -euo pipefail
exec "$(dirname "$0")/launch.sh" --nnodes="${NODES:?}" --node-rank="${RANK_OF_NODE:-${SLURM_NODEID:?set RANK_OF_NODE}}" \
  --master-addr="${FIRST_NODE:?}" --master-port="${PORT:-29500}" --nproc_per_node="${GPUS:-8}" -m pretrain_msa \
  --data-path "${1:?usage: many_nodes.sh DATA RUN_FOLDER}" --save "${2:?usage: many_nodes.sh DATA RUN_FOLDER}" \
  --config "$(dirname "$0")/large_msa.yaml" --preset 1b "${@:3}"
