// A group that spans nodes. Its back end wraps the CPU's or CUDA's, which serves the ranks of this
// node, and finds the others' summaries and rows in its own segment as if they shared memory. What
// it writes for a rank of another node goes to a dummy buffer. docs/scaling.md has the rest.
#ifndef EPF_EXCHANGE_HOST_STAGED_NETWORK_H
#define EPF_EXCHANGE_HOST_STAGED_NETWORK_H

#include "comm/bootstrap.h"
#include "comm/segment.h"
#include "exchange/gpu_initiated/link.h"
#include "group/group.h"

// What the host reads of the back end's work, once it has waited for the stream.
typedef struct epf_host_mirror {
    epf_async_error async_error;
    epf_open_result open_result;
    epf_message_header out_headers[EPF_MAX_RANKS], in_headers[EPF_MAX_RANKS];
    int32_t sizes[]; // as in epf_round_layout
} epf_host_mirror;

// A step whose messages have been posted, and not yet read.
typedef struct epf_pending_step {
    bool open;
    bool eager; // the bodies went with the headers
    epf_step step;
    epf_stage_args args;
} epf_pending_step;

struct epf_network {
    epf_transport_ctx ctx; // first, so that its callbacks find the rest
    epf_group *group;
    int64_t asked_ns;  // when the config's `interrupted` last was
    int64_t paused_ns; // when the latest pause began
    const epf_transport_ops *ops;
    void *state;
    const epf_exchange_backend *local;
    epf_exchange_backend exchange; // `local`, with every collective step replaced
    const epf_network_backend *backend;

    int32_t tables[4 * EPF_MAX_RANKS + 1];
    epf_node_map map; // on the host
    int32_t most_relay_slots;
    int32_t most_shared_relay_slots; // of a relay that has other ranks on its node; may be 0

    epf_segment *segment;
    bool segment_in_use; // by a transport that has been closed
    epf_host_mirror *mirror;
    epf_stage_args base_args; // what all stages share

    epf_pending_step pending;
    epf_message sends[2 * EPF_MAX_RANKS], receives[2 * EPF_MAX_RANKS];
    epf_send_batch batch;
    bool under_way;

    // With a transport that has a link, in place of all that serves messages.
    epf_link link;
    int32_t refused_steps;               // that the peers have not been told are finished
    int32_t member_nodes[EPF_MAX_RANKS]; // after a mask, the transport context's `nodes`
};

// ---- network.c ----

// A masked rank's node is -1.
void epf_build_node_map(epf_network *network, const epf_comm *comm, const int32_t *nodes);
void epf_close_transport(epf_network *network);
// `map`, with its arrays in a copy of a network's `tables`.
epf_node_map epf_node_map_at(const int32_t *tables, int ranks, epf_node_map map);

// ---- batch.c ----

epf_status epf_run_stage(const epf_step *step, epf_stage_args *args, epf_stage stage, int64_t items,
                         epf_stream stream);
bool epf_has_async_error(const epf_network *network);
// Whether the host must do without the sizes of messages.
bool epf_must_pad(const epf_network *network, epf_stream stream);
// Into the mirror, in stream order.
epf_status epf_fetch(const epf_network *network, void *to, const void *from, size_t bytes,
                     epf_stream stream);
// Puts a message, unless it is empty, into the next send batch.
void epf_batch_add_send(epf_network *network, epf_stage_args *args, int peer, char *data,
                        int64_t bytes);
void epf_batch_add_receive(epf_network *network, int peer, char *data, int64_t bytes);
epf_status epf_batch_start(epf_network *network, epf_stream stream);
epf_status epf_batch_finish(epf_network *network, epf_stream stream);
// Finishes, and turns what went wrong into the step's faults.
epf_status epf_batch_check(const epf_step *step, epf_stage_args *args, epf_stream stream);

// ---- messages.c ----

void epf_network_set_ll_steps(epf_exchange_backend *backend);
// Completes the pending step's transfers and unpacks its messages. Does nothing if there is none.
epf_status epf_complete_pending(epf_network *network, epf_stream stream);
// For a high-throughput step that has yet to open. `routing` is NULL unless it routes.
epf_status epf_exchange_messages(const epf_step *step, const epf_routing *routing,
                                 epf_stream stream);
// The most that a body holds.
int64_t epf_max_body_bytes(const epf_comm *comm, bool invariant);

// ---- rounds.c ----

void epf_network_set_ht_steps(epf_exchange_backend *backend);
// For rounds that a kernel runs: lays out the largest that fit, for as many channels as fit.
void epf_plan_channels(const epf_step *step, epf_stage_args *args);
// The least window with which every step fits.
int64_t epf_least_network_window(const epf_network *network, const epf_comm *comm);

#endif
