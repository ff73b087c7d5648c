/* The host worker of `muster doctor`. Its only test is "mode host": see protocol.h. */
#include <string.h>
#include <unistd.h>

#include "cli/workers/doctor.h"

int main(int argc, char **argv)
{
    if (argc != 3 || strcmp(argv[1], "mode") != 0 || strcmp(argv[2], "host") != 0)
        return test_usage();
    alarm(TEST_TIMEOUT_S);

    struct ranks ranks = { .count = 4 };
    muster_options options = test_options();
    options.ranks = ranks.count;
    options.mode = MUSTER_MODE_HOST;
    muster_code code = MUSTER_OK;
    for (options.rank = 0; code == MUSTER_OK && options.rank < ranks.count; options.rank++)
        code = muster_open(&options, &ranks.barrier[options.rank]);
    for (int rank = 0; code == MUSTER_OK && rank < ranks.count; rank++)
        code = muster_check(ranks.barrier[rank]);
    int status = code == MUSTER_OK ? rounds_test(&ranks) : test_error(code);
    ranks_close(&ranks);
    return status;
}
