// A rank's part in a step: its step counter, waits, summaries and faults.
#ifndef EPF_EXCHANGE_CPU_STEP_CTX_H
#define EPF_EXCHANGE_CPU_STEP_CTX_H

#include "exchange/cpu/link.h"
#include "exchange/handshake.h"

// The tokens from `first` up to `end`, of every rank, and the buffer through which they pass. A
// low-latency step has one such round, and a high-throughput step any number.
typedef struct epf_round {
    int64_t first, end;
    char *buffer;
    int64_t source_bytes; // of each source's part, where the buffer is divided by source
} epf_round;

static inline char *epf_part_of(const epf_round *round, int source) {
    return round->buffer + source * round->source_bytes;
}

// Goes through all ranks with this one last, so that peers are served first, each by another rank.
static inline int epf_nth_peer(const epf_comm *comm, int nth) {
    int peer = comm->rank + 1 + nth;
    return peer < comm->ranks ? peer : peer - comm->ranks;
}

// ---- step_ctx.c ----

// Advances the step counter, and waits until peers may be written to. False if the group is broken.
bool epf_step_begin(epf_step_ctx *ctx, const epf_step *step);
// For the receive half of a low-latency step.
void epf_step_resume(epf_step_ctx *ctx, const epf_step *step);
epf_status epf_step_refuse(const epf_step *step, epf_stream stream);

// `tokens` are those that we have for `peer`, in a step that routes. `zero_copy` may be NULL.
void epf_post_summary(const epf_step_ctx *ctx, int peer, int32_t tokens,
                      const epf_zero_copy *zero_copy);
// Waits for every rank's summary. False, on all ranks alike, if the step cannot go on.
bool epf_await_summaries(const epf_step_ctx *ctx);

// ---- wait.c ----

void epf_report(const epf_step_ctx *ctx, epf_fault_kind kind, int64_t rank, int64_t first,
                int64_t second);

// Once true for a source, it stays so for the rest of the wait.
typedef bool (*epf_condition)(const epf_step_ctx *ctx, int source, int64_t argument);

// Waits until `condition` holds for every rank. False if the group is broken, or breaks meanwhile.
bool epf_await(const epf_step_ctx *ctx, epf_condition condition, int64_t argument);

static inline bool epf_is_broken(const epf_comm *comm) {
    return __atomic_load_n(&epf_own_state(comm)->broken, __ATOMIC_RELAXED);
}

#endif
