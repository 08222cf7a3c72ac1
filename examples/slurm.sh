#!/usr/bin/env bash
# many_nodes.sh under Slurm. From the checkout: sbatch examples/slurm.sh DATA RUN_FOLDER [training flags]
# Ten minutes before the time limit, the ranks save and the job goes back into the queue, until the run is complete.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --time=24:00:00
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
set -u
run=${2:?usage: slurm.sh DATA RUN_FOLDER}
NODES=$SLURM_JOB_NUM_NODES FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export NODES FIRST_NODE

signalled=0
trap 'signalled=1; kill -USR1 "$step"' USR1
srun examples/many_nodes.sh "$@" &
step=$!
while :; do  # a signal ends a wait early
  wait "$step"
  status=$?
  kill -0 "$step" 2>/dev/null || break
done

if [[ -e $run/finished.txt ]]; then
  exit 0
elif ((signalled || status == 0)); then  # 0 is a stop by --exit-interval or --exit-duration-in-mins
  scontrol requeue "$SLURM_JOB_ID"
else
  exit "$status"
fi
