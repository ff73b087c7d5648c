#include <inttypes.h>

#include "cli/print.h"
#include "cli/view.h"
#include "common/util/text.h"

static void set(json_t *object, const char *key, json_t *value)
{
    json_object_set_new(object, key, allocated(value));
}

static void set_number(json_t *object, const char *key, uint64_t number)
{
    set(object, key, json_integer((json_int_t)number));
}

json_t *wide_json(uint64_t number)
{
    return number ? json_sprintf("%" PRIu64, number) : json_null();
}

json_t *text_or_null_json(const char *text)
{
    return *text ? text_json(text) : json_null();
}

static json_t *ranks_json(const uint32_t *ranks, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer(ranks[i]));
    return list;
}

static json_t *with_generation(json_t *object, const Muster__Generation *generation)
{
    set_number(object, "generation", generation->generation);
    set_number(object, "total_count", generation->total_count);
    set_number(object, "arrived_count", generation->arrived_count);
    set(object, "is_complete", json_boolean(generation->is_complete));
    set(object, "missing", ranks_json(generation->missing, generation->n_missing));
    set_number(object, "waited_ms", generation->waited_ms);
    set_number(object, "channel", generation->channel);
    return object;
}

static json_t *seat_json(const Muster__Barrier *barrier, size_t rank)
{
    const Muster__Seat *seat = barrier->seats[rank];
    const Muster__Arrival *arrival = barrier_arrival(barrier, rank);
    bool has_site = arrival && *arrival->file;
    json_t *object = json_object();
    set_number(object, "rank", rank);
    set(object, "state", json_string(rank_state_name(seat)));
    set(object, "pid", seat->pid ? json_integer(seat->pid) : json_null());
    if (seat->host[0])
        set(object, "host", text_or_null_json(seat->host));
    set(object, "mode", json_string(mode_name((muster_mode)seat->mode)));
    set(object, "note", text_or_null_json(seat->note));
    set(object, "gpu_uuid", text_or_null_json(seat->gpu_uuid));
    set(object, "gpu_pci", text_or_null_json(seat->gpu_pci));
    set_number(object, "clock_error_ns", seat->clock_error_ns);
    set(object, "clock_skew_ns", json_integer(seat->clock_skew_ns));
    set(object, "is_enqueued", json_boolean(seat->is_enqueued));
    set(object, "label", text_or_null_json(arrival ? arrival->label : ""));
    set(object, "file", text_or_null_json(has_site ? arrival->file : ""));
    set(object, "line", has_site ? json_integer(arrival->line) : json_null());
    return object;
}

json_t *verdict_json(const Muster__Verdict *verdict)
{
    if (!verdict)
        return json_null();
    json_t *object = json_object();
    set(object, "code", json_string(code_name((muster_code)verdict->code)));
    set_number(object, "generation", verdict->generation);
    set_number(object, "channel", verdict->channel);
    set(object, "missing", ranks_json(verdict->missing, verdict->n_missing));
    set(object, "reason", text_or_null_json(verdict->reason));
    set(object, "text", text_json(verdict->text));
    return object;
}

static json_t *barrier_json(const Muster__Barrier *barrier)
{
    json_t *arrivals = json_array(), *seats = json_array(), *channels = json_array();
    for (size_t rank = 0; rank < barrier->n_seats; rank++) {
        const Muster__Arrival *arrival = barrier_arrival(barrier, rank);
        json_array_append_new(arrivals, wide_json(arrival ? arrival->stamp : 0));
        json_array_append_new(seats, seat_json(barrier, rank));
    }
    for (size_t i = 0; i < barrier->n_channels; i++)
        json_array_append_new(channels, with_generation(json_object(), barrier->channels[i]));

    json_t *object = json_object();
    set(object, "job", text_json(barrier->job));
    set(object, "name", text_json(barrier->name));
    set(object, "state", json_string(barrier_state_name(barrier)));
    set(object, "mode", json_string(mode_name((muster_mode)barrier->mode)));
    with_generation(object, barrier->current);
    set(object, "arrivals", arrivals);
    set(object, "user", text_json(user_name(barrier->uid)));
    set_number(object, "uid", barrier->uid);
    set(object, "incarnation", wide_json(barrier->incarnation));
    set(object, "verdict", verdict_json(barrier->verdict));
    set(object, "seats", seats);
    set(object, "channels", channels);
    return object;
}

json_t *status_json(const struct response *response)
{
    json_t *barriers = json_array();
    for (size_t i = 0; i < response->count; i++)
        json_array_append_new(barriers, barrier_json(response->barriers[i]));
    return json_pack("{s:o}", "barriers", barriers);
}
