/* Puts a chain into plain lines. */
#ifndef CLI_INQUIRY_EXPLANATION_H
#define CLI_INQUIRY_EXPLANATION_H

#include "cli/inquiry/blockage.h"

/* An array of strings, which the caller owns. The first says what is wrong. Unless it lists_all,
 * many ranks in one state fold into one line. */
json_t *explanation_lines(const struct chain *chain, bool lists_all);

#endif
