/* common/shm/verdict.c: a cause and failure info, each set once by compare-and-swap. */

#define VERDICT_LOCALS byte word, cause, info_generation, info_missing, failed_seat
#define VERDICT_LOCALS_CLEAR \
    word = 0; cause = 0; info_generation = 0; info_missing = 0; failed_seat = 0

inline proposal_write(proposer)
{
    d_step {
        proposal_generation[proposer] = info_generation;
        proposal_missing[proposer] = info_missing
    }
}

/* A swap only fails if the word has changed, so this makes at most the two tries of the C loop. */
inline verdict_propose(proposer)
{
    do
    :: atomic {
           word = verdict;
           if
           :: FAILURE_INFO(word) -> break
           :: else
           fi
       };
#ifndef BUG_SWAP_BEFORE_PROPOSAL
       proposal_write(proposer);
#endif
       d_step {
           if
#ifdef BUG_STORE_FOR_SWAP
           :: true ->
#else
           :: verdict == word ->
#endif
               verdict = (word -> word : cause) | (proposer + 1) << 3;
               promises_on_break()
           :: else
           fi;
           word = 0
       }
#ifdef BUG_SWAP_BEFORE_PROPOSAL
       ; proposal_write(proposer)
#endif
    od;
    /* Nobody reads a proposal that lost. Clearing it makes many states the same. */
    atomic {
        VERDICT_LOCALS_CLEAR;
        if
        :: FAILURE_INFO(verdict) != proposer + 1 -> proposal_write(proposer)
        :: else
        fi
    }
}

inline verdict_abort(proposer)
{
    d_step {
        if
        :: !verdict ->
#ifdef BUG_ABORT_SETS_FAILURE_INFO
            proposal_generation[proposer] = newest_pass + 1;
            verdict = ABORTED | (proposer + 1) << 3;
#else
            verdict = ABORTED;
#endif
            promises_on_break()
        :: else
        fi;
        skip
    }
}

/* Seats change only once, and arrivals stay, so one step for all of this hides nothing. */
inline device_error_explain()
{
    cause = device_error[failed_seat];
    info_generation = failed_at[failed_seat];
    info_missing = failed_gone[failed_seat];
#ifdef BUG_NAMED_SEAT_GIVES_CAUSE
    info_missing = info_missing | failed_named[failed_seat];
#endif
    for (each : 0 .. RANKS - 1) {
        info_missing = info_missing | (each != failed_seat && IS_OWED(each, info_generation)) << each;
        if
        :: HAS(info_missing, each) && (cause == TIMEOUT || cause == LEFT) &&
           (seat[each] == DIED || seat[each] == LEFT) -> cause = seat[each]
        :: else
        fi
    };
    info_missing = info_missing | failed_named[failed_seat]
}

inline verdict_collect(proposer)
{
    do
    :: atomic {
           if
           :: failed_seat == RANKS -> failed_seat = 0; break
           :: else
           fi;
           if
           :: device_error[failed_seat] && (device_error[failed_seat] != BROKEN || verdict) ->
               d_step { device_error_explain() };
               break
           :: else -> failed_seat++
           fi
       }
    od;
    if
    :: cause -> verdict_propose(proposer)
    :: else
    fi
}
