/* The switch of plans under running steps, as in src/balance/migrate/control_plane.h. Each rank has a serving
 * and a staging slot, which swap roles at every switch: plan p is served from slot p % 2. A rank's
 * thread fills the staging slot and votes, while its steps go on. A step's routing may fail on any
 * rank, which then sees no reports.
 *
 * WITHOUT_VOTES: a rank switches once its own slot is filled, and sends tokens to an unfilled one.
 * WITHOUT_SETTLING: a slot is reused after the rank's own switch, under a peer that missed it.
 */
#define SWITCHES 2
#define FAILURES 2
#define HALF_WRITTEN 255

typedef report {
    byte posted, delivered /* a rank routes by the plan of its latest delivered vote */
}
typedef member {
    byte slots[2];
    byte voted;   /* by the thread */
    byte acknowledged; /* by the end of a step */
    report current;
    report sent[2]; /* by the step's parity */
    byte begun      /* steps, modulo 4 */
}
member ranks[RANKS];
byte failures, finished_threads;

#define EACH(peer) for (peer : 0 .. RANKS - 1)
#define OWN ranks[me]
#define SENT(peer) ranks[peer].sent[OWN.begun % 2]
#define HAS_BEGUN(peer) ((ranks[peer].begun + 1) % 4 != OWN.begun)
#define ALL_HAVE_BEGUN (HAS_BEGUN(0) && HAS_BEGUN(1) && HAS_BEGUN(RANKS - 1))

inline end_step() {
    delivered = true;
    acknowledged = true;
    EACH(peer) {
#ifndef WITHOUT_VOTES
        delivered = delivered && SENT(peer).posted == OWN.current.posted;
#endif
#ifndef WITHOUT_SETTLING
        acknowledged = acknowledged && SENT(peer).delivered == OWN.current.posted;
#endif
        skip
    }
    if
    :: OWN.current.delivered != OWN.current.posted ->
       OWN.current.delivered = (delivered -> OWN.current.posted : OWN.current.delivered)
    :: OWN.current.delivered == OWN.current.posted && (acknowledged || OWN.acknowledged == OWN.current.posted) ->
       OWN.acknowledged = OWN.current.posted;
       OWN.current.posted = OWN.voted
    :: else
    fi;
    delivered = false;
    acknowledged = false;
    peer = 0
}

proctype steps(byte me) {
    byte peer;
    bool delivered, acknowledged;
    do
    :: d_step {
           OWN.begun = (OWN.begun + 1) % 4;
           SENT(me).posted = OWN.current.posted;
           SENT(me).delivered = OWN.current.delivered
       }
       if
       :: d_step {
              ALL_HAVE_BEGUN;
              EACH(peer) { assert(OWN.slots[SENT(peer).delivered % 2] == SENT(peer).delivered) }
              end_step()
          }
       :: d_step { ALL_HAVE_BEGUN && failures < FAILURES -> failures++ }
       fi
    od
}

proctype thread(byte me) {
    byte plan;
    for (plan : 1 .. SWITCHES) {
        OWN.slots[plan % 2] = HALF_WRITTEN;
        d_step { OWN.slots[plan % 2] = plan; OWN.voted = plan }
        OWN.acknowledged == plan
    }
    finished_threads++
}

init {
    byte peer;
    atomic {
        EACH(peer) { ranks[peer].slots[1] = HALF_WRITTEN; run steps(peer); run thread(peer) }
    }
}

/* Steps never end, so a deadlock would show as threads that wait for ever. */
ltl all_plans_come_into_force { <> (finished_threads == RANKS) }
