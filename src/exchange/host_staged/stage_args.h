// What crosses the network, and the stages of local work that write and read it. The host puts a
// step together from stages and send batches; either back end runs a stage from the same code.
#ifndef EPF_EXCHANGE_HOST_STAGED_STAGE_ARGS_H
#define EPF_EXCHANGE_HOST_STAGED_STAGE_ARGS_H

#include "comm/transport.h"
#include "exchange/handshake.h"
#include "exchange/host_staged/nodes.h"

// Every part of a message begins on a cache line.
#define EPF_LINE 64
// Rounds whose sizes the host learns at once.
#define EPF_BATCH_ROUNDS 64
// A rank writes to its node's windows for round i + 1 once the node has passed the barrier of round
// i - 1, by when every rank has read round i - 2.
#define EPF_NODE_BUFFERS 3

// ---- Messages: in every step, one from each rank to each rank of the other nodes ----

// The body that follows holds, in a step that routes, the counts and the statistics; then, in a
// low-latency step, records. Dispatch's record is a token's metadata and a row, and combine's an
// epf_sum_header and a row.
typedef struct __attribute__((aligned(EPF_LINE))) epf_message_header {
    epf_step_key key; // with step 0 from a broken rank
    uint64_t body_bytes;
    uint64_t padded_bytes; // non-zero: the sender sends and expects bodies of just this size
    int32_t tokens;        // for the reader, in a step that routes
    int32_t refused;
} epf_message_header;

typedef struct epf_sum_header {
    int32_t token, slot, ordinal;
} epf_sum_header;

// ---- Rounds: outward from a token's home to its relays, and homeward ----

// Begins every message of a round.
typedef struct __attribute__((aligned(EPF_LINE))) epf_round_header {
    uint64_t step; // 0 if the sender had failed, and the rest is void
    int32_t records;
    // Prepare's first round; the first row of each of the sender's experts follows this header.
    int32_t first_recv_token, overflowed;
} epf_round_header;

// A rank to which a relay forwards a token.
typedef struct epf_forward_target {
    int16_t rank;
    int16_t slot; // among the token's slots in a combine window
    int32_t recv_token, row;
} epf_forward_target;

// All that a relay needs to know of a token, so that it keeps nothing from step to step. Its
// targets follow, by rank. There is one for each token and node; invariant, one for each choice.
typedef struct epf_forward_header {
    int32_t token, targets;
} epf_forward_header;

// What the host fetches once a high-throughput step has opened.
typedef struct epf_open_result {
    int32_t succeeded, most_tokens;
} epf_open_result;

typedef enum epf_stage {
    // These write a few words for each item.
    EPF_STAGE_WRITE_HEADERS,
    EPF_STAGE_READ_HEADERS,
    EPF_STAGE_CHECK,
    EPF_STAGE_WRITE_OPEN_RESULT,
    EPF_STAGE_WRITE_METADATA,
    EPF_STAGE_READ_REPLIES,
    EPF_STAGE_CLEAR_SIZES,
    EPF_STAGE_COUNT,
    EPF_STAGE_WRITE_ROUND_HEADERS,
    EPF_STAGE_WRITE_FORWARDS,
    EPF_STAGE_WITHDRAW,
    // These move a row of the payload for each.
    EPF_STAGE_PACK_ROWS,
    EPF_STAGE_UNPACK_ROWS,
    EPF_STAGE_SEND_OUT,
    EPF_STAGE_FAN_OUT,
    EPF_STAGE_RECEIVE,
    // These make a sum for each.
    EPF_STAGE_PACK_SUMS,
    EPF_STAGE_UNPACK_SUMS,
    EPF_STAGE_SUM_FOR_RELAY,
    EPF_STAGE_SUM_NODE,
    EPF_STAGE_SUM_AT_HOME,
    EPF_STAGE_ZERO
} epf_stage;

// The send and receive buffers of a step's messages: a header and a body for each rank, each way.
typedef struct epf_message_buffers {
    epf_message_header *out_headers, *in_headers;
    char *send_bodies, *recv_bodies;
    int64_t body_stride;
} epf_message_buffers;

// The send and receive buffers of a high-throughput step's rounds. They are
// double-buffered; a set has `buffers` outward ones and as many homeward ones. Rows use one for
// each node and then one for each relay slot. Metadata leaves from a rank's outward buffer and
// comes into its homeward one.
typedef struct epf_round_layout {
    char *memory;
    int64_t outward_bytes, homeward_bytes;
    int64_t node_buffer_bytes; // of one of the EPF_NODE_BUFFERS in the segment's window
    int32_t *sizes;            // [buffers][size_rounds]: each round's forwarding headers
    int32_t size_rounds;
    int32_t channels; // rounds that are under way side by side, each with buffers of its own
    int32_t buffers;
    int32_t tokens; // of each source, in a round
} epf_round_layout;

typedef struct epf_stage_args {
    epf_stage stage;
    epf_node_map map;
    const epf_step_counter *counter;
    bool ahead; // the step has yet to advance `counter`
    bool refuses;
    bool checks_headers;
    bool leaves_rows;      // in the receive buffers, for the receive half that follows at once
    uint64_t padded_bytes; // as in epf_message_header
    epf_async_error *async_error;
    epf_open_result *open_result;
    char *scratch; // a row, for the CPU
    epf_message_buffers buffers;
    epf_round_layout layout;

    // A message is a prefix and records; a record is a tag and, in most, a row.
    int32_t prefix_bytes, header_bytes, record_bytes;
    const int32_t *statistics;
    int32_t statistics_count;

    int32_t round;
    int32_t rounds;                 // in the batch, for counting
    int32_t outward, homeward;      // the send batch's rounds, or -1
    uint64_t sent_rows, sent_bytes; // since the last check

    epf_payload payload;
    epf_sum sum;
} epf_stage_args;

EPF_INLINE char *epf_buffer_set(const epf_round_layout *layout, int round) {
    return layout->memory +
           round % (2 * layout->channels) *
               (layout->buffers * (layout->outward_bytes + layout->homeward_bytes));
}

EPF_INLINE char *epf_outward_buffer(const epf_round_layout *layout, int round, int buffer) {
    return epf_buffer_set(layout, round) + buffer * layout->outward_bytes;
}

EPF_INLINE char *epf_homeward_buffer(const epf_round_layout *layout, int round, int buffer) {
    return epf_buffer_set(layout, round) + layout->buffers * layout->outward_bytes +
           buffer * layout->homeward_bytes;
}

// The stages' link within the node, where all memory is mapped. Other nodes get only messages.
EPF_INLINE char *epf_node_segment(const epf_comm *comm, int rank) {
    return epf_mapped_segments(comm)[rank];
}

EPF_INLINE char *epf_node_buffer(const epf_comm *comm, const epf_stage_args *args, int rank) {
    return epf_node_segment(comm, rank) + comm->offsets.window +
           args->round % (EPF_NODE_BUFFERS * args->layout.channels) *
               args->layout.node_buffer_bytes;
}

// A round of metadata goes straight to each rank: within the node, into its window.

EPF_INLINE char *epf_metadata_to(const epf_comm *comm, const epf_stage_args *args, int rank) {
    return epf_is_internode(&args->map, rank)
               ? epf_outward_buffer(&args->layout, args->round, rank)
               : epf_node_buffer(comm, args, rank) + comm->rank * args->layout.outward_bytes;
}

EPF_INLINE char *epf_metadata_from(const epf_comm *comm, const epf_stage_args *args, int source) {
    return epf_is_internode(&args->map, source)
               ? epf_homeward_buffer(&args->layout, args->round, source)
               : epf_node_buffer(comm, args, comm->rank) + source * args->layout.outward_bytes;
}

// For how many of `metadata` tokens the current round carries it.
EPF_INLINE int32_t epf_metadata_in_round(const epf_stage_args *args, int64_t metadata) {
    return (int32_t)epf_max(
        epf_min(metadata - (int64_t)args->round * args->layout.tokens, args->layout.tokens), 0);
}

// What the network needs of a back end beyond its epf_exchange_backend. Work that is "live" is
// skipped once the group is broken or the high-throughput step has failed.
typedef struct epf_network_backend {
    // `items` is about how many the stage has.
    epf_status (*run)(const epf_step *step, const epf_stage_args *args, int64_t items,
                      epf_stream stream);
    // Before an HT step opens: fills the segment's histogram, and the route's choices if any.
    epf_status (*choose)(const epf_step *step, const epf_routing *routing, epf_stream stream);
    // Begins an HT step, exchanges the summaries, and sets `opened`. One pointer is NULL.
    epf_status (*open)(const epf_step *step, const epf_routing *routing,
                       const epf_zero_copy *zero_copy, epf_stream stream);
    // Live. The ranks of the node wait for each other's writes and reads of the current round.
    epf_status (*node_barrier)(const epf_step *step, const epf_stage_args *args, epf_stream stream);
    // Live. Places the rows that will come, and writes the replies into the first round's headers.
    epf_status (*reply)(const epf_step *step, const epf_stage_args *args, epf_stream stream);
    epf_status (*receive_metadata)(const epf_step *step, const epf_stage_args *args,
                                   const epf_receipt *receipt,
                                   epf_stream stream); // live
    epf_status (*end_routing)(const epf_step *step, const epf_stage_args *args,
                              const epf_receipt *receipt, epf_stream stream);
    epf_status (*zero_gaps)(const epf_step *step, const epf_stage_args *args,
                            epf_stream stream); // live

    // The most that a round's message should hold.
    int64_t message_bytes;
    // Its receive halves take `internode_rows`, and it packs a rank's sums in token order.
    bool reads_in_place;
} epf_network_backend;

EPF_BEGIN_C
extern const epf_network_backend epf_cpu_network;
extern const epf_network_backend epf_cuda_network;
EPF_END_C

#endif
