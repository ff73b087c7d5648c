/* What must hold. These variables record what truly happened, and the protocol never reads them. */

byte arrived[RANKS], dropped_at[RANKS];
byte largest_arrival[GENERATIONS + 1];
byte newest_pass;
byte first_failure = 255; /* The lowest generation at which a rank has failed. */
byte last_allowed = 255;  /* The last generation that can pass unaware of a break. */
byte told, told_generation, told_missing;

/* Scratch within one step. Spin names the variable when its assertion fails. */
hidden byte each, still_gone;
hidden byte no_early_pass, one_release, arrivals_follow_release, one_verdict, no_later_pass;
hidden byte break_is_noticed, blame_is_just, one_segment;

#define VERDICT_GENERATION proposal_generation[FAILURE_INFO(verdict) - 1]
#define VERDICT_MISSING proposal_missing[FAILURE_INFO(verdict) - 1]
#define IS_OWED(rank, g) (arrived[rank] < (g) && !dropped_at[rank])

inline promises_on_open()
{
    one_segment = has_segment || !SOMEONE_IS_OPEN;
    assert(one_segment)
}

inline promises_on_arrival(last)
{
    arrivals_follow_release = arrival > largest_arrival[generation - 1];
    assert(arrivals_follow_release);
    arrived[me] = generation;
    dropped_at[me] = (last -> generation : 0);
    largest_arrival[generation] = MAX(largest_arrival[generation], arrival)
}

inline promises_on_pass()
{
    for (each : 0 .. RANKS - 1) {
        no_early_pass = !IS_OWED(each, generation);
        assert(no_early_pass)
    };
    one_release = release == largest_arrival[generation];
    assert(one_release);
    no_later_pass = generation <= first_failure &&
                    (FAILURE_INFO(verdict) -> generation <= VERDICT_GENERATION : true);
    assert(no_later_pass);
    break_is_noticed = generation <= last_allowed;
    assert(break_is_noticed);
    newest_pass = MAX(newest_pass, generation)
}

inline promises_on_failure()
{
    first_failure = (generation < first_failure -> generation : first_failure)
}

inline promises_on_break()
{
    for (each : 0 .. RANKS - 1) {
        if
        :: arrived[each] + CHECK_EVERY < last_allowed && !dropped_at[each] ->
            last_allowed = arrived[each] + CHECK_EVERY
        :: else
        fi
    }
}

inline promises_on_verdict_told()
{
    one_verdict = FAILURE_INFO(verdict) && CODE(verdict) != BROKEN && VERDICT_GENERATION &&
                  (!told || (told == CODE(verdict) && told_generation == VERDICT_GENERATION &&
                             told_missing == VERDICT_MISSING));
    assert(one_verdict);
    told = CODE(verdict);
    told_generation = VERDICT_GENERATION;
    told_missing = VERDICT_MISSING;
    no_later_pass = newest_pass <= told_generation;
    assert(no_later_pass);

    /* A rank that goes after it has arrived does not fail that generation. */
    blame_is_just = told != DIED && told != LEFT;
    for (each : 0 .. RANKS - 1) {
        blame_is_just = blame_is_just || (HAS(told_missing, each) && seat[each] == told &&
                                          IS_OWED(each, told_generation))
    };
    assert(blame_is_just)
}
