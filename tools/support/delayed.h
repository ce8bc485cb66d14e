// One rank's puts and signals, as late and as far out of order as a network may make them. A thread
// reads each put's source at one random time, and lands it at a later one.
//
// A put is complete once it has read its source, and a signal once it has landed. But if the
// environment has EPFLOW_TEST_LATE_SIGNALS, a signal that directly follows a put to its peer lands
// that many milliseconds later, and is complete from the start, as GIN allows.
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
// If `complete` is given, true is released there once the transfer is.
uint64_t delayed_add(delayed *self, transfer what, bool *complete);
uint64_t delayed_latest(delayed *self);
// Of the transfers up to `last` for one peer and channel.
bool delayed_are_complete(delayed *self, uint64_t last, int peer, int channel);
// Strong signals do not count.
bool delayed_have_landed(delayed *self);

EPF_END_C
#endif
