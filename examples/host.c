/* The smallest host program. Run it with: muster run -n 4 -- ./host */
#include <inttypes.h>
#include <muster.h>
#include <stdio.h>

int main(void)
{
    muster_barrier *barrier;
    muster_result result;
    char stamp[MUSTER_STAMP_TEXT_SIZE];

    muster_code code = muster_open(NULL, &barrier); /* Rank, size and job come from the launcher. */
    for (int step = 0; step < 3 && code == MUSTER_OK; step++) {
        code = muster_wait(barrier, "step", &result);
        if (code == MUSTER_OK)
            printf("generation %" PRIu64 " was released at %s\n", result.generation,
                   muster_stamp_text(result.release, stamp));
    }
    if (code != MUSTER_OK)
        fprintf(stderr, "%s\n", muster_last_error());
    muster_close(barrier);
    return code != MUSTER_OK;
}
