/* One barrier with one channel, for the Spin model checker. Each inline is named after the C
 * function that it follows, most of them in client/barrier.c. Each access to the segment is one
 * step, also a whole slot_write() or slot_read() of common/shm/slot.h. Memory is sequentially
 * consistent, so this checks the protocol and not its fences. On one host, a rank's seat has its
 * number.
 *
 * The scenario is set by -D, and so is each planted bug (BUG_...). test_model.py runs them. */

#ifndef RANKS /* 2 or 3. */
#define RANKS 2
#endif
#ifndef GENERATIONS
#define GENERATIONS 3
#endif
#ifndef AGENTS /* The set of ranks that arrive and wait on a GPU. */
#define AGENTS 0
#endif
#ifndef FAULTS /* How many deaths, timeouts, aborts, closes, drops and daemon restarts. */
#define FAULTS 2
#endif
#ifndef SKEW /* How far a clock may be ahead of the last release. Behind it is the same as 0. */
#define SKEW 1
#endif
#ifndef LATE_OPENS /* 0: every seat is open from the start, and so the daemon only aborts. */
#define LATE_OPENS 0
#endif
#define CHECK_EVERY 2 /* Stands for the 256 generations between an agent's checks of the verdict. */

#define ALL ((1 << RANKS) - 1)
#define HAS(set, rank) ((set) >> (rank) & 1)
#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define IS_AGENT HAS(AGENTS, me)
#ifdef BUG_ONLY_SEAT_0_EVER_CHECKS
#define CHECKS_FOR_ALL (me == 0)
#else /* order_check(): where all seats use inboxes, one agent checks the verdict for all. */
#define CHECKS_FOR_ALL (me == 0 || AGENTS != ALL || members != ALL)
#endif
#define DAEMON RANKS
#define DROPS 128
#define STAMP(word) ((word) & 127)
#ifdef BUG_ONE_SLOT
#define SLOT(rank, g) slot[2 * (rank)]
#else
#define SLOT(rank, g) slot[2 * (rank) + (g) % 2]
#endif

#define OK 0
#define TIMEOUT 1
#define DIED 2
#define LEFT 3
#define ABORTED 4
#define BROKEN 5
#define OPEN 6 /* A seat is 0 (unused), OPEN, DIED or LEFT. */

#define CODE(word) ((word) & 7)
#define FAILURE_INFO(word) ((word) >> 3) /* Its proposer plus one. */

/* The segment. */
byte slot[2 * RANKS];
byte seat[RANKS] = OPEN * (1 - LATE_OPENS);
byte verdict;
byte proposal_generation[RANKS + 1], proposal_missing[RANKS + 1];
/* An agent's report, the seat that it names as missing, and those that its service thread found
 * gone. failed_at stands for the rank's newest arrival, or the generation after that. */
byte device_error[RANKS], failed_at[RANKS], failed_named[RANKS], failed_gone[RANKS];

/* The daemon. */
bool has_segment, has_state_file;

#define SOMEONE_IS_OPEN (seat[0] == OPEN || seat[1] == OPEN || seat[RANKS - 1] == OPEN)

byte faults = FAULTS;

#include "promises.pml"
#include "verdict.pml"

/* Reads the records of those still missing, one at a time. */
inline arrivals_poll(g)
{
    do
    :: d_step { missing >> peer ->
           peer = (HAS(missing, peer) -> peer : (HAS(missing, peer + 1) -> peer + 1 : peer + 2));
           if
#ifdef BUG_THRESHOLD_INCLUSIVE
           :: STAMP(SLOT(peer, g)) >= threshold ->
#else
           :: STAMP(SLOT(peer, g)) > threshold ->
#endif
               release = MAX(release, STAMP(SLOT(peer, g)));
               droppers = droppers | (SLOT(peer, g) & DROPS -> 1 << peer : 0);
               missing = missing & ~(1 << peer)
#ifdef BUG_DEAD_COUNT_AS_ARRIVED
           :: else -> missing = (seat[peer] == DIED -> missing & ~(1 << peer) : missing)
#else
           :: else
#endif
           fi;
           peer++ }
    :: atomic { !(missing >> peer) -> peer = 0; break }
    od
}

/* Seats only ever change once, so reading them all in one step hides nothing. */
inline observe_gone(code)
{
    code = OK;
    for (each : 0 .. RANKS - 1) {
        if
        :: HAS(missing, each) && code != DIED && (seat[each] == DIED || seat[each] == LEFT) ->
            code = seat[each]
        :: else
        fi
    }
}

/* An agent learns of other ranks' device errors only once a CPU has made the verdict from them. */
inline is_broken(answer)
{
    answer = verdict != 0
}

/* Each failure lasts once it is there. So choosing any of them, or none, covers every order in
 * which the C code could read them. None also stands for the spin before the first sleep. */
inline failure_find()
{
    if
    :: failure = OK
    :: d_step { is_broken(failure); failure = (failure -> BROKEN : OK) }
    :: d_step { observe_gone(failure); skip }
    :: d_step { faults -> faults--; failure = TIMEOUT }
    fi;
    suspects = (failure == DIED || failure == LEFT -> missing : 0)
}

inline record_arrive(last)
{
    atomic {
        generation++;
        if
        :: ahead = 0
        :: SKEW -> ahead = SKEW
        fi;
#ifdef BUG_STAMP_IGNORES_RELEASE
        arrival = arrival + 1 + ahead;
#else
        arrival = threshold + 1 + ahead;
#endif
        SLOT(me, generation) = arrival | last;
        promises_on_arrival(last);
        ahead = 0
    }
}

inline generation_pass()
{
    d_step {
        promises_on_pass();
        members = members & ~droppers;
#ifdef BUG_THRESHOLD_IS_OWN_STAMP
        threshold = arrival;
#else
        threshold = release;
#endif
        release = 0;
        droppers = 0;
        failure = OK
    }
}

/* Ends with nobody missing, or with the failure that the rank fails for. */
inline barrier_await()
{
    missing = members;
    do
#if AGENTS
    :: !IS_AGENT -> verdict_collect(me)
#endif
    :: atomic { failure_find() };
#ifdef BUG_NO_LAST_POLL
       if
       :: failure != OK -> break
       :: else
       fi;
#endif
       arrivals_poll(generation);
       atomic {
#ifdef BUG_GONE_IS_READ_AFTER_ARRIVALS
           observe_gone(still_gone);
           failure = (suspects && failure != still_gone -> OK : failure);
#else
           failure = (suspects && suspects != missing -> OK : failure);
#endif
           suspects = 0;
           if
           :: !missing || failure != OK -> break
           :: else
           fi
       }
    od
}

/* States that differ only in a finished rank's variables are the same. */
#define RANK_LOCALS_CLEAR \
    generation = 0; threshold = 0; arrival = 0; members = 0; missing = 0; suspects = 0; \
    droppers = 0; release = 0; peer = 0; failure = 0

/* An agent only writes its device error. The verdict comes when its CPU calls muster_check(). */
inline failure_give_up()
{
    atomic { promises_on_failure() };
    if
    :: IS_AGENT ->
        d_step {
            failed_at[me] = generation;
            /* It reports only that it gave up, and one missing seat. */
            device_error[me] = (arrived[me] == generation -> TIMEOUT : BROKEN);
            for (each : 0 .. RANKS - 1) {
                if
                :: HAS(missing, each) && arrived[me] == generation ->
                    failed_named[me] = 1 << each;
                    failed_gone[me] = failed_gone[me] |
                                      (failure == seat[each] && IS_OWED(each, generation)) << each
                :: else
                fi
            };
            each = 0
        };
#ifdef BUG_FAILED_RANK_ARRIVES_AGAIN
        if
        :: generation < GENERATIONS && arrived[me] == generation ->
            threshold = threshold + 8; /* Its clock has moved on. */
            record_arrive(0)
        :: else
        fi;
#endif
        verdict_collect(me)
    :: else ->
#if AGENTS
        verdict_collect(me);
#endif
        atomic {
            cause = failure; info_generation = generation; info_missing = missing;
            RANK_LOCALS_CLEAR
        };
        verdict_propose(me)
    fi;
    atomic { promises_on_verdict_told() }
}

/* The daemon gives a seat in the segment that it has. Without one it makes a new one, unless its
 * state file says that ranks are still to hand theirs back. */
inline connection_open()
{
    atomic {
#ifdef BUG_OPEN_IS_NOT_HELD
        true;
#else
        has_segment || !has_state_file || !SOMEONE_IS_OPEN;
#endif
        promises_on_open();
        if
        :: !has_segment && has_state_file -> goto done /* A new incarnation: not this model's. */
        :: else -> has_segment = true; has_state_file = true; seat[me] = OPEN
        fi
    }
}

active [RANKS] proctype rank()
{
    byte me = _pid;
    byte generation, threshold, arrival, ahead;
    byte members = ALL, missing, suspects, droppers, release, peer, failure;
    VERDICT_LOCALS;

#if LATE_OPENS
    connection_open();
#endif
    {
        do
        :: generation == GENERATIONS -> break
        :: d_step { generation < GENERATIONS && faults -> faults-- }; break /* Closes early. */
        :: generation < GENERATIONS ->
            d_step {
                is_broken(failure);
#ifdef BUG_AGENT_NEVER_CHECKS
                failure = (failure && !IS_AGENT -> BROKEN : OK)
#else
                failure = (failure && (!IS_AGENT || generation % CHECK_EVERY && CHECKS_FOR_ALL) ->
                           BROKEN : OK)
#endif
            };
            if
            :: failure != OK -> /* arrival_decline() */
                d_step { generation++; missing = members & ~(1 << me) };
                arrivals_poll(generation);
                failure_give_up();
                break
            :: d_step { failure == OK && faults -> faults-- };
                record_arrive(DROPS);
                break
            :: failure == OK ->
                record_arrive(0);
                barrier_await();
                if
                :: missing -> failure_give_up(); break
                :: else -> generation_pass()
                fi
            fi
        od;
        seat[me] = LEFT
    } unless { seat[me] == DIED };
done:
    atomic { RANK_LOCALS_CLEAR; VERDICT_LOCALS_CLEAR }
}

/* Linux, the daemon, and the service thread. An abort by a rank does the same as an operator's. */
active proctype world()
{
    VERDICT_LOCALS;
end:
    do
    :: d_step { faults && seat[0] == OPEN -> faults--; seat[0] = DIED }
    :: d_step { faults && seat[1] == OPEN -> faults--; seat[1] = DIED }
#if RANKS > 2
    :: d_step { faults && seat[2] == OPEN -> faults--; seat[2] = DIED }
#endif
    :: d_step { faults && !verdict && (has_segment || !LATE_OPENS) -> faults-- };
#if AGENTS
        verdict_collect(DAEMON);
#endif
        verdict_abort(DAEMON)
#if LATE_OPENS
    :: d_step { faults && has_segment -> faults--; has_segment = false } /* A restart. */
    :: d_step { !has_segment && SOMEONE_IS_OPEN -> has_segment = true } /* hand_back() */
#endif
    od
}
