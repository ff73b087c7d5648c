#include "cli/inquiry/export.h"

#include <errno.h>
#include <string.h>

#include "cli/print.h"

static int export_write(const struct export_format *format, const struct selection *selection,
                        const char *path)
{
    if (!selection->count) {
        print_error("%s", selection_empty_text(selection));
        return EXIT_FAILED;
    }
    for (size_t i = 0; i < selection->count; i++) {
        const struct barrier_info *info = &selection->infos[i];
        struct string silent = remote_silent_text(info->remote);
        if (*silent.text)
            print_error("%s/%s: %s", info->barrier->job, info->barrier->name, silent.text);
    }
    if (strcmp(path, "-") == 0) {
        format->write(stdout, selection);
        return EXIT_OK;
    }
    FILE *out = fopen(path, "we");
    if (out)
        format->write(out, selection);
    bool has_failed = !out || ferror(out);
    if ((out && fclose(out) != 0) || has_failed) {
        print_error("cannot write %s: %s; choose another file with -o", path, strerror(errno));
        return EXIT_FAILED;
    }
    print_line(COLOUR_NONE, "Wrote %s, with %zu barrier%s. %s", path, selection->count,
               selection->count == 1 ? "" : "s", format->how_to_open);
    return EXIT_OK;
}

int export_main(const struct export_format *format, int argc, char **argv)
{
    static const struct option options[] = {
        { "output", required_argument, NULL, 'o' },
        SELECTION_OPTIONS,
        { 0 },
    };
    struct selection selection = { .history = UINT32_MAX };
    const char *path = format->usual_path;
    for (int option; (option = command_option(argc, argv, ":ho:", options)) != -1;) {
        if (option == 'o')
            path = optarg;
        selection_option(&selection, option);
    }
    int status = selection_load(&selection, argc, argv);
    if (status == EXIT_OK)
        status = export_write(format, &selection, path);
    selection_free(&selection);
    return status;
}

struct span lateness_wait_span(const struct lateness *generations, const Muster__History *history,
                               size_t row, size_t rank)
{
    const Muster__Track *track = history->tracks[rank];
    uint64_t trusted_ns = generations->timings.time_ns[row * generations->timings.ranks + rank];
    uint64_t last_ns = generations->row[row].last_ns;
    if (!track->stamps[row])
        return (struct span){ 0 };
    last_ns = last_ns ? last_ns : track->times_ns[row];
    return (struct span){ trusted_ns ? trusted_ns : last_ns, last_ns };
}
