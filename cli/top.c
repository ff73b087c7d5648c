/* muster top: a live view of rates, waits and late ranks, on the whole terminal. */
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"

/* The terminal, which is left as it was found */

/* Switch to the terminal's alternate screen, with no cursor and no wrapping; and back. */
#define ENTER "\033[?1049h\033[?25l\033[?7l"
#define LEAVE "\033[?7h\033[?25h\033[?1049l"
#define CLEAR "\033[H\033[J"

struct screen_size {
    size_t columns, lines; /* At least 1. */
};

static struct termios terminal_before;
static sigset_t mask_before;
static int keys = -1, signals = -1;

static bool screen_is_terminal(void)
{
    const char *terminal = getenv("TERM");
    return terminal && strcmp(terminal, "dumb") != 0 && isatty(STDOUT_FILENO);
}

/* If stdout is not a terminal, both sizes are SIZE_MAX. */
static struct screen_size screen_size(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) < 0)
        return (struct screen_size){ SIZE_MAX, SIZE_MAX };
    return (struct screen_size){ size.ws_col ? size.ws_col : 80U, size.ws_row ? size.ws_row : 24U };
}

static void screen_enter(void)
{
    static char whole_frame[1 << 16]; /* One write for each frame, or the screen flickers. */
    setvbuf(stdout, whole_frame, _IOFBF, sizeof whole_frame);

    static const int awaited[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH };
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < sizeof awaited / sizeof *awaited; i++)
        sigaddset(&set, awaited[i]);
    signals = signalfd(-1, &set, SFD_CLOEXEC);
    sigprocmask(SIG_BLOCK, signals < 0 ? NULL : &set, &mask_before);

    keys = tcgetattr(STDIN_FILENO, &terminal_before) == 0 ? STDIN_FILENO : -1;
    struct termios unbuffered = terminal_before;
    unbuffered.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    unbuffered.c_cc[VMIN] = 1;
    tcsetattr(keys, TCSANOW, &unbuffered);
    fputs(ENTER, stdout);
}

static void screen_leave(void)
{
    fputs(LEAVE, stdout);
    fflush(stdout);
    tcsetattr(keys, TCSANOW, &terminal_before);
    close(signals);
    sigprocmask(SIG_SETMASK, &mask_before, NULL);
}

/* Clears the screen. Returns the room for whole lines, each with its line end. */
static struct screen_size screen_begin_frame(void)
{
    struct screen_size room = screen_size();
    room.lines -= room.lines > 1; /* A line end on the last line would scroll. */
    fputs(CLEAR, stdout);
    return room;
}

/* Shows the frame until the time is up, a key is pressed or the terminal is resized. Returns false
 * if the command should end. */
static bool screen_await(int limit_ms)
{
    struct pollfd events[] = { { signals, POLLIN, 0 }, { keys, POLLIN, 0 } };
    struct signalfd_siginfo signal;
    char key;
    if (fflush(stdout) != 0)
        return false;
    poll(events, 2, limit_ms);
    if (events[1].revents)
        return read(keys, &key, 1) == 1 && key != 'q' && key != 'Q';
    if (!events[0].revents || read(signals, &signal, sizeof signal) != sizeof signal)
        return true;
    if (signal.ssi_signo == SIGTSTP) {
        screen_leave();
        raise(SIGTSTP);
        screen_enter();
    }
    return signal.ssi_signo == SIGWINCH || signal.ssi_signo == SIGTSTP;
}

/* One frame: a table of barriers, and a table of the ranks that come last */

#define GENERATIONS_USED 1000
#define BAR_WIDTH 10
#define RANKS_FROM_LINES 5 /* With fewer lines, the table of barriers may take them all. */

struct entry {
    struct barrier_info info;
    const struct lateness *lateness; /* Of its generations, or if it has none, of its marks. */
    double rate;
};

struct rank_row {
    const struct entry *entry;
    rank_id rank;
};

struct fetchers {
    struct remote_fetcher barriers;
    struct job_fetcher jobs;
};

struct frame {
    struct watched_jobs jobs;
    struct view view;
    struct figures figures;
    struct entry *entries;
    size_t count;
};

/* Late and broken barriers come first. Waiting and idle ones are not told apart, since a barrier
 * changes between those states too fast for a steady order. */
static int entry_compare(const void *left, const void *right)
{
    const Muster__Barrier *a = ((const struct entry *)left)->info.barrier,
                          *b = ((const struct entry *)right)->info.barrier;
    int order =
        (b->state >= MUSTER__BARRIER__STATE__LATE) - (a->state >= MUSTER__BARRIER__STATE__LATE);
    order = order ? order : strcmp(a->job, b->job);
    return order ? order : strcmp(a->name, b->name);
}

static struct frame frame_of(const struct response *response, struct fetchers *fetchers)
{
    remote_fetcher_clear(&fetchers->barriers);
    struct barrier_info *infos = allocate(response->count, sizeof *infos);
    size_t count = 0;
    for (size_t i = 0; i < response->count; i++) {
        Muster__Barrier *barrier = response->barriers[i];
        if (!barrier->ended_ns && barrier_is_valid(barrier))
            infos[count++] =
                (struct barrier_info){ .barrier = barrier,
                                       .is_open = true,
                                       .remote = remote_fetch(&fetchers->barriers, barrier, true) };
    }
    struct frame frame = { .jobs = jobs_of_response(&fetchers->jobs, response) };
    frame.view = view_of(infos, count, &frame.jobs, NULL);
    free(infos);
    frame.figures = figures_of(frame.view.infos, frame.view.count);
    frame.entries = allocate(frame.view.count, sizeof *frame.entries);
    for (size_t i = 0; i < frame.view.count; i++) {
        const struct barrier_figures *own = &frame.figures.barriers[i];
        if (!own->info->is_open)
            continue;
        const Muster__Barrier *barrier = own->info->barrier;
        const struct lateness *lateness =
            own->generations.timings.rows ? &own->generations : &own->marks;
        frame.entries[frame.count++] =
            (struct entry){ *own->info, lateness,
                            lateness_rate(lateness, barrier_history(barrier),
                                          barrier->described_ns) };
    }
    qsort(frame.entries, frame.count, sizeof *frame.entries, entry_compare);
    return frame;
}

static void frame_free(struct frame *frame)
{
    figures_free(&frame->figures);
    view_free(&frame->view);
    jobs_free(&frame->jobs);
    free(frame->entries);
}

static struct string rate_string(double rate)
{
    if (rate >= 1e6)
        return string_format("%.1fM/s", rate / 1e6);
    if (rate >= 1e4)
        return string_format("%.0fk/s", rate / 1e3);
    return string_format("%.*f/s", rate < 10 ? 2 : 0, rate);
}

static struct string missing_string(const Muster__Barrier *barrier)
{
    const Muster__Generation *now = barrier->current;
    if (barrier->verdict || now->waited_ms < 1000 || !now->n_missing)
        return string_format("%s", "");
    struct rank_set missing = barrier_rank_numbers(barrier, now->missing, now->n_missing);
    return string_format("%s for %s", string_ranks(&missing).text,
                         string_duration(now->waited_ms * NS_PER_MS).text);
}

static size_t print_barriers(const struct frame *frame, struct screen_size room)
{
    struct table table;
    table_init(&table, (const char *[]){ "BARRIER", "STATE", "RATE", "WAIT P50", "WAIT P99",
                                         "GENERATION", "RANKS", "MISSING", NULL });
    for (const struct entry *entry = frame->entries; entry < frame->entries + frame->count;
         entry++) {
        const Muster__Barrier *barrier = entry->info.barrier;
        const char *star = entry->lateness->timings.is_sample ? "*" : "";
        table_add(&table, COLOUR_NONE, "%s/%s", barrier->job, barrier->name);
        table_add(&table, barrier_state_colour(barrier), "%s", barrier_state_name(barrier));
        table_add(&table, COLOUR_NONE, "%s", rate_string(entry->rate).text);
        table_add(&table, COLOUR_NONE, "%s%s", string_duration(entry->lateness->wait_p50_ns).text,
                  star);
        table_add(&table, COLOUR_NONE, "%s%s", string_duration(entry->lateness->wait_p99_ns).text,
                  star);
        table_add(&table, COLOUR_NONE, "%" PRIu64, barrier->current->generation);
        table_add(&table, COLOUR_NONE, "%zu", barrier->n_seats);
        table_add(&table, COLOUR_NONE, "%s", missing_string(barrier).text);
    }
    return table_finish_within(&table, room.columns, room.lines);
}

/* Stragglers first, then by the time that they cost. */
static int rank_row_compare(const void *left, const void *right)
{
    const struct rank_row *x = left, *y = right;
    const struct rank_lateness *a = &x->entry->lateness->rank[x->rank],
                               *b = &y->entry->lateness->rank[y->rank];
    int order = b->is_straggler - a->is_straggler;
    return order ? order : COMPARE(b->cost_ns, a->cost_ns);
}

static void add_rank_row(struct table *table, const struct rank_row *rank_row)
{
    const struct lateness *lateness = rank_row->entry->lateness;
    const Muster__Barrier *barrier = rank_row->entry->info.barrier;
    const struct rank_lateness *own = &lateness->rank[rank_row->rank];
    enum colour colour = own->is_straggler ? COLOUR_YELLOW : COLOUR_NONE;
    int filled = (int)((own->last_count * BAR_WIDTH + own->count / 2) / own->count);
    table_add(table, colour, "%s/%s", barrier->job, barrier->name);
    table_add(table, colour, "%u%s", barrier_rank_number(barrier, rank_row->rank),
              own->is_straggler ? " slow" : "");
    table_add(table, colour, "%s%s", string_percent(own->last_count, own->count).text,
              lateness->timings.is_sample ? "*" : "");
    table_add(table, colour, "%s", string_duration(own->cost_ns).text);
    table_add(table, colour, "%s", string_duration(own->p50_ns).text);
    table_add(table, colour, "%s", string_duration(own->p99_ns).text);
    table_add(table, colour, "%.*s%.*s", filled, "##########", BAR_WIDTH - filled, "..........");
}

static void print_ranks(const struct frame *frame, struct screen_size room)
{
    struct rank_row *all = NULL;
    size_t count = 0;
    for (const struct entry *entry = frame->entries; entry < frame->entries + frame->count;
         entry++) {
        size_t ranks = entry->lateness->timings.ranks;
        all = reallocate(all, count + ranks, sizeof *all);
        for (rank_id rank = 0; rank < ranks; rank++)
            if (entry->lateness->rank[rank].last_count)
                all[count++] = (struct rank_row){ entry, rank };
    }
    if (count) {
        qsort(all, count, sizeof *all, rank_row_compare);
        struct table table;
        table_init(&table, (const char *[]){ "BARRIER", "RANK", "LAST", "COST", "LATE P50",
                                             "LATE P99", "HOW OFTEN", NULL });
        for (size_t i = 0; i < count; i++)
            add_rank_row(&table, &all[i]);
        putchar('\n');
        table_finish_within(&table, room.columns, room.lines - 1);
    }
    free(all);
}

static void print_frame(const struct frame *frame, struct screen_size room, bool is_live)
{
    bool has_sample = false;
    struct string silent = { "" };
    for (size_t i = 0; i < frame->count; i++) {
        has_sample |= frame->entries[i].lateness->timings.is_sample;
        const struct barrier_info *info = &frame->entries[i].info;
        if (!*silent.text)
            silent = info->job ? job_unseen_text(info->job) : remote_silent_text(info->remote);
    }
    print_line_within(
        COLOUR_NONE, room.columns,
        string_format("%zu barrier%s open%s%s", frame->count, frame->count == 1 ? "" : "s",
                      has_sample ? "; * is from a sample" : "", is_live ? "; q quits" : "")
            .text);
    if (!frame->count || !--room.lines)
        return;
    if (*silent.text && room.lines > 2) {
        print_line_within(COLOUR_YELLOW, room.columns, silent.text);
        room.lines--;
    }
    struct screen_size upper = room;
    if (room.lines >= RANKS_FROM_LINES)
        upper.lines /= 2;
    room.lines -= print_barriers(frame, upper);
    if (room.lines > 2)
        print_ranks(frame, room);
}

static json_t *frame_json(const struct frame *frame)
{
    json_t *barriers = json_array();
    for (const struct entry *entry = frame->entries; entry < frame->entries + frame->count;
         entry++) {
        json_t *object = info_json(&entry->info);
        object_set_number(object, "generation", entry->info.barrier->current->generation);
        object_set(object, "rate_per_s", json_real(entry->rate));
        json_array_append_new(barriers, lateness_json(object, entry->lateness));
    }
    return json_pack("{s:o,s:o}", "barriers", barriers, "jobs", figures_jobs_json(&frame->figures));
}

/* Goes on after a failed request, since the daemon may only be restarting. */
static void show_live(struct fetchers *fetchers, Muster__Status *status, int interval_ms)
{
    screen_enter();
    do {
        struct response response;
        muster_code code = daemons_request_barriers(fetchers->barriers.socket, fetchers->jobs.scope,
                                                    status->job, status, &response);
        struct frame frame = frame_of(&response, fetchers);
        struct screen_size room = screen_begin_frame();
        if (code == MUSTER_OK)
            print_frame(&frame, room, true);
        else
            print_line_within(COLOUR_RED, room.columns, response.error);
        frame_free(&frame);
        response_free(&response);
    } while (screen_await(interval_ms));
    screen_leave();
}

static int top_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "once", no_argument, NULL, 'o' },
        { "interval", required_argument, NULL, 'i' },
        { "json", no_argument, NULL, 'j' },
        { "socket", required_argument, NULL, 's' },
        SCOPE_OPTION,
        COMMAND_HELP_OPTION,
        { 0 },
    };
    bool as_json = false, is_once = !screen_is_terminal();
    const char *socket = NULL;
    enum scope scope = SCOPE_NEAREST;
    int interval_ms = 1000;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        as_json |= option == 'j';
        is_once |= option == 'o' || option == 'j';
        scope = option == 'H' ? SCOPE_HOST : scope;
        if (option == 's')
            socket = optarg;
        if (option == 'i')
            interval_ms =
                (int)command_duration_ms("--interval", optarg, 100, 3600 * 1000, "100ms to 1h");
    }
    char *job = command_argument(argc, argv);
    command_end(argc, argv);

    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = job ? job : "";
    status.history = GENERATIONS_USED;
    status.with_watched = true;
    struct response response;
    muster_code code = daemons_request_barriers(socket, scope, status.job, &status, &response);
    if (code != MUSTER_OK)
        return response_fail(&response, code);
    struct fetchers fetchers = {
        { .socket = socket, .history = GENERATIONS_USED },
        { .socket = socket, .scope = scope, .history = GENERATIONS_USED }
    };
    struct frame frame = frame_of(&response, &fetchers);
    if (as_json)
        print_json(frame_json(&frame));
    else if (is_once)
        print_frame(&frame, (struct screen_size){ screen_size().columns, SIZE_MAX }, false);
    frame_free(&frame);
    response_free(&response);
    if (!is_once)
        show_live(&fetchers, &status, interval_ms);
    remote_fetcher_free(&fetchers.barriers);
    job_fetcher_free(&fetchers.jobs);
    return EXIT_OK;
}

const struct command top_command = {
    .name = "top",
    .summary = "Watch rates, waits and who is last",
    .help = "Usage: muster top [JOB] [OPTION...]\n\n"
            "A live view of the open barriers: their rates and waits, and which ranks come last\n"
            "how often, over the last 1000 generations. q quits. Into a pipe it prints once.\n\n"
            "  --interval TIME  how often to look (1s)\n"
            "  --once           print one view and exit\n"
            "  --json           print one view as JSON\n"
            "  --this-host      look for no job on other hosts\n"
            "  --socket PATH    ask the daemon there\n\n"
            "Example:\n"
            "  muster top train-7\n",
    .run = top_main,
};
