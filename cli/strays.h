/* Processes that ranks start and leave behind. */
#ifndef CLI_STRAYS_H
#define CLI_STRAYS_H

#include <stdbool.h>
#include <sys/types.h>

struct strays {
    pid_t others[8]; /* Children from before the ranks, such as a private daemon. */
    size_t other_count;
};

/* From now on, orphans among this process's descendants become its children. */
void strays_adopt(struct strays *strays);

/* Stops adopting. With may_kill, first ends all that were adopted. */
void strays_finish(const struct strays *strays, bool may_kill);

#endif
