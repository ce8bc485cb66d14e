/* The reuse of low-latency windows and of the ring of summaries, as in src/group/protocol.h and
 * src/exchange/calls.c. Ranks make any common sequence of dispatches and combines, and each splits
 * them into halves and orders those as it likes. A row or a summary is the number of its step.
 * A send reaches all peers at once, which keeps the search short.
 *
 * WITHOUT_FINISHED: a send does not wait for its prerequisite, and overwrites an unread row.
 * WITHOUT_LAG: a rank reports a step as finished while it is still open.
 */
#define RING 4
#define STEPS (RANKS == 2 -> 7 : 5)
#define MOST_STEPS 7

typedef inbox {
    byte finished[RANKS];
    byte summaries[RING * RANKS];
    byte rows[4 * RANKS]
}
inbox segments[RANKS];

byte windows[MOST_STEPS + 1]; /* of each step: 2 * kind + parity */

#define EACH(peer) for (peer : 0 .. RANKS - 1)
#define SUMMARY(owner, step, source) segments[owner].summaries[(step) % RING * RANKS + source]
#define ROW(owner, step, source) segments[owner].rows[windows[step] * RANKS + source]
#define SHARES_WINDOW(step, back) (step > back && windows[step - back] == windows[step])
#define PREREQUISITE(step) \
    (step - (SHARES_WINDOW(step, 2) -> 2 : (SHARES_WINDOW(step, 3) -> 3 : RING)))
#define HAS_FINISHED(peer) (segments[me].finished[peer] >= PREREQUISITE(latest))
#define HAS_POSTED(step, peer) (peer == me || SUMMARY(me, step, peer) >= step)

inline tell_finished(step) {
    d_step {
        EACH(peer) { segments[peer].finished[me] = step }
    }
}

/* `before` says whether the step before this one is open. */
inline send() {
#ifdef WITHOUT_LAG
    tell_finished(latest - 1);
#else
    tell_finished(latest - 1 - before);
#endif
#ifndef WITHOUT_FINISHED
    HAS_FINISHED(0) && HAS_FINISHED(1) && HAS_FINISHED(RANKS - 1);
#endif
    d_step {
        EACH(peer) {
            ROW(peer, latest, me) = (peer == me -> 0 : latest);
            SUMMARY(peer, latest, me) = (peer == me -> 0 : latest)
        }
    }
}

/* What has been read is cleared, which merges states that differ only in their past. */
inline receive(step) {
    d_step {
        HAS_POSTED(step, 0) && HAS_POSTED(step, 1) && HAS_POSTED(step, RANKS - 1);
        EACH(peer) {
            assert(peer == me || (ROW(me, step, peer) == step && SUMMARY(me, step, peer) == step));
            ROW(me, step, peer) = 0;
            SUMMARY(me, step, peer) = 0
        }
    }
}

proctype rank(byte me) {
    byte latest, peer = RANKS;
    bool before, last; /* which of the two latest steps are open */
    bool owes_news;    /* the latest send could not report the step before it */
    do
    :: d_step { latest < STEPS && !before -> latest++; before = last; owes_news = last; last = true }
       send()
    :: before ->
       receive(latest - 1);
       before = false
    :: last ->
       if
       :: owes_news && !before -> tell_finished(latest - 1)
       :: else
       fi;
       receive(latest);
       last = false
    :: latest == STEPS && !before && !last -> break
    od
}

init {
    byte step, kind, peer;
    bit parities[2];
    atomic {
        for (step : 1 .. STEPS) {
            /* The kinds are alike, so the first may as well be a dispatch. */
            if
            :: kind = 0
            :: step > 1 -> kind = 1
            fi;
            windows[step] = 2 * kind + parities[kind];
            parities[kind] = 1 - parities[kind]
        }
        EACH(peer) { run rank(peer) }
    }
}
