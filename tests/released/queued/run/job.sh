#!/bin/bash

# Written by hpcdl: 1 node, 2 ranks, all their cores, 00:05:00.
export HPCDL_DEADLINE=$(($(date +%s) + 300))
RUN_DIR=/project/tiny/run
PYTHON=/project/old-venv/bin/python3
mkdir -p "$RUN_DIR/logs" && exec >>"$RUN_DIR/logs/job.log" 2>&1

# Set-up
fail() { echo "set-up failed on $HOSTNAME: $1" | tee "$RUN_DIR/logs/setup-failed.txt"; exit 1; }
cd /project/tiny || fail "the working folder is missing"
[[ -x $PYTHON ]] || fail "$PYTHON is missing; install hpcdl where the nodes can see it"
export PATH="$PATH:${PYTHON%/*}"

# Each rank is pinned to cores of its own, and has no more threads than cores.
export OMP_NUM_THREADS=$((($(getconf _NPROCESSORS_ONLN) + 1) / 2))
export KMP_AFFINITY=granularity=fine,compact,1,0

# `run` writes the hostfile from the allocation, a line a rank.
NP=2
HOSTFILE="$RUN_DIR/x${NP}.hosts"

"$PYTHON" -m hpcdl run --job --run-dir "$RUN_DIR" --write-hosts "$HOSTFILE" \
    --scheduler local --engine torch --nodes 1 --ranks-per-node 2 --cores 0 --gpus 0 \
    --requeue \
    --grace 5.0 \
    --signal USR2 \
    --stall-timeout 60.0 \
    --before /project/tiny/before.sh \
    --env 'WORD=two words' \
    -- sh -c $'echo "$WORD $RANK of $WORLD_SIZE"; [ "$HPCDL_ATTEMPT" = 2 ] || exit 75' &

# A trap runs only while the shell waits, and ends that wait early.
supervisor=$!
trap 'kill -USR1 "$supervisor" 2>/dev/null' USR1
trap 'kill -USR2 "$supervisor" 2>/dev/null' USR2
trap 'kill -TERM "$supervisor" 2>/dev/null' TERM INT
while kill -0 "$supervisor" 2>/dev/null; do wait "$supervisor"; done
wait "$supervisor"
status=$?

if ((status == 75)); then  # stopped with a snapshot: back in the queue
    exec bash "$RUN_DIR/job.sh"
fi
exit "$status"
