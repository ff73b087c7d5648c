#!/bin/sh
# Stands in for nvidia-cuda-mps-control and for the GPU workers, by the name it is called by. It
# notes each call in $MOCK/calls. Files in $MOCK steer it: see tests/cli/test_cli_workers.py.
name=${0##*/}
pipe=${CUDA_MPS_PIPE_DIRECTORY:-}
if [ -n "${MUSTER_BENCH_MPI:-}" ]; then
    MUSTER_RANK=$OMPI_COMM_WORLD_RANK MUSTER_RANKS=$OMPI_COMM_WORLD_SIZE
fi

note() {
    echo "$*" >>"$MOCK/calls"
}

if [ "$name" = nvidia-cuda-mps-control ]; then
    [ -d "$pipe" ] && [ -d "$CUDA_MPS_LOG_DIRECTORY" ] || exit 9
    order=${1:-$(cat)}
    note "mps $order"
    [ ! -e "$MOCK/mps-fails" ] || { echo "no licence to share" && exit 1; }
    if [ "$order" = -d ]; then touch "$pipe/control"; else rm "$pipe/control"; fi
    exit
fi

if [ "$1" = --cards ]; then
    [ ! -e "$MOCK/$name-does-not-load" ] || exit 127
    exec cat "$MOCK/cards"
fi

case $name in muster-demo-*)
    [ "$MUSTER_RANK" != 0 ] || note "$name $1"
    exec "${0%/*}/muster-demo-host" "$@"
    ;;
esac

if [ "$MUSTER_RANK" = 0 ]; then
    mps=$([ -n "$pipe" ] && [ -e "$pipe/control" ] && echo " mps")
    share=${CUDA_MPS_ACTIVE_THREAD_PERCENTAGE:+ $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE%}
    note "${name#muster-bench-} $MUSTER_RANKS $4$mps$share${MUSTER_BENCH_MPI:+ mpi}"
fi
[ ! -e "$MOCK/$name-cannot-run" ] || { echo "the card is too old" >&2 && exit 77; }
[ ! -e "$MOCK/rank-$MUSTER_RANK-fails" ] || { echo "out of luck" >&2 && exit 1; }
[ ! -e "$MOCK/rank-$MUSTER_RANK-dies" ] || kill -9 $$
[ ! -e "$MOCK/rank-$MUSTER_RANK-lingers" ] || sleep 2 # mpirun kills after 1 s.
if [ -e "$MOCK/hold" ]; then
    note held
    while [ -e "$MOCK/hold" ]; do sleep 0.02; done
    note released
fi
[ "$MUSTER_RANK" != 0 ] || cat "$MOCK/output"
