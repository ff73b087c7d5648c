/* The checks that need no barrier and no GPU code. */
#ifndef CLI_DOCTOR_HOST_H
#define CLI_DOCTOR_HOST_H

#include "cli/doctor/findings.h"

/* Returns whether a daemon answers where clients look for one. */
bool check_daemon(struct findings *findings);

void check_limits(struct findings *findings);
void check_clock(struct findings *findings);

#endif
