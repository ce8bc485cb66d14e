/* Masking, as in src/group. Any rank may be slow anywhere, and one may die anywhere. A
 * wait before the mask may time out at any moment, and so may the wait for an epoch's members.
 * Later waits time out only for a rank that has died, so a needless one is a deadlock.
 *
 * Every rank writes the same place of a window before the mask, as places are shared between ranks.
 *
 * WITHOUT_FRESH_MEMORY: a masked rank that wakes late overwrites a later step's row.
 * WITHOUT_SWAP: an epoch word is read and then written, and survivors disagree on who is dead.
 * WITHOUT_SKIPPING: a step waits for a masked rank.
 */
#define CALLS 2 /* a death during the first needs a second */
#define EVICTED 128
#define OLD_ROW 99

#ifdef WITHOUT_FRESH_MEMORY
#define MEMORY 0
#else
#define MEMORY call
#endif

byte epochs[RANKS];
byte rows[(CALLS + 1) * RANKS];
byte survivors_of[CALLS + 1]; /* as the first rank to finish each epoch's agreement found them */
/* Sets of ranks. Those that have `left` have given up on that epoch's survivors. */
byte moved[CALLS + 1], sent[CALLS + 1], left[CALLS + 1], dead;

#define EACH(peer) for (peer : 0 .. RANKS - 1)
#define HAS(set, rank) ((set) >> (rank) & 1)
#define ROW(memory, owner) rows[(memory) * RANKS + owner]
#define GONE(rank) (epochs[rank] & EVICTED)

inline swap_epoch(owner, changed) {
#ifdef WITHOUT_SWAP
    if
    :: epochs[owner] < call -> epochs[owner] = changed
    :: else
    fi
#else
    atomic { epochs[owner] = (epochs[owner] < call -> changed : epochs[owner]) }
#endif
}

inline agree_on_members() {
    survivors = 0;
    EACH(peer) {
        if
        :: epochs[peer] >= call
        :: swap_epoch(peer, (epochs[peer] | EVICTED))
        fi;
        survivors = survivors | ((epochs[peer] & ~EVICTED) >= call) << peer
    }
}

/* Gives whether all of `awaited` have come. */
inline barrier(set, awaited) {
    set = set | 1 << _pid;
    if
    :: atomic { (set & awaited) == awaited -> passed = true }
    :: atomic { survivors & (dead | left[call]) & ~set -> passed = false }
    fi
}

inline step_under_the_mask() {
    EACH(peer) {
        if
        :: HAS(survivors, peer) -> ROW(MEMORY, peer) = call
        :: else
        fi
    }
#ifdef WITHOUT_SKIPPING
    barrier(sent[call], ((1 << RANKS) - 1));
#else
    barrier(sent[call], survivors);
#endif
    assert(!passed || ROW(MEMORY, _pid) == call)
}

inline recover() {
    for (call : 1 .. CALLS) {
        swap_epoch(_pid, call);
        if
        :: (epochs[_pid] & ~EVICTED) < call -> break
        :: else
        fi;
        agree_on_members();
        atomic {
            assert(!survivors_of[call] || survivors_of[call] == survivors);
            survivors_of[call] = survivors
        }
        if
        :: GONE(_pid) -> passed = false
        :: else -> barrier(moved[call], survivors)
        fi;
        if
        :: passed -> step_under_the_mask()
        :: else
        fi;
        if
        :: passed -> break
        :: else -> left[call] = left[call] | 1 << _pid
        fi
    }
}

active [RANKS] proctype rank() {
    byte peer, call, survivors;
    bool passed;
    {
        EACH(peer) { ROW(0, peer) = OLD_ROW }
        recover()
    } unless { HAS(dead, _pid) }
}

/* The ranks are alike, but for the order in which their epoch words are read. */
active proctype fate() {
    if
    :: dead = 1
    :: dead = 1 << (RANKS - 1)
    :: skip
    fi
}
