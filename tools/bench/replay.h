// A call that sends and receives in one launch cannot run in lockstep. Instead rank 0 repeats one
// round trip alone, with all that its peers send in it already in its segment.
//
// A flag holds its step's number (protocol.h), and a receive may change nothing that was sent but
// the counts. So a rank whose step counters and counts are set back finds its rows ready again.
// 1. All ranks make the round trip in lockstep, by halves.
// 2. Rank 0's flags and windows are wiped, and the peers repeat it. Rank 0's flags and counts then
//    show only what the peers sent, and are saved.
// 3. The peers' flags and windows are wiped, and rank 0 repeats it with whole calls, any number of
//    times. Each starts from the saved flags, so it still awaits its own rows.
// 4. The peers repeat it once more. Their outputs now come from what those calls sent.
#ifndef EPF_BENCH_REPLAY_H
#define EPF_BENCH_REPLAY_H

#include "group/group.h"

#define REPLAY_TIMED "rank 0, peers' rows and flags in place"

typedef struct step_replay {
    int ranks;
    epf_group *groups[EPF_MAX_RANKS];
    // The round trip of the ranks from `first` on, on lasting stream 0: dispatch's send half, and
    // then all the rest, which the second waits for.
    void (*send)(const void *context, int first);
    void (*finish)(const void *context, int first);
    const void *context;
    int wiped_byte; // of the windows' rows

    void *counters, *flags; // on the back end: rank 0's, as its round trip begins
    uint64_t sent_bytes;    // by rank 0 to its peers
} step_replay;

// Parts 1 and 2, once the fields above these are set.
void replay_make_step(step_replay *replay);
void replay_save_flags(step_replay *replay);
// Part 3 begins with the first. The second comes before each of rank 0's round trips.
void replay_wipe_peers(const step_replay *replay);
void replay_rewind(const step_replay *replay);
// Part 4.
void replay_peers(const step_replay *replay);
void replay_free(const step_replay *replay);

#endif
