/* What `muster demo` and its ranks agree on. In each act the ranks take a few steps together, and
 * one of them stalls before DEMO_STALL_STEP until it gets DEMO_RESUME_SIGNAL or is killed. */
#ifndef CLI_DEMO_STORY_H
#define CLI_DEMO_STORY_H

#include <signal.h>

#define DEMO_RANKS 4
#define DEMO_STEPS 4
#define DEMO_STALL_STEP 3
#define DEMO_RESUME_SIGNAL SIGUSR1

#endif
