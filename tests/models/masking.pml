/* Masking, as in src/group. Any rank may be slow anywhere, and one may die anywhere. A
 * wait before the mask may time out at any moment, and so may the patience of a roll call. Later
 * waits time out only for a rank that has died, so a needless one is a deadlock.
 *
 * Every rank writes the same place of a window before the mask, as places are shared between ranks.
 *
 * WITHOUT_FRESH_MEMORY: a masked rank that wakes late overwrites a later step's row.
 * WITHOUT_SWAP: a seat is read and then written, and survivors disagree on who is dead.
 * WITHOUT_SKIPPING: a step waits for a masked rank.
 */
#define CALLS 2 /* a death during the first needs a second */
#define TAKEN_AWAY 128
#define OLD_ROW 99

#ifdef WITHOUT_FRESH_MEMORY
#define MEMORY 0
#else
#define MEMORY call
#endif

byte seats[RANKS];
byte rows[(CALLS + 1) * RANKS];
byte survivors_of[CALLS + 1]; /* as the first rank to finish each roll call found them */
/* Sets of ranks. Those that have `left` have given up on that roll call's survivors. */
byte moved[CALLS + 1], sent[CALLS + 1], left[CALLS + 1], dead;

#define EACH(peer) for (peer : 0 .. RANKS - 1)
#define HAS(set, rank) ((set) >> (rank) & 1)
#define ROW(memory, owner) rows[(memory) * RANKS + owner]
#define GONE(rank) (seats[rank] & TAKEN_AWAY)

inline change_seat(owner, changed) {
#ifdef WITHOUT_SWAP
    if
    :: seats[owner] < call -> seats[owner] = changed
    :: else
    fi
#else
    atomic { seats[owner] = (seats[owner] < call -> changed : seats[owner]) }
#endif
}

inline call_roll() {
    survivors = 0;
    EACH(peer) {
        if
        :: seats[peer] >= call
        :: change_seat(peer, (seats[peer] | TAKEN_AWAY))
        fi;
        survivors = survivors | ((seats[peer] & ~TAKEN_AWAY) >= call) << peer
    }
}

/* Gives whether all of `awaited` have come. */
inline meet(set, awaited) {
    set = set | 1 << _pid;
    if
    :: atomic { (set & awaited) == awaited -> met = true }
    :: atomic { survivors & (dead | left[call]) & ~set -> met = false }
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
    meet(sent[call], ((1 << RANKS) - 1));
#else
    meet(sent[call], survivors);
#endif
    assert(!met || ROW(MEMORY, _pid) == call)
}

inline recover() {
    for (call : 1 .. CALLS) {
        change_seat(_pid, call);
        if
        :: (seats[_pid] & ~TAKEN_AWAY) < call -> break
        :: else
        fi;
        call_roll();
        atomic {
            assert(!survivors_of[call] || survivors_of[call] == survivors);
            survivors_of[call] = survivors
        }
        if
        :: GONE(_pid) -> met = false
        :: else -> meet(moved[call], survivors)
        fi;
        if
        :: met -> step_under_the_mask()
        :: else
        fi;
        if
        :: met -> break
        :: else -> left[call] = left[call] | 1 << _pid
        fi
    }
}

active [RANKS] proctype rank() {
    byte peer, call, survivors;
    bool met;
    {
        EACH(peer) { ROW(0, peer) = OLD_ROW }
        recover()
    } unless { HAS(dead, _pid) }
}

/* The ranks are alike, but for the order in which a roll call goes through them. */
active proctype fate() {
    if
    :: dead = 1
    :: dead = 1 << (RANKS - 1)
    :: skip
    fi
}
