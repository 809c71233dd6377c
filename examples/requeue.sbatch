#!/usr/bin/env bash
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
#
# Runs a training command, and puts the job back in the queue whenever it has saved because its time was up:
#
#   sbatch examples/requeue.sbatch torchrun --nproc_per_node 8 train.py

# The last task of an array has the array's own ID, which would name all its tasks.
job=${SLURM_JOB_ID:-}
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    job=${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}
fi

# swarmpulse.join() and TimeoutTerminateCallback read the job's end from this variable. SLURM sets it from 23.02 on.
if [ -z "${SLURM_JOB_END_TIME:-}" ]; then
    end=$(SLURM_TIME_FORMAT=standard squeue --noheader --jobs "$job" --format %e 2>/dev/null)
    if [ -n "$end" ] && SLURM_JOB_END_TIME=$(date --date "$end" +%s 2>/dev/null); then
        export SLURM_JOB_END_TIME
    else
        echo "The job's end time is unknown, so only SLURM's warning signal makes training save in time." >&2
    fi
fi

# torchrun exits with 1 whatever its workers' code was, so the real one comes through a file.
SWARMPULSE_EXIT_FILE=$(mktemp)
export SWARMPULSE_EXIT_FILE

# Sends a signal to the topmost processes that handle it, and fails if there are none. It would kill a wrapper, torchrun,
# and training itself before it has begun or while it saves at its end. A shell may handle one only to clean up and die.
pass_on() {
    local signal=$1 pid=$2 handled child result=1
    handled=$(awk '/^SigCgt/ { print $2 }' "/proc/$pid/status" 2>/dev/null)
    case $(readlink "/proc/$pid/exe") in */sh | */bash | */dash | */zsh) handled=0 ;; esac
    if (((0x${handled:-0} >> ($(kill -l "$signal") - 1)) & 1)); then
        kill -s "$signal" "$pid"
        return
    fi
    for child in $(cat /proc/"$pid"/task/*/children 2>/dev/null); do
        pass_on "$signal" "$child" && result=0
    done
    return $result
}

# bash runs a trap only between commands, so this one runs in the background. Each signal ends the wait early.
warning=
trap 'warning=due' USR1
"$@" <&0 &
command=$!
trap 'pass_on TERM "$command" || kill "$command"' TERM
while kill -0 "$command" 2>/dev/null; do
    if [ -z "$warning" ]; then
        wait "$command"
    elif pass_on USR1 "$command"; then
        warning=
    else
        sleep 1
    fi
done
wait "$command"
code=$?

if [ "$code" -ne 0 ] && [ -s "$SWARMPULSE_EXIT_FILE" ]; then
    code=$(cat "$SWARMPULSE_EXIT_FILE")
fi
rm -f "$SWARMPULSE_EXIT_FILE"

if [ "$code" -eq 124 ]; then
    scontrol requeue "$job"
fi
exit "$code"
