/* Puts a chain into plain lines. */
#ifndef CLI_INQUIRY_EXPLANATION_H
#define CLI_INQUIRY_EXPLANATION_H

#include "cli/inquiry/blockage.h"

/* An array of strings, which the caller owns. The first says what is wrong. Unless it lists_all,
 * many ranks in one state fold into one line. */
json_t *wait_graph_explain(const struct wait_graph *graph, bool lists_all);

#endif
