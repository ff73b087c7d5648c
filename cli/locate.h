/* Finds Muster's other programs from where this one is, so a build or an install can be moved. */
#ifndef CLI_LOCATE_H
#define CLI_LOCATE_H

#include <limits.h>
#include <stdbool.h>

/* built is the program's path in the build folder, such as "daemon/musterd". */
bool program_find(const char *built, char path[PATH_MAX]);

/* As program_find(), but says so on stderr if the program is not there. */
bool program_require(const char *built, char path[PATH_MAX]);

/* Asks a worker how many cards it can use. Returns -1 if it is not there or does not load. */
int worker_count_cards(const char *built, char path[PATH_MAX]);

#endif
