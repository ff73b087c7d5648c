#include <inttypes.h>
#include <muster.h>

#include "cli/table.h"
#include "cli/view.h"
#include "common/shm/ranks.h"
#include "common/util/clock.h"
#include "common/util/text.h"

#define GENERATION_TITLES "GENERATION", "ARRIVED", "MISSING", "WAITED"

enum colour barrier_state_colour(const Muster__Barrier *barrier)
{
    if (barrier->state == MUSTER__BARRIER__STATE__BROKEN)
        return COLOUR_RED;
    return barrier->state == MUSTER__BARRIER__STATE__LATE ? COLOUR_YELLOW : COLOUR_GREEN;
}

static void add_generation(struct table *table, const Muster__Generation *generation)
{
    char ranks[RANK_SET_TEXT_SIZE], waited[TEXT_DURATION_SIZE] = "";
    struct rank_set missing = rank_set_of_list(generation->missing, generation->n_missing);
    if (generation->waited_ms)
        text_duration(generation->waited_ms * NS_PER_MS, waited);
    table_add(table, COLOUR_NONE, "%" PRIu64, generation->generation);
    table_add(table, COLOUR_NONE, "%u/%u", generation->arrived_count, generation->total_count);
    table_add(table, COLOUR_NONE, "%s",
              generation->n_missing ? rank_set_text(&missing, ranks) : "");
    table_add(table, COLOUR_NONE, "%s", waited);
}

static void add_stamp(struct table *table, muster_stamp stamp)
{
    char text[MUSTER_STAMP_TEXT_SIZE];
    table_add(table, COLOUR_NONE, "%s", stamp ? muster_stamp_text(stamp, text) : "");
}

static muster_stamp newest_stamp(const Muster__Generation *generation)
{
    muster_stamp newest = 0;
    for (size_t rank = 0; rank < generation->n_arrivals; rank++) {
        if (generation->arrivals[rank]->stamp > newest)
            newest = generation->arrivals[rank]->stamp;
    }
    return newest;
}

static void print_skews(const Muster__Barrier *barrier)
{
    for (size_t rank = 0; rank < barrier->n_seats; rank++) {
        char size[TEXT_DURATION_SIZE];
        int64_t skew_ns = barrier->seats[rank]->clock_skew_ns;
        if (skew_ns)
            print_line(COLOUR_YELLOW, "%s/%s: the clock of rank %zu is %s %s", barrier->job,
                       barrier->name, rank,
                       text_duration(skew_ns < 0 ? -(uint64_t)skew_ns : (uint64_t)skew_ns, size),
                       skew_ns < 0 ? "behind" : "ahead");
    }
}

static void print_channel_summary(const Muster__Barrier *barrier)
{
    size_t waiting = 0;
    for (size_t i = 0; i < barrier->n_channels; i++)
        waiting += barrier->channels[i]->arrived_count && !barrier->channels[i]->is_complete;
    print_line(COLOUR_NONE,
               "%s/%s: %zu channels, %zu waiting; the row shows channel %u, and --channels all",
               barrier->job, barrier->name, barrier->n_channels, waiting,
               barrier->current->channel);
}

void status_print_table(const struct response *response)
{
    struct table table;
    table_init(&table, (const char *[]){ "JOB", "NAME", "USER", "STATE", "MODE", GENERATION_TITLES,
                                         "LAST STAMP", NULL });
    for (size_t i = 0; i < response->count; i++) {
        const Muster__Barrier *barrier = response->barriers[i];
        table_add(&table, COLOUR_NONE, "%s", barrier->job);
        table_add(&table, COLOUR_NONE, "%s", barrier->name);
        table_add(&table, COLOUR_NONE, "%s", user_name(barrier->uid));
        table_add(&table, barrier_state_colour(barrier), "%s", barrier_state_name(barrier));
        table_add(&table, COLOUR_NONE, "%s", mode_name((muster_mode)barrier->mode));
        add_generation(&table, barrier->current);
        add_stamp(&table, newest_stamp(barrier->current));
    }
    table_finish(&table);

    for (size_t i = 0; i < response->count; i++) {
        const Muster__Barrier *barrier = response->barriers[i];
        if (barrier->verdict)
            print_line(COLOUR_RED, "%s", barrier->verdict->text);
        print_skews(barrier);
        if (barrier->n_channels)
            print_channel_summary(barrier);
    }
}

void print_rank_table(const Muster__Barrier *barrier)
{
    struct table table;
    const char *titles[] = { "HOST",    "RANK",  "STATE",     "PID",  "MODE", "GPU",
                             "ARRIVAL", "LABEL", "CALL SITE", "NOTE", NULL };
    table_init(&table, titles + !barrier->spans_hosts);
    for (size_t rank = 0; rank < barrier->n_seats; rank++) {
        const Muster__Seat *seat = barrier->seats[rank];
        const Muster__Arrival *arrival = barrier_arrival(barrier, rank);
        bool is_gone = seat->state == MUSTER__SEAT__STATE__DEAD;
        if (barrier->spans_hosts)
            table_add(&table, COLOUR_NONE, "%s", seat->host);
        table_add(&table, COLOUR_NONE, "%zu", rank);
        table_add(&table, is_gone ? COLOUR_RED : COLOUR_NONE, "%s", rank_state_name(seat));
        table_add(&table, COLOUR_NONE, "%.0u", seat->pid); /* Nothing for 0. */
        table_add(&table, COLOUR_NONE, "%s", mode_name((muster_mode)seat->mode));
        table_add(&table, COLOUR_NONE, "%s", seat->gpu_pci);
        add_stamp(&table, arrival ? arrival->stamp : 0);
        table_add(&table, COLOUR_NONE, "%s", arrival ? arrival->label : "");
        if (arrival && *arrival->file)
            table_add(&table, COLOUR_NONE, "%s:%u", arrival->file, arrival->line);
        else
            table_add(&table, COLOUR_NONE, "-");
        table_add(&table, COLOUR_NONE, "%s", seat->note);
    }
    table_finish(&table);
}

void print_channel_table(const Muster__Barrier *barrier)
{
    struct table table;
    table_init(&table, (const char *[]){ "CHANNEL", GENERATION_TITLES, NULL });
    for (size_t i = 0; i < barrier->n_channels; i++) {
        table_add(&table, COLOUR_NONE, "%u", barrier->channels[i]->channel);
        add_generation(&table, barrier->channels[i]);
    }
    table_finish(&table);
}
