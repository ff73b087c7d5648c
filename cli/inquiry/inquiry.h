/* Finds the barriers that a command is about: in the daemon, in incident files, or in both. */
#ifndef CLI_INQUIRY_INQUIRY_H
#define CLI_INQUIRY_INQUIRY_H

#include "cli/ask.h"
#include "cli/command.h"
#include "cli/inquiry/incidents.h"
#include "cli/inquiry/record.h"

#define SELECTION_OPTIONS                                                                          \
    { "name", required_argument, NULL, 'N' }, { "incident", required_argument, NULL, 'I' },        \
        { "state-dir", required_argument, NULL, 'D' }, { "socket", required_argument, NULL, 'S' }, \
        COMMAND_HELP_OPTION

#define SELECTION_HELP                                                                             \
    "  --name NAME      only the barrier of this name\n"                                           \
    "  --incident FILE  read this incident file, and ask no daemon; repeat for more hosts\n"       \
    "  --state-dir DIR  look for incident files in this state folder\n"                            \
    "  --socket PATH    ask the daemon there\n"

/* Starts zeroed. */
struct selection {
    const char *job, *name, *state_dir, *socket;
    const char **files; /* Of --incident. */
    size_t file_count;
    uint32_t history; /* As in a Status. */

    struct barrier_info *infos; /* By job and name. */
    size_t count;

    struct response response;
    struct incidents incidents;
    struct remote_fetcher fetcher;
};

/* Takes the option if it is one of SELECTION_OPTIONS. */
void selection_option(struct selection *selection, int option);

/* Takes the job from the words after the options. Chooses the jobs that are open, or else the one
 * that ended last. Returns EXIT_OK, or another status having said why. The caller always ends
 * with selection_free(). */
int selection_load(struct selection *selection, int argc, char **argv);
void selection_free(struct selection *selection);

/* Whether the ranks that never joined a barrier were in another of the same name meanwhile, which
 * only their family kept apart. */
bool selection_has_split_job(const struct selection *selection, const Muster__Barrier *barrier);

/* "No barrier is open, ..." for when none was chosen. It lasts until the next call. */
const char *selection_empty_text(const struct selection *selection);

#endif
