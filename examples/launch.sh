#!/usr/bin/env bash
# torchrun, set up for jobs that get pre-empted: examples/launch.sh --nproc_per_node=8 pretrain_msa.py --save RUN
# It restarts a job that fails, forwards SIGUSR1, and gives the ranks 10 minutes to save, not 30 seconds.
set -euo pipefail
options=(--max-restarts "${MAX_RESTARTS:-3}")
known=$(torchrun --help)  # older versions lack these two
if [[ $known == *--signals-to-handle* ]]; then options+=(--signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1); fi
if [[ $known == *--shutdown-timeout* ]]; then options+=(--shutdown-timeout 600); fi
exec torchrun "${options[@]}" "$@"
