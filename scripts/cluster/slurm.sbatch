#!/bin/bash
# Runs one orchestrator command on a Ray that spans the allocation, and resumes it after a requeue.
#
#   sbatch --nodes=4 --gpus-per-node=2 --time=4:00:00 scripts/cluster/slurm.sbatch +exp=cifar ...
#
# Submit it from a shell that has `orchestrator` and `ray` on its PATH. See docs/reference/cluster.md.
#
#SBATCH --job-name=orchestrator
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

# The job's id survives a requeue, so a folder named after it holds exactly this job's run.
output_dir=${OUTPUT_ROOT:-$PWD/outputs}/slurm-$SLURM_JOB_ID
restarts=${SLURM_RESTART_COUNT:-0}
# One task of an array has the array's own id, by which scancel and scontrol mean all its tasks.
this_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}

fail() {
    echo "error: $2" >&2
    exit "$1"
}

choose_command() {
    local word runs where="output_dir='${output_dir//\'/\\\'}'"
    local own=() kept=()
    # What follows `--` is the user's command.
    while (($#)) && [[ $1 != -- ]]; do
        word=$1
        case ${word#"${word%%[!+]*}"} in
        output_dir=* | cluster.address=*) fail 2 "this script sets ${word%%=*}. Leave it out." ;;
        launcher=slurm | --queue) fail 2 "$word submits jobs itself. Run it without this script." ;;
        --json | --trust-code) kept+=("$word") ;;
        esac
        own+=("$word")
        shift
    done
    runs=$(orchestrator runs "$where" --json)
    if [[ $runs == "[]" ]]; then
        command=("${own[@]}" "$where" "$@")
    elif ((restarts)); then
        command=(resume last "$where" "${kept[@]}")
    else
        fail 2 "$output_dir holds a run of an earlier job with this id. Set another OUTPUT_ROOT."
    fi
}

# Succeeds once the Ray that process $1 starts is up.
came_up() {
    until grep -qs "Ray runtime started" "$2"; do
        if ! kill -0 "$1" 2>/dev/null || ((SECONDS > deadline)); then
            cat "$2" >&2
            return 1
        fi
        sleep 0.5
    done
}

start_head() {
    local python host port user_base
    python=$(dirname "$(command -v ray)")/python
    [[ -x $python ]] || python=python3
    host=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    host=$("$python" -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$host")
    # Debian and Ubuntu resolve a machine's own name to this, which no other machine reaches.
    [[ $host != 127.0.1.1 ]] || read -r host _ < <(hostname -I)
    port=$("$python" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
    user_base=$("$python" -c 'import site; print(site.getuserbase())')
    # Without this file in its home, a head calls the cloud metadata address.
    echo '{}' >"$scratch/ray_bootstrap_config.yaml"
    HOME=$scratch PYTHONUSERBASE=$user_base ray start --head --block "${any_ports[@]}" \
        --node-ip-address="$host" --port="$port" \
        --num-cpus=0 --num-gpus=0 --object-store-memory=100000000 --temp-dir="$scratch/r" \
        --include-dashboard=false --disable-usage-stats >"$scratch/head.log" 2>&1 &
    head=$!
    came_up "$head" "$scratch/head.log" || fail 1 "Ray's head did not start."
    export RAY_ADDRESS=$host:$port
}

# Runs on each node. Ray counts the GPUs in CUDA_VISIBLE_DEVICES.
be_a_node() {
    # Ray opens its own folder to all, so that lies in a closed one.
    folder=$(mktemp -d /tmp/ray-XXXXXX)
    trap 'rm -rf "$folder"' EXIT
    trap : TERM
    ray start --block --address="$RAY_ADDRESS" --num-cpus="$SLURM_CPUS_ON_NODE" \
        --object-store-memory=536870912 --temp-dir="$folder/r" "$@"
}

start_nodes() {
    local node up=0
    local -A steps
    # srun would take these for requests of its own. Without them, a step has all its node's GPUs.
    unset SLURM_GPUS SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_NODE
    # A step for each, since a step ends as a whole when one of its nodes fails.
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        srun --nodes=1 --ntasks=1 --nodelist="$node" --whole --overlap --export=ALL \
            bash -c "$(declare -f be_a_node)"'; be_a_node "$@"' ray-node "${any_ports[@]}" \
            >"$scratch/node-$node.log" 2>&1 &
        steps[$node]=$!
    done
    for node in "${!steps[@]}"; do
        if came_up "${steps[$node]}" "$scratch/node-$node.log"; then
            up=$((up + 1))
        else
            echo "Ray did not start on $node. The job goes on without it." >&2
        fi
    done
    ((up)) || fail 1 "Ray started on no node."
}

stop_ray() {
    trap - EXIT
    # Reaches this job's steps and not this script. Ending srun would leave them no time to tidy.
    scancel --signal=TERM "$this_job" || true
    [[ -z $head ]] || kill -TERM "$head" 2>/dev/null || true
    deadline=$((SECONDS + 30))
    while [[ $(jobs -pr) ]] && ((SECONDS < deadline)); do sleep 0.2; done
    rm -rf "$scratch"
}

stop_driver() {
    [[ $driver ]] || fail 143 "the job was ended before Ray was up."
    kill -TERM "$driver" 2>/dev/null || true
}

out_of_time=0 driver='' head=''
trap 'out_of_time=1; stop_driver' USR1
# A pre-emption, after which Slurm requeues by itself, or scancel.
trap stop_driver TERM
choose_command "$@"

# Only ever in the environment, so it is in no file and on no command line.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token PYTHONUNBUFFERED=1
unset RAY_ADDRESS RAY_AUTH_TOKEN_PATH
any_ports=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
# Short, since Ray's sockets go inside.
scratch=$(mktemp -d /tmp/ray-XXXXXX)
trap stop_ray EXIT
deadline=$((SECONDS + 300))
start_head
start_nodes

orchestrator "${command[@]}" &
driver=$!
# A signal cuts `wait` short.
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
status=0
wait "$driver" || status=$?
stop_ray

if ((out_of_time && status != 0)); then
    ((restarts < ${MAX_REQUEUES:-20})) || fail "$status" "requeued $restarts times. See MAX_REQUEUES."
    scontrol requeue "$this_job"
fi
exit "$status"
