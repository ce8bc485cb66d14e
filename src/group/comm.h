// The communicator as kernels see it, passed by value and fixed for the life of a group: who holds
// which experts, and the layout of the segment.
//
// The segment is a rank's symmetric buffer: it has the same layout on every rank, and the node's
// other ranks map it (over NVLink or PCIe on GPUs, as shared memory on the CPU). Its windows are
// the staging buffers that peers write rows into; its arena holds the caller's zero-copy arrays.
#ifndef EPF_GROUP_COMM_H
#define EPF_GROUP_COMM_H

#include "group/fault.h"
#include "group/protocol.h"

// Rows in a window begin on cache lines.
#define EPF_ROW_ALIGNMENT 128
#define EPF_VECTOR_BYTES 16

// Counted where rows and metadata are sent, while a benchmark asks for it.
typedef struct epf_traffic {
    uint64_t dispatch_rows; // payload rows that dispatch sent to other ranks
    uint64_t bytes;         // all that crossed to or from other ranks, flags included
    uint64_t remote_read_bytes;
    // The part of the first two that a network transport carried, with any padding.
    uint64_t network_rows, network_bytes;
} epf_traffic;

// A rank's private state, at the start of its segment.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the futex has its own cache line
typedef struct epf_state {
    // The step counter is double-buffered, because a block cannot tell when all others have read
    // it: a low-latency send reads one cell and writes the other, and a receive moves it back to
    // cell 0. The CPU uses cell 0 alone.
    epf_step_counter counters[2];
    epf_step_counter call_counters[EPF_OPEN_CALLS]; // as each open call's send half left it
    uint64_t first_step; // handles filled before it predate the latest reset
    // 1 + the kind of the first sticky fault. Any of the rank's work sets and reads it, relaxed.
    // Ranks that mask this one set it too.
    uint32_t broken;
    uint32_t opened; // whether the current HT step's summaries agreed
    uint32_t masks;  // whether any rank is masked
    // Zero between kernels. A block that numbers choices releases its bit after writing its
    // histogram, and the later blocks acquire it.
    uint64_t numbering;
    // The latest step to report each fault, so that one thread of a kernel fills its record.
    uint64_t reported[EPF_FAULT_KINDS];
    epf_traffic traffic;
    // Zero between kernels. The blocks of a one-launch call that have read the step counter.
    uint32_t counter_readers;
    // What epf_mapped_segments gives for the ranks that kernels reach by puts, or NULL for none.
    const char *put_headers;
    // The CPU's futex. The owner sets `sleeping` to 1 + the rank that it awaits; that rank, after a
    // flag, clears it and adds to `doorbell`. All sequentially consistent, so no wake-up is lost.
    uint32_t doorbell __attribute__((aligned(64)));
    uint32_t sleeping;
} epf_state;

// Offsets in bytes, the same on every rank. R ranks, M max_tokens, L max_local_experts, W
// rows_per_token. Those that LL steps read come last here, whatever their order in the segment.
typedef struct epf_segment_layout {
    int64_t round_flags; // uint64 [EPF_MAX_CHANNELS][R]
    int64_t flags_end;   // a reset zeroes all before it, but for counters and progress
    int64_t replies;     // int32 [experts + R]: prepare's answers, as in epf_route's remote_*
    int64_t histogram;   // int32 [experts + R], private: own choices by expert, tokens by rank
    int64_t peer_health; // epf_peer_health [R]
    int64_t zero_row;    // row_bytes, private: what a masked rank's experts give
    int64_t nodes;       // int32 [R], private: each rank's node
    int64_t window;      // window_bytes, for high-throughput steps
    int64_t arena;
    int64_t end;
    int64_t progress;  // epf_progress [R]
    int64_t summaries; // epf_summary [EPF_RING][R]
    // A low-latency row is complete once its flag holds the step's number. The sender releases the
    // flag after the row and its metadata, and the owner acquires it. The CPU does not use them: it
    // posts its summary after all rows.
    int64_t dispatch_flags; // uint64 [2][R][M]
    int64_t combine_flags;  // uint64 [2][M][W]
    int64_t counts;         // int32 [EPF_RING][R][L]: a source's choices of each local expert
    int64_t statistics;     // int32 [EPF_RING][R][max_statistics]
    int64_t peers;          // char * [R], private: each rank's segment, as mapped here
    // The low-latency windows. They are double-buffered, and indexed by the step's parity.
    int64_t metadata[2];      // [R][M] of epf_meta_bytes(max_topk)
    int64_t dispatch_rows[2]; // [R][M] of row_bytes
    int64_t combine_rows[2];  // [M][W] of row_bytes
} epf_segment_layout;

typedef struct epf_comm {
    epf_monitor *monitor;
    int64_t row_bytes; // the room for a row and its scales, a multiple of EPF_ROW_ALIGNMENT
    int64_t window_bytes;
    epf_segment_layout offsets;
    char *segment;
    int32_t rank, ranks, nodes;
    int32_t experts, identity_experts;
    int32_t first_expert, local_experts, max_local_experts;
    int32_t wide_ranks;      // those that hold max_local_experts; the others hold one fewer
    int32_t wide_end;        // the first expert that none of them holds
    uint32_t reciprocals[2]; // of the wide and narrow runs' lengths, for epf_rank_of
    int32_t max_tokens, max_topk, max_statistics;
    int32_t rows_per_token; // of an LL combine window: min(R, max_topk); invariant, max_topk
} epf_comm;

// ceil(2^24 / length) divides exactly, since both numbers are at most 2^12.
#define EPF_RECIPROCAL_SHIFT 24

EPF_INLINE int epf_rank_of(const epf_comm *comm, int expert) {
    bool narrow = expert >= comm->wide_end;
    uint64_t within = (uint32_t)(narrow ? expert - comm->wide_end : expert);
    uint32_t reciprocal = narrow ? comm->reciprocals[1] : comm->reciprocals[0];
    return (narrow ? comm->wide_ranks : 0) + (int)(within * reciprocal >> EPF_RECIPROCAL_SHIFT);
}

// -1 for an id that is not sent.
EPF_INLINE int epf_destination_of(const epf_comm *comm, int id) {
    int rank = epf_rank_of(comm, id);
    return (unsigned)id < (unsigned)comm->experts ? rank : -1;
}

// Also right for `rank` equal to the number of ranks, which gives the number of experts.
EPF_INLINE int epf_first_expert(const epf_comm *comm, int rank) {
    int narrow_ranks = rank > comm->wide_ranks ? rank - comm->wide_ranks : 0;
    return rank * comm->max_local_experts - narrow_ranks;
}

EPF_INLINE epf_state *epf_state_of(char *segment) {
    return (epf_state *)segment;
}

EPF_INLINE epf_state *epf_own_state(const epf_comm *comm) {
    return epf_state_of(comm->segment);
}

// For the links alone: each rank's segment as mapped here, or a dummy buffer.
EPF_INLINE char *const *epf_mapped_segments(const epf_comm *comm) {
    return (char *const *)(comm->segment + comm->offsets.peers);
}

EPF_INLINE epf_peer_health *epf_peer_health_of(const epf_comm *comm, int peer) {
    return (epf_peer_health *)(comm->segment + comm->offsets.peer_health) + peer;
}

EPF_INLINE bool epf_is_masked(const epf_comm *comm, int rank) {
    return epf_peer_health_of(comm, rank)->masked;
}

// These give a place in this rank's segment. A link takes it to mean the same place in a peer's.

EPF_INLINE int32_t *epf_histogram_of(const epf_comm *comm) {
    return (int32_t *)(comm->segment + comm->offsets.histogram);
}

EPF_INLINE int32_t *epf_replies_of(const epf_comm *comm) {
    return (int32_t *)(comm->segment + comm->offsets.replies);
}

EPF_INLINE epf_progress *epf_progress_of(const epf_comm *comm, int source) {
    return (epf_progress *)(comm->segment + comm->offsets.progress) + source;
}

EPF_INLINE int64_t epf_ring_place(const epf_comm *comm, uint64_t step, int source) {
    return (int)(step % EPF_RING) * comm->ranks + source;
}

EPF_INLINE epf_summary *epf_summary_of(const epf_comm *comm, uint64_t step, int source) {
    return (epf_summary *)(comm->segment + comm->offsets.summaries) +
           epf_ring_place(comm, step, source);
}

EPF_INLINE int32_t *epf_counts_of(const epf_comm *comm, uint64_t step, int source) {
    return (int32_t *)(comm->segment + comm->offsets.counts) +
           epf_ring_place(comm, step, source) * comm->max_local_experts;
}

EPF_INLINE int32_t *epf_statistics_of(const epf_comm *comm, uint64_t step, int source) {
    return (int32_t *)(comm->segment + comm->offsets.statistics) +
           epf_ring_place(comm, step, source) * comm->max_statistics;
}

EPF_INLINE uint64_t *epf_round_flag(const epf_comm *comm, int channel, int source) {
    return (uint64_t *)(comm->segment + comm->offsets.round_flags) +
           (int64_t)channel * comm->ranks + source;
}

// A window has a slot for each row that can arrive. A call packs its slots at its own row size,
// within the window of its parity. The slots of both windows can be counted in 32 bits.

EPF_INLINE int32_t epf_dispatch_slots(const epf_comm *comm) {
    return comm->ranks * comm->max_tokens;
}

EPF_INLINE int32_t epf_combine_slots(const epf_comm *comm) {
    return comm->max_tokens * comm->rows_per_token;
}

EPF_INLINE uint64_t *epf_dispatch_flags_of(const epf_comm *comm, int parity) {
    int32_t first = parity * epf_dispatch_slots(comm);
    return (uint64_t *)(comm->segment + comm->offsets.dispatch_flags) + first;
}

EPF_INLINE uint64_t *epf_combine_flag_of(const epf_comm *comm, int parity, int token, int ordinal) {
    int32_t slot = (parity * comm->max_tokens + token) * comm->rows_per_token + ordinal;
    return (uint64_t *)(comm->segment + comm->offsets.combine_flags) + slot;
}

EPF_INLINE char *epf_metadata_of(const epf_comm *comm, int parity) {
    return comm->segment + (parity ? comm->offsets.metadata[1] : comm->offsets.metadata[0]);
}

EPF_INLINE char *epf_dispatch_rows_of(const epf_comm *comm, int parity) {
    return comm->segment +
           (parity ? comm->offsets.dispatch_rows[1] : comm->offsets.dispatch_rows[0]);
}

EPF_INLINE char *epf_combine_rows_of(const epf_comm *comm, int parity) {
    return comm->segment + (parity ? comm->offsets.combine_rows[1] : comm->offsets.combine_rows[0]);
}

// The bytes of one of a channel's buffers in the high-throughput window.
EPF_INLINE int64_t epf_round_buffer_bytes(const epf_comm *comm, int channels) {
    return comm->window_bytes / ((int64_t)channels * EPF_ROUND_BUFFERS * EPF_ROW_ALIGNMENT) *
           EPF_ROW_ALIGNMENT;
}

// The least that a buffer must hold: a row from every rank, or one for every choice of a token, or
// one token's metadata from every rank.
EPF_INLINE int64_t epf_least_buffer_bytes(const epf_comm *comm) {
    int64_t batch = epf_round_up((int64_t)sizeof(epf_meta_batch) + epf_meta_bytes(comm->max_topk),
                                 EPF_ROW_ALIGNMENT);
    return epf_max(epf_max(comm->ranks, comm->max_topk) * comm->row_bytes, comm->ranks * batch);
}

#endif
