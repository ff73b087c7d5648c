/* For LD_PRELOAD: gives host waits the fault that $FAULT names. */
#include <dlfcn.h>
#include <muster.h>
#include <stdlib.h>
#include <string.h>

muster_code muster_wait_at(muster_barrier *barrier, const char *label, muster_result *result,
                           const char *file, int line)
{
    const char *fault = getenv("FAULT");
    if (!fault || strcmp(fault, "early") == 0)
        return MUSTER_OK;
    __typeof__(muster_wait_at) *real = dlsym(RTLD_NEXT, "muster_wait_at");
    muster_code code = real(barrier, label, result, file, line);
    if (strcmp(fault, "release") == 0)
        result->release = result->arrival;
    else
        result->generation++;
    return code;
}
