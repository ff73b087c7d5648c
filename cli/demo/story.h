/* What `muster demo` and its ranks agree on. In each act the ranks take a few steps together, and
 * one of them stalls before STORY_STALL_STEP until it gets STORY_GO_ON or is killed. */
#ifndef CLI_DEMO_STORY_H
#define CLI_DEMO_STORY_H

#include <signal.h>

#define STORY_RANKS 4
#define STORY_STEPS 4
#define STORY_STALL_STEP 3
#define STORY_GO_ON SIGUSR1

#endif
