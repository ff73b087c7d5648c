/* proto/verdict.c: a cause and a scene, each set once by compare-and-swap. */

#define VERDICT_LOCALS byte word, cause, scene_generation, scene_missing, complainer
#define VERDICT_LOCALS_CLEAR \
    word = 0; cause = 0; scene_generation = 0; scene_missing = 0; complainer = 0

inline proposal_write(proposer)
{
    d_step {
        proposal_generation[proposer] = scene_generation;
        proposal_missing[proposer] = scene_missing
    }
}

/* A swap only fails if the word has changed, so this makes at most the two tries of the C loop. */
inline verdict_propose(proposer)
{
    do
    :: atomic {
           word = verdict;
           if
           :: SCENE(word) -> break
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
    /* Nobody reads a proposal that lost. To forget it makes many states the same. */
    atomic {
        VERDICT_LOCALS_CLEAR;
        if
        :: SCENE(verdict) != proposer + 1 -> proposal_write(proposer)
        :: else
        fi
    }
}

inline verdict_abort(proposer)
{
    d_step {
        if
        :: !verdict ->
#ifdef BUG_ABORT_SETS_THE_SCENE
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

inline verdict_collect(proposer)
{
    do
    :: atomic {
           if
           :: complainer == RANKS -> complainer = 0; break
           :: else
           fi;
           if
           :: complaint[complainer] && (complaint[complainer] != BROKEN || verdict) ->
               cause = complaint[complainer];
               scene_generation = failed_at[complainer];
               scene_missing = failed_missing[complainer];
               break
           :: else -> complainer++
           fi
       }
    od;
    if
    :: cause -> verdict_propose(proposer)
    :: else
    fi
}
