/* Processes that ranks start and leave behind. */
#ifndef CLI_STRAYS_H
#define CLI_STRAYS_H

#include <stdbool.h>
#include <sys/types.h>

struct orphans {
    pid_t earlier_children[8]; /* Children from before the ranks, such as a private daemon. */
    size_t earlier_count;
};

/* From now on, orphans among this process's descendants become its children. */
void orphans_adopt(struct orphans *orphans);

/* Stops adopting. With may_kill, first ends all that were adopted. */
void orphans_finish(const struct orphans *orphans, bool may_kill);

#endif
