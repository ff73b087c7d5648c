#include "client/range.h"

#include <stdio.h>

#include "client/launcher.h"
#include "proto/observe.h"
#include "proto/text.h"

#ifdef HAVE_NVTX
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) (void)(name)
#define nvtxRangePop() (void)0
#endif

muster_code range_is_wanted(bool *is_wanted)
{
    int32_t value = 0;
    muster_code code = launcher_number("MUSTER_NVTX", &value);
    *is_wanted = value != 0;
#ifndef HAVE_NVTX
    if (code == MUSTER_OK && *is_wanted)
        return error_set(MUSTER_E_UNSUPPORTED, "MUSTER_NVTX is set, but Muster was built without "
                                               "NVTX; unset it, or build with the CUDA toolkit");
#endif
    return code;
}

void range_push(const struct member *m, uint32_t site)
{
    struct segment_site found;
    char raw[LIMIT_NAME + LIMIT_LABEL + 16];
    char name[TEXT_ESCAPED_SIZE(sizeof raw)];
    bool has_label = observe_site(&m->segment, m->settings.rank, site, &found) && found.label[0];
    snprintf(raw, sizeof raw, "muster %s%s%s", m->settings.name, has_label ? ": " : "",
             has_label ? found.label : "");
    nvtxRangePushA(text_escape(raw, name, sizeof name));
}

void range_pop(void)
{
    nvtxRangePop();
}
