#!/usr/bin/env bash
# sbatch launch/slurm.sh RECIPE [key=value ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
# All of each node's memory. `safetune plan` says how much a node needs.
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Five minutes before the limit this script gets SIGUSR1.
# The ranks save, and the job is queued again to resume.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
# Ranks also talk over gloo, which listens where the node's own name resolves.
# If that is the loopback or a network that the nodes do not share, name the right interface:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

# A requeued job runs with the same arguments, and --fresh would move aside what it is to resume.
arguments=()
for word in "$@"; do
    [[ $word == --fresh && ${SLURM_RESTART_COUNT:-0} -gt 0 ]] || arguments+=("$word")
done

# Slurm starts the ranks itself, so that signals reach them. srun does not inherit --cpus-per-task.
# shellcheck disable=SC2016
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec safetune train "$@"' \
    rank "${arguments[@]}" &
step=$!

out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1
status=0
wait "$step" || status=$?
if $out_of_time; then  # the signal ended that wait, and the ranks are still saving
    status=0
    wait "$step" || status=$?
fi
# 138 is safetune's code after SIGUSR1. --kill-on-bad-exit may turn it into another.
if [[ $status -eq 138 ]] || { $out_of_time && [[ $status -ne 0 ]]; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
