// GPU-initiated networking: the exchange's kernels put rows into the segments of other nodes' ranks
// themselves, so the host neither waits nor learns a size. This is what the library and a plug-in
// give each other. net.cuh has what the kernels ask of the network, and put_link.cuh the protocol.
#ifndef EPF_EXCHANGE_GPU_INITIATED_LINK_H
#define EPF_EXCHANGE_GPU_INITIATED_LINK_H

#include "exchange/host_staged/stage_args.h"

EPF_BEGIN_C

// The room in a segment for the transport's own use: so much, and so much for each rank.
#define EPF_NET_BYTES 2048
#define EPF_NET_RANK_BYTES 128

typedef struct epf_net_traits {
    // A signal follows all earlier puts on its channel. Without that, each put signals for itself.
    bool strong_signals;
    // The GPU does not order the network's writes by itself, so rows need net_acquire.
    bool needs_acquire;
} epf_net_traits;

// Private: what this rank has sent one peer. A network's signals can only add, so these hold what
// the peer's words will come to.
typedef struct epf_link_peer {
    uint64_t summary_flags[EPF_RING];
    uint64_t finished; // 0 before the first
    uint64_t refused;
    uint64_t posted_flag; // of the summary that goes out as the kernel ends
    uint64_t puts;        // of this step, where signals are weak
    uint64_t signalled;   // the sum of all of net_signal's amounts that were not dropped
} epf_link_peer;

// The link's part of the segment, which follows the arena. Kernels take this by value.
typedef struct epf_link {
    epf_net_traits traits;
    int32_t combine_tokens; // the received tokens that a combine's send buffer has room for
    // Laid out as the segment is up to its first rows, but indexed by destination: the source of
    // the puts of summaries, counts, statistics and token metadata.
    char *headers;
    char *send_rows[2][2];  // by a low-latency step's kind and parity; a slot has row_bytes
    void *net;              // the transport's
    const int32_t *indices; // [R]: each rank's number in the transport
    epf_link_peer *peers;   // [R]
    uint32_t *ended_blocks; // zero between kernels
    // High throughput, each [2][EPF_MAX_CHANNELS][R]: the outward and homeward messages that have
    // come from a peer's channel, which adds 1 after each, and those that the same channel here has
    // acquired.
    uint64_t *arrived, *acquired;
} epf_link;

// Kernels that a plug-in has linked with its network. It has a GPU runtime of its own, and so its
// own message for a failure.
typedef struct epf_link_steps {
    const char *(*last_error)(void);
    epf_status (*preload)(void);
    epf_status (*dispatch_send)(const epf_step *step, const epf_link *link,
                                const epf_routing *routing, const epf_payload *payload,
                                epf_stream stream);
    epf_status (*combine_send)(const epf_step *step, const epf_link *link, const epf_sum *sum,
                               epf_stream stream);
    // Only if the link `needs_acquire`, before a receive half: waits for the call's puts.
    epf_status (*acquire)(const epf_step *step, const epf_link *link, epf_stream stream);
    // As epf_cuda_open_step.
    epf_status (*open)(const epf_step *step, const epf_link *link, const epf_routing *routing,
                       const epf_zero_copy *zero_copy, epf_stream stream);
    // Tells the peers that the step is refused, but not yet that it is finished.
    epf_status (*refuse)(const epf_step *step, const epf_link *link, epf_stream stream);
    // With no call open: finishes the latest `refused_steps`, once the peers' puts have landed.
    epf_status (*finish_refused)(const epf_step *step, const epf_link *link, int32_t refused_steps,
                                 epf_stream stream);
} epf_link_steps;

typedef struct epf_link_rounds {
    epf_status (*preload)(void);
    // All rounds of a high-throughput step that has opened. `receipt` is prepare's.
    epf_status (*run)(const epf_step *step, const epf_link *link, const epf_stage_args *args,
                      const epf_receipt *receipt, epf_stream stream);
} epf_link_rounds;

extern const epf_link_steps epf_put_steps;
extern const epf_link_rounds epf_put_rounds; // needs strong signals

typedef struct epf_link_ops {
    // Optional, for a transport that puts only into memory of its own: a rank's segment, of the
    // context's `memory_bytes`, as mapped here. NULL if it is not.
    char *(*segment_of)(void *state, int rank);
    // Collective. Lets the peers put into `segment`, and fills `net`, which lies in it.
    epf_status (*attach)(void *state, char *segment, void *net, epf_net_traits *traits);
    const epf_link_steps *steps;
    const epf_link_rounds *rounds; // NULL: low latency alone
} epf_link_ops;

EPF_END_C
#endif
