/* Lets Muster watch the collectives of another library, so that `muster why` can say who is missing
 * at one. The adapters for NCCL, MPI and PyTorch use these calls, and so can one of your own.
 *
 * Watching only records. No call here waits for another rank or breaks the job. Every call that
 * returns nothing or a number does nothing if the process is not watched, or its group is NULL. */
#ifndef MUSTER_COLLECTIVES_H
#define MUSTER_COLLECTIVES_H

#include <muster.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Starts to watch this process, as one rank of its job. With -1 and 0, the launcher gives rank and
 * ranks, and without a launcher that is MUSTER_E_INVALID. A later call changes nothing, and gives
 * MUSTER_E_MISMATCH if it names another rank or size. Any other error lasts: the process stays
 * unwatched. It waits up to two seconds for the daemon. A forked child starts unwatched. */
muster_code muster_collectives_watch(int32_t rank, int32_t ranks);

/* Says what cannot be watched, and why. `muster exec` and `muster why` show it. */
void muster_collectives_notice(const char *text);

/* Says that this rank is failing, such as by an exception. Only the first reason is kept. */
void muster_collectives_fail(const char *reason);

/* A communicator or a process group. */
typedef struct muster_group muster_group;

/* `id` must be the same in all members, and differ between the job's groups. `name` is for people.
 * `members` has `size` of the job's ranks, or is NULL if they are unknown. Returns NULL if the
 * group is not watched, as when 64 others are open. */
muster_group *muster_group_open(uint64_t id, const char *name, int32_t size,
                                const int32_t *members);

void muster_group_rename(muster_group *group, const char *name);

/* The group must not be used afterwards. What it has recorded stays until its place is needed. */
void muster_group_close(muster_group *group);

enum muster_collective_flag {
    MUSTER_COLLECTIVE_IS_ENQUEUED = 1, /* muster_collective_start() will follow. */
    MUSTER_COLLECTIVE_HAS_NO_END = 2   /* muster_collective_leave() will not follow. */
};

/* The rank calls the group's next collective, whose number is returned. All members must give the
 * same label, such as "all_reduce float32", and the same count. So leave out what may differ.
 * `file` may be NULL, and its address must always stand for the same text. Calls for one group must
 * not overlap. */
uint64_t muster_collective_enter(muster_group *group, const char *label, uint64_t count,
                                 unsigned flags, const char *file, int line);

/* The GPU has got to that collective, and that collective has finished here. Either holds for all
 * earlier ones too. Any thread. */
void muster_collective_start(muster_group *group, uint64_t number);
void muster_collective_leave(muster_group *group, uint64_t number);

/* A send, a receive, or a wait for one. It is no collective, and only the newest is shown. `peer`
 * is a rank of the job, or -1. Call both, also for a transfer that does not block. Any thread. */
void muster_transfer_begin(const char *label, int32_t peer, const char *file, int line);
void muster_transfer_end(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
