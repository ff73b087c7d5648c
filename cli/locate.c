#include "cli/locate.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/print.h"
#include "cli/process.h"

bool program_find(const char *built, char path[PATH_MAX])
{
    char folder[PATH_MAX];
    if (!realpath("/proc/self/exe", folder))
        return false;
    *strrchr(folder, '/') = '\0';
    const char *name = strrchr(built, '/') + 1;
    const char *const places[][2] = {
        { "..", built }, { ".", name }, { BIN_TO_LIBEXEC, name }, { BIN_TO_SBIN, name }
    };
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        const char *start = places[i][0][0] == '/' ? "" : folder;
        snprintf(path, PATH_MAX, "%s/%s/%s", start, places[i][0], places[i][1]);
        if (access(path, X_OK) == 0)
            return true;
    }
    return false;
}

bool program_require(const char *built, char path[PATH_MAX])
{
    if (program_find(built, path))
        return true;
    print_error("cannot find %s near this program; build or install all of Muster",
                strrchr(built, '/') + 1);
    return false;
}

int worker_count_cards(const char *built, char path[PATH_MAX])
{
    if (!program_find(built, path))
        return -1;
    char output[64];
    if (child_capture((const char *[]){ path, "--cards", NULL }, NULL, "", output, sizeof output))
        return -1;
    char *end;
    long cards = strtol(output, &end, 10);
    return end == output || cards < 0 || cards > INT_MAX ? -1 : (int)cards;
}
