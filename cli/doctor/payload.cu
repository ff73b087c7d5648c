#include "cli/doctor/payload.h"

#include <stdlib.h>
#include <string.h>

#include "cli/doctor/trial.h"

/* In host memory, which every card can reach in every mode. */
struct board {
    int word[TRIAL_RANKS_MAX];
    int stale_rank[TRIAL_RANKS_MAX];
};

struct payload {
    int ranks;
    int card[TRIAL_RANKS_MAX];
    cudaStream_t stream[TRIAL_RANKS_MAX];
    board *shared;
};

static __global__ void word_write(board *shared, int rank, int round)
{
    shared->word[rank] = round;
}

static __global__ void words_check(board *shared, int rank, int ranks, int round)
{
    int stale_rank = -1;
    for (int other = 0; other < ranks; other++)
        if (shared->word[other] != round)
            stale_rank = other;
    shared->stale_rank[rank] = stale_rank;
}

static const char *text_of(cudaError_t error)
{
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

/* Loads the kernels now. Later that would wait for a peer that is spinning. */
static cudaError_t rank_prepare(int card, cudaStream_t *stream)
{
    cudaFuncAttributes unused;
    cudaError_t error = cudaSetDevice(card);
    if (error == cudaSuccess)
        error = cudaFuncGetAttributes(&unused, (const void *)word_write);
    if (error == cudaSuccess)
        error = cudaFuncGetAttributes(&unused, (const void *)words_check);
    return error == cudaSuccess ? cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking) : error;
}

const char *payload_open(const int *cards, int ranks, payload **out)
{
    payload *made = *out = (payload *)calloc(1, sizeof(payload));
    if (!made)
        return "out of memory";
    for (; made->ranks < ranks; made->ranks++) {
        made->card[made->ranks] = cards[made->ranks];
        if (const char *error =
                text_of(rank_prepare(cards[made->ranks], &made->stream[made->ranks])))
            return error;
    }
    cudaError_t error = cudaHostAlloc((void **)&made->shared, sizeof(board),
                                      cudaHostAllocMapped | cudaHostAllocPortable);
    if (error == cudaSuccess)
        memset(made->shared, 0, sizeof(board));
    return text_of(error);
}

/* Streams and memory go with the process. After a failure, freeing them could hang. */
void payload_close(payload *own)
{
    free(own);
}

void *payload_stream(const payload *own, int rank)
{
    return own->stream[rank];
}

const char *payload_write(const payload *own, int rank, int round)
{
    if (const char *error = text_of(cudaSetDevice(own->card[rank])))
        return error;
    word_write<<<1, 1, 0, own->stream[rank]>>>(own->shared, rank, round);
    return text_of(cudaGetLastError());
}

const char *payload_check(const payload *own, int rank, int round, int *stale_rank)
{
    words_check<<<1, 1, 0, own->stream[rank]>>>(own->shared, rank, own->ranks, round);
    cudaError_t error = cudaGetLastError();
    if (error == cudaSuccess)
        error = cudaStreamSynchronize(own->stream[rank]);
    *stale_rank = own->shared->stale_rank[rank];
    return text_of(error);
}
