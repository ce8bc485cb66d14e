// Work is timed in laps of several calls. No rank gets far without its peers, so a lap lasts from
// when the last stream begins it until the last stream ends it. On the CPU a stream is a thread.
#ifndef EPF_BENCH_LAPS_H
#define EPF_BENCH_LAPS_H

#include <epflow/core.h>

// Ranks that wait for each other must not share a hardware queue. Streams that are made in a row
// get different ones; those made after others have come and gone, as in a group's creation, may
// not. So these are made when first asked for, and kept.
epf_stream lasting_stream(epf_backend backend, int index);

typedef struct lap_timer {
    epf_backend backend;
    int streams;
    void (*lap)(const void *context, int stream); // puts its work on that lasting stream
    // Waits for all streams, and ends the program if their work has failed. Optional for
    // median_lap_us on the CPU or on one stream.
    void (*finish)(const void *context);
    const void *context;
} lap_timer;

// Of up to 100 laps, after an untimed one.
double median_lap_us(const lap_timer *timer, int laps);
// The same, of as many laps as fit `budget_us`, and at least 5.
double budgeted_lap_us(const lap_timer *timer, bool as_graphs, double budget_us);

#endif
