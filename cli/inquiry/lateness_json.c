#include "cli/inquiry/lateness_json.h"

#include "cli/print.h"

static json_t *figure(const struct rank_lateness *own, uint64_t value)
{
    return own->count ? json_integer((json_int_t)value) : json_null();
}

static json_t *rank_json(const struct lateness *lateness, size_t rank)
{
    const struct rank_lateness *own = &lateness->rank[rank];
    const char *host = lateness->timings.barrier->seats[rank]->host;
    return json_pack("{s:I,s:o*,s:o,s:o,s:o,s:o,s:b,s:I,s:b}", "rank", (json_int_t)rank, "host",
                     *host ? text_json(host) : NULL, "lateness_p50_ns", figure(own, own->p50_ns),
                     "lateness_p99_ns", figure(own, own->p99_ns), "last_count",
                     figure(own, own->last_count), "cost_ns", figure(own, own->cost_ns),
                     "is_straggler", own->slow_count != 0, "clock_error_ns",
                     (json_int_t)timings_median_error_ns(&lateness->timings, rank), "clock_is_off",
                     lateness->timings.is_skewed[rank]);
}

json_t *lateness_json(json_t *object, const struct lateness *lateness)
{
    json_t *ranks = json_array(), *stragglers = json_array();
    for (size_t rank = 0; rank < lateness->timings.ranks; rank++) {
        json_array_append_new(ranks, rank_json(lateness, rank));
        if (lateness->rank[rank].slow_count)
            json_array_append_new(stragglers, json_integer((json_int_t)rank));
    }
    json_object_update_new(
        object, allocated(json_pack(
                    "{s:I,s:b,s:I,s:I,s:o,s:o}", "compared_count",
                    (json_int_t)lateness->timings.rows, "is_sample", lateness->timings.is_sample,
                    "wait_p50_ns", (json_int_t)lateness->wait_p50_ns, "wait_p99_ns",
                    (json_int_t)lateness->wait_p99_ns, "stragglers", stragglers, "ranks", ranks)));
    return object;
}
