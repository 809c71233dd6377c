#!/usr/bin/env bash
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs a training command, and puts the job back in the queue whenever it has saved because its time was up:
#
#   sbatch examples/requeue.sbatch torchrun --nproc_per_node 8 train.py
#
# swarmpulse.join() and TimeoutTerminateCallback read the job's end from SLURM_JOB_END_TIME.

# torchrun exits with 1 whatever its workers' code was, so the real one comes through a file.
SWARMPULSE_EXIT_FILE=$(mktemp)
export SWARMPULSE_EXIT_FILE

"$@"
code=$?
if [ "$code" -ne 0 ] && [ -s "$SWARMPULSE_EXIT_FILE" ]; then
    code=$(cat "$SWARMPULSE_EXIT_FILE")
fi
rm -f "$SWARMPULSE_EXIT_FILE"

if [ "$code" -eq 124 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
