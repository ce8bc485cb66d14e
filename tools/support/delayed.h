// One rank's puts and signals, as late and as far out of order as a network may make them. A thread
// reads each put's source at one random time, and lands it at a later one.
#ifndef EPF_SUPPORT_DELAYED_H
#define EPF_SUPPORT_DELAYED_H

#include "core/common.h"

EPF_BEGIN_C

// A put if it has bytes, and then or else a signal if it `adds`.
typedef struct transfer {
    int32_t peer, channel;
    int32_t source_region, region, word_region; // for the owner's use
    bool adds;
    bool strong; // its signal follows the earlier puts to that peer and channel
    int64_t from, to, bytes, word;
    uint64_t amount;
} transfer;

// The thread calls both.
typedef struct delayed_ends {
    void *context;
    void (*read)(void *context, const transfer *put, char *data);
    void (*land)(void *context, const transfer *what, const char *data);
    int64_t usual_delay_ns; // the most for each of the two; one in 16 is up to 20 times that
} delayed_ends;

typedef struct delayed delayed;

delayed *delayed_create(delayed_ends ends, uint64_t seed);
// Lands what is left first.
void delayed_destroy(delayed *self);

// Any thread may call the rest. Transfers are numbered from 1.
uint64_t delayed_add(delayed *self, transfer what);
uint64_t delayed_latest(delayed *self);
// Of the transfers with these numbers, for one peer and channel or with -1 for all: whether each
// put has read its source, and each signal has landed.
bool delayed_are_complete(delayed *self, uint64_t first, uint64_t last, int peer, int channel);
bool delayed_have_landed(delayed *self);

EPF_END_C
#endif
