/* Commands for <muster/collectives.h>, with which a test plays an adapter. g=N names a group. */
#include <muster/collectives.h>
#include <stdlib.h>
#include <string.h>

#include "puppet.h"

#define GROUPS 128
#define MEMBERS_ROOM 256

static muster_group *groups[GROUPS];

static muster_group **group_place(struct puppet_call *call)
{
    return &groups[puppet_uint(call, "g", 0) % GROUPS];
}

/* The library tells files apart by their addresses, so each text is kept once. */
static const char *file_of(struct puppet_call *call)
{
    static char *files[GROUPS];
    const char *file = puppet_text(call, "file", NULL);
    for (size_t i = 0; file && i < GROUPS; i++)
        if (!files[i] || !strcmp(files[i], file))
            return files[i] = files[i] ? files[i] : strdup(file);
    return NULL;
}

static muster_code do_watch(struct puppet_call *call)
{
    return muster_collectives_watch((int32_t)puppet_int(call, "rank", -1),
                                    (int32_t)puppet_int(call, "ranks", 0));
}

/* members=0,2 gives the members, and else size=N their count. The id is group_id=N, or g plus 1. */
static muster_code do_group_open(struct puppet_call *call)
{
    int32_t members[MEMBERS_ROOM], count = 0;
    char *list = (char *)puppet_text(call, "members", "");
    while (*list && count < MEMBERS_ROOM)
        members[count++] = (int32_t)strtol(list + (*list == ','), &list, 10);
    muster_group *group = *group_place(call) =
        muster_group_open(puppet_uint(call, "group_id", puppet_uint(call, "g", 0) + 1),
                          puppet_text(call, "name", "world"),
                          (int32_t)puppet_int(call, "size", count), count ? members : NULL);
    puppet_put_int(call, "is_watched", group != NULL);
    return MUSTER_OK;
}

static muster_code do_group_close(struct puppet_call *call)
{
    muster_group_close(*group_place(call));
    *group_place(call) = NULL;
    return MUSTER_OK;
}

/* Enters times=N collectives, and with leave=1 leaves each. The reply has the last one's number. */
static muster_code do_enter(struct puppet_call *call)
{
    muster_group *group = *group_place(call);
    const char *label = puppet_text(call, "label", "all_reduce"), *file = file_of(call);
    uint64_t count = puppet_uint(call, "count", 0), number = 0;
    unsigned flags = (puppet_int(call, "enqueued", 0) ? MUSTER_COLLECTIVE_IS_ENQUEUED : 0U) |
                     (puppet_int(call, "no_end", 0) ? MUSTER_COLLECTIVE_HAS_NO_END : 0U);
    int line = (int)puppet_int(call, "line", 0);
    bool leaves = puppet_int(call, "leave", 0);
    for (uint64_t left = puppet_uint(call, "times", 1); left > 0; left--) {
        number = muster_collective_enter(group, label, count, flags, file, line);
        if (leaves)
            muster_collective_leave(group, number);
    }
    puppet_put_uint(call, "number", number);
    return MUSTER_OK;
}

static muster_code do_start(struct puppet_call *call)
{
    muster_collective_start(*group_place(call), puppet_uint(call, "number", 0));
    return MUSTER_OK;
}

static muster_code do_leave(struct puppet_call *call)
{
    muster_collective_leave(*group_place(call), puppet_uint(call, "number", 0));
    return MUSTER_OK;
}

/* With blocks=1 the transfer does not end. */
static muster_code do_transfer(struct puppet_call *call)
{
    muster_transfer_begin(puppet_text(call, "label", "recv"), (int32_t)puppet_int(call, "peer", -1),
                          file_of(call), (int)puppet_int(call, "line", 0));
    if (!puppet_int(call, "blocks", 0))
        muster_transfer_end();
    return MUSTER_OK;
}

static muster_code do_notice(struct puppet_call *call)
{
    muster_collectives_notice(puppet_text(call, "text", NULL));
    return MUSTER_OK;
}

static muster_code do_fail(struct puppet_call *call)
{
    muster_collectives_fail(puppet_text(call, "reason", NULL));
    return MUSTER_OK;
}

const struct puppet_command puppet_collectives_commands[] = {
    { "collectives_watch", do_watch },
    { "group_open", do_group_open },
    { "group_close", do_group_close },
    { "enter", do_enter },
    { "start", do_start },
    { "leave", do_leave },
    { "transfer", do_transfer },
    { "notice", do_notice },
    { "fail", do_fail },
    { 0 },
};
