#include "cli/mps.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/print.h"
#include "cli/process.h"

bool mps_may_be_on(void)
{
    /* The daemon's socket in its default folder. A folder we may not look into counts too. */
    return getenv("CUDA_MPS_PIPE_DIRECTORY") || access("/tmp/nvidia-mps/control", F_OK) == 0 ||
           errno == EACCES;
}

static int mps_control(const struct mps *mps, const char *option, const char *input,
                       char output[PRINT_LINE_SIZE])
{
    int status = child_capture((const char *[]){ MPS_CONTROL, option, NULL },
                               (const char *[]){ mps->pipe_is, mps->log_is, NULL }, input, output,
                               PRINT_LINE_SIZE);
    if (status < 0)
        snprintf(output, PRINT_LINE_SIZE, "%s", strerror(-status));
    first_line(output);
    return status;
}

int mps_start(struct mps *mps)
{
    char output[PRINT_LINE_SIZE];
    if (!temp_dir_create(mps->folder))
        return -EIO;
    snprintf(mps->pipe_is, sizeof mps->pipe_is, "CUDA_MPS_PIPE_DIRECTORY=%s/pipe", mps->folder);
    snprintf(mps->log_is, sizeof mps->log_is, "CUDA_MPS_LOG_DIRECTORY=%s/log", mps->folder);
    mkdir(strchr(mps->pipe_is, '=') + 1, 0700);
    mkdir(strchr(mps->log_is, '=') + 1, 0700);

    int status = mps_control(mps, "-d", "", output);
    if (status == 0)
        return 0;
    if (status != -ENOENT) {
        print_error("cannot start MPS: %s", output);
        mps_control(mps, NULL, "quit\n", output); /* In case it came up halfway. */
    }
    temp_dir_remove(mps->folder);
    return status == -ENOENT ? -ENOENT : -EIO;
}

void mps_stop(const struct mps *mps)
{
    char output[PRINT_LINE_SIZE];
    if (mps_control(mps, NULL, "quit\n", output) == 0)
        temp_dir_remove(mps->folder);
    else /* The folder stays, since it is the only way to reach that MPS. */
        print_error("cannot stop MPS: %s; try 'echo quit | %s " MPS_CONTROL "'", output,
                    mps->pipe_is);
}
