/* muster status: the open barriers and watched groups, as tables or as JSON.
 *
 * To add a field, give it a title and a cell in status_print_table() or print_rank_table(), and a
 * key in barrier_json() or rank_json(). The values come from the message Barrier in
 * proto/muster.proto. */
#include <inttypes.h>
#include <muster.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"

#define GENERATION_TITLES "GENERATION", "ARRIVED", "MISSING", "WAITED"

static const char *barrier_mode_name(const Muster__Barrier *barrier, uint32_t mode)
{
    return barrier->is_watched ? "watched" : mode_name((muster_mode)mode);
}

static void add_generation(struct table *table, const Muster__Barrier *barrier,
                           const Muster__Generation *generation)
{
    char ranks[RANK_SET_TEXT_SIZE], waited[TEXT_DURATION_SIZE] = "";
    struct rank_set missing =
        barrier_rank_numbers(barrier, generation->missing, generation->n_missing);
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
    for (rank_id rank = 0; rank < generation->n_arrivals; rank++) {
        if (generation->arrivals[rank]->stamp > newest)
            newest = generation->arrivals[rank]->stamp;
    }
    return newest;
}

static void print_skews(const Muster__Barrier *barrier)
{
    for (rank_id rank = 0; rank < barrier->n_seats; rank++) {
        char size[TEXT_DURATION_SIZE];
        int64_t skew_ns = barrier->seats[rank]->clock_skew_ns;
        if (skew_ns)
            print_line(COLOUR_YELLOW, "%s/%s: the clock of rank %u is %s %s", barrier->job,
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
        table_add(&table, COLOUR_NONE, "%s", barrier_mode_name(barrier, barrier->mode));
        add_generation(&table, barrier, barrier->current);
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

static void print_rank_table(const Muster__Barrier *barrier)
{
    struct table table;
    const char *titles[] = { "HOST",    "RANK",  "STATE",     "PID",  "MODE", "GPU",
                             "ARRIVAL", "LABEL", "CALL SITE", "NOTE", NULL };
    table_init(&table, titles + !barrier->spans_hosts);
    for (rank_id rank = 0; rank < barrier->n_seats; rank++) {
        const Muster__Seat *seat = barrier->seats[rank];
        const Muster__Arrival *arrival = barrier_arrival(barrier, rank);
        bool is_gone = seat->state == MUSTER__SEAT__STATE__DEAD;
        if (barrier->spans_hosts)
            table_add(&table, COLOUR_NONE, "%s", seat->host);
        table_add(&table, COLOUR_NONE, "%u", barrier_rank_number(barrier, rank));
        table_add(&table, is_gone ? COLOUR_RED : COLOUR_NONE, "%s", rank_state_name(seat));
        table_add(&table, COLOUR_NONE, "%.0u", seat->pid); /* %.0u prints nothing for pid 0. */
        table_add(&table, COLOUR_NONE, "%s", barrier_mode_name(barrier, seat->mode));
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

static void print_channel_table(const Muster__Barrier *barrier)
{
    struct table table;
    table_init(&table, (const char *[]){ "CHANNEL", GENERATION_TITLES, NULL });
    for (size_t i = 0; i < barrier->n_channels; i++) {
        table_add(&table, COLOUR_NONE, "%u", barrier->channels[i]->channel);
        add_generation(&table, barrier, barrier->channels[i]);
    }
    table_finish(&table);
}

static json_t *with_generation(json_t *object, const Muster__Barrier *barrier,
                               const Muster__Generation *generation)
{
    json_t *missing = json_array();
    struct rank_set numbers =
        barrier_rank_numbers(barrier, generation->missing, generation->n_missing);
    RANK_SET_FOR_EACH (rank, &numbers)
        json_array_append_new(missing, json_integer(rank));
    object_set_number(object, "generation", generation->generation);
    object_set_number(object, "total_count", generation->total_count);
    object_set_number(object, "arrived_count", generation->arrived_count);
    object_set(object, "is_complete", json_boolean(generation->is_complete));
    object_set(object, "missing", missing);
    object_set_number(object, "waited_ms", generation->waited_ms);
    object_set_number(object, "channel", generation->channel);
    return object;
}

static json_t *rank_json(const Muster__Barrier *barrier, rank_id rank)
{
    const Muster__Seat *seat = barrier->seats[rank];
    const Muster__Arrival *arrival = barrier_arrival(barrier, rank);
    bool has_site = arrival && *arrival->file;
    json_t *object = json_object();
    object_set_number(object, "rank", barrier_rank_number(barrier, rank));
    object_set_text(object, "state", rank_state_name(seat));
    object_set(object, "pid", number_or_null_json(seat->pid, seat->pid));
    if (seat->host[0])
        object_set_text(object, "host", seat->host);
    object_set_text(object, "mode", barrier_mode_name(barrier, seat->mode));
    object_set_text(object, "note", seat->note);
    object_set_text(object, "gpu_uuid", seat->gpu_uuid);
    object_set_text(object, "gpu_pci", seat->gpu_pci);
    object_set_number(object, "clock_error_ns", seat->clock_error_ns);
    object_set(object, "clock_skew_ns", json_integer(seat->clock_skew_ns));
    object_set(object, "is_enqueued", json_boolean(seat->is_enqueued));
    object_set_text(object, "label", arrival ? arrival->label : "");
    object_set_text(object, "file", has_site ? arrival->file : "");
    object_set(object, "line", has_site ? json_integer(arrival->line) : json_null());
    return object;
}

static json_t *barrier_json(const Muster__Barrier *barrier)
{
    json_t *arrivals = json_array(), *seats = json_array(), *channels = json_array();
    for (rank_id rank = 0; rank < barrier->n_seats; rank++) {
        const Muster__Arrival *arrival = barrier_arrival(barrier, rank);
        json_array_append_new(arrivals, wide_json(arrival ? arrival->stamp : 0));
        json_array_append_new(seats, rank_json(barrier, rank));
    }
    for (size_t i = 0; i < barrier->n_channels; i++)
        json_array_append_new(channels,
                              with_generation(json_object(), barrier, barrier->channels[i]));

    json_t *object = barrier_name_json(barrier);
    object_set_text(object, "state", barrier_state_name(barrier));
    object_set_text(object, "mode", barrier_mode_name(barrier, barrier->mode));
    with_generation(object, barrier, barrier->current);
    object_set(object, "arrivals", arrivals);
    object_set_text(object, "user", user_name(barrier->uid));
    object_set_number(object, "uid", barrier->uid);
    object_set(object, "incarnation", wide_json(barrier->incarnation));
    object_set(object, "is_watched", json_boolean(barrier->is_watched));
    object_set(object, "only_marks", json_boolean(barrier->only_marks));
    object_set(object, "verdict", verdict_json(barrier->verdict));
    object_set(object, "seats", seats);
    object_set(object, "channels", channels);
    return object;
}

static json_t *status_json(const struct response *response)
{
    json_t *barriers = json_array();
    for (size_t i = 0; i < response->count; i++)
        json_array_append_new(barriers, barrier_json(response->barriers[i]));
    return json_pack("{s:o}", "barriers", barriers);
}

static void print_details(const Muster__Barrier *barrier, const char *what,
                          void (*print_table)(const Muster__Barrier *))
{
    putchar('\n');
    print_line(COLOUR_BOLD, "%s of %s/%s", what, barrier->job, barrier->name);
    print_table(barrier);
}

static void print_tables(const struct response *response, bool with_ranks, bool with_channels)
{
    status_print_table(response);
    for (size_t i = 0; i < response->count; i++) {
        if (with_ranks)
            print_details(response->barriers[i], "Ranks", print_rank_table);
        if (with_channels && response->barriers[i]->n_channels)
            print_details(response->barriers[i], "Channels", print_channel_table);
    }
}

static void print_status(const struct response *response, const struct watched_jobs *jobs,
                         const char *job, bool as_json, bool with_ranks, bool with_channels)
{
    struct view groups = view_of(NULL, 0, jobs, NULL);
    struct response shown = { .barriers =
                                  allocate(response->count + groups.count, sizeof(void *)) };
    for (size_t i = 0; i < response->count; i++)
        shown.barriers[shown.count++] = response->barriers[i];
    for (size_t i = 0; i < groups.count; i++)
        if (groups.infos[i].is_open) /* The cast is safe, since `shown` is only read. */
            shown.barriers[shown.count++] = (Muster__Barrier *)groups.infos[i].barrier;
    if (as_json)
        print_json(status_json(&shown));
    else if (shown.count)
        print_tables(&shown, with_ranks, with_channels);
    else
        print_line(COLOUR_NONE, "No barrier is open%s%s.", job ? " in job " : "", job ? job : "");
    for (size_t i = 0; i < jobs->count && !as_json; i++) {
        struct string unseen = job_unseen_text(&jobs->all[i]);
        if (*unseen.text)
            print_line(COLOUR_YELLOW, "%s: %s", jobs->all[i].name, unseen.text);
    }
    free(shown.barriers);
    view_free(&groups);
}

static int status_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "json", no_argument, NULL, 'j' },
        { "ranks", no_argument, NULL, 'r' },
        { "channels", no_argument, NULL, 'c' },
        { "socket", required_argument, NULL, 's' },
        SCOPE_OPTION,
        COMMAND_HELP_OPTION,
        { 0 },
    };
    bool as_json = false, with_ranks = false, with_channels = false;
    const char *socket = NULL;
    enum scope scope = SCOPE_ALL;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        as_json |= option == 'j';
        with_ranks |= option == 'r';
        with_channels |= option == 'c';
        scope = option == 'H' ? SCOPE_HOST : scope;
        if (option == 's')
            socket = optarg;
    }
    const char *job = command_argument(argc, argv);
    command_end(argc, argv);

    struct response response;
    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = job ? (char *)job : "";
    status.with_watched = true;
    muster_code code = daemons_request_barriers(socket, scope, status.job, &status, &response);
    if (code != MUSTER_OK)
        return response_fail(&response, code);
    struct job_fetcher fetcher = { .socket = socket };
    struct watched_jobs jobs = jobs_of_response(&fetcher, &response);
    print_status(&response, &jobs, job, as_json, with_ranks, with_channels);
    jobs_free(&jobs);
    job_fetcher_free(&fetcher);
    response_free(&response);
    return EXIT_OK;
}

const struct command status_command = {
    .name = "status",
    .summary = "Show the open barriers, and who is missing",
    .help =
        "Usage: muster status [JOB] [OPTION...]\n\n"
        "Shows your open barriers and watched groups, also on other hosts, or those of one job.\n"
        "JOB may be Slurm's number. Administrators see everyone's on this host.\n\n"
        "  --ranks        add a table of each barrier's ranks\n"
        "  --channels     add a table of each barrier's channels\n"
        "  --json         print everything as JSON\n"
        "  --this-host    look for no job on other hosts\n"
        "  --socket PATH  ask the daemon there\n\n"
        "Example:\n"
        "  muster status train-7 --ranks\n",
    .run = status_main,
};
