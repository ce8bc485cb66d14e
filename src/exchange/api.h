// The exchange's API layer: it checks the caller's arguments, keeps the order of calls, and hands
// steps to the group's back end (epf_exchange_backend).
#ifndef EPF_EXCHANGE_API_H
#define EPF_EXCHANGE_API_H

#include "core/arrays.h"
#include "core/overlap.h"
#include "exchange/step.h"
#include "group/group.h"

// ---- calls.c ----

// A low-latency call whose send half has been launched, with all that its receive half needs.
typedef struct epf_open_call {
    bool open;
    bool in_place;   // its handle is
    uint64_t number; // epf_calls.steps, once it had been counted
    epf_step step;
    epf_receipt receipt;
    int32_t statistics_count;
    epf_payload payload;
    epf_sum sum;
} epf_open_call;

// A low-latency dispatch whose rows are in one of the two windows.
typedef struct epf_recent_dispatch {
    const epf_route_header *handle; // NULL if it was refused
    bool awaits_combine;            // it was in place, and has not been combined
    uint64_t refused_combine;       // the number of the latest that was refused meanwhile, or 0
} epf_recent_dispatch;

// The host's view of the order of calls. All zero at creation and after a reset.
struct epf_calls {
    uint64_t steps; // made by the host; replays of a graph are not among them
    uint8_t counter_cell;
    epf_open_call slots[EPF_OPEN_CALLS];
    epf_recent_dispatch dispatched[2]; // the latest first
    uint64_t received;                 // the highest number of a step that has waited for the peers
};

// A public call under way.
typedef struct epf_call {
    epf_group *group;
    epf_stream stream;
    bool low_latency;
    bool in_place, one_launch; // by the handle's flags
    int previous_device;
    uint64_t tag;  // the handle's
    epf_step step; // what all of its steps share
} epf_call;

// Fails only if there is no group or device, and so no way to tell the peers. Otherwise
// epf_call_leave must follow.
epf_status epf_call_enter(epf_call *call, epf_group *group, const epf_handle *handle,
                          epf_stream stream);
// Returns `status`, or on the CPU the first fault of the call's steps.
epf_status epf_call_leave(epf_call *call, epf_status status);
// For a send half, whose faults epf_receive reports.
epf_status epf_call_leave_open(epf_call *call, epf_status status);

// Whether the open calls (sent, but not yet received) allow this one. An `alone` call allows none.
epf_status epf_call_check_order(const epf_call *call, bool alone);

// Only low-latency calls come in halves.
epf_status epf_require_halves(const epf_call *call);

// Uses up a step and tells the peers that it is refused, so that step numbers stay equal on all
// ranks. `kind` matters only in low latency, where it decides which window is next.
void epf_call_refuse(epf_call *call, epf_step_kind kind);

// Counts a step, and returns it with its signature. `params` is a hash of the sizes and modes that
// ranks must agree on, beyond the handle's.
epf_step epf_call_next_step(epf_call *call, epf_step_kind kind, epf_dtype dtype, uint64_t params);

// Once the latest step has been launched with its waits, and so has no receive half to come.
void epf_call_note_whole(const epf_call *call);
// Whether a whole low-latency call of `aligned` rows goes to the back end as one.
bool epf_call_is_one_launch(const epf_call *call, bool aligned);

// Once a low-latency send half is launched: remembers it, for epf_call_receive.
epf_open_call *epf_call_open(epf_call *call, const epf_step *step);
// Makes the open call's step that of its receive half, which the second also runs.
void epf_call_close(epf_call *call, epf_open_call *open);
epf_status epf_call_receive(epf_call *call, epf_open_call *open);
// Does nothing if the receipt asks for none of the sender's side.
epf_status epf_describe_sends(const epf_call *call, const epf_receipt *receipt);

static inline uint64_t epf_hash(uint64_t hash, uint64_t value) {
    hash = (hash + value + 0x9e3779b97f4a7c15u) * 0xbf58476d1ce4e5b9u;
    hash = (hash ^ (hash >> 29)) * 0x94d049bb133111ebu;
    return hash ^ (hash >> 32);
}

// ---- handle.c ----

// Fills the call's route, SM budget and tag from the handle, and in the second, its memory.
epf_status epf_read_handle_shape(epf_call *call, const epf_handle *handle);
epf_status epf_read_handle(epf_call *call, const epf_handle *handle);

// ---- arguments.c ----

// epf_read_matrix, for rows that steps move.
epf_status epf_read_rows(const char *name, const void *data, int64_t rows, int64_t columns,
                         int element_bytes, int64_t stride, epf_rows *result);
epf_status epf_require_room(const epf_call *call, int64_t hidden, epf_dtype dtype,
                            int64_t wire_bytes);
epf_status epf_read_routing(const epf_call *call, const epf_routing *theirs, epf_routing *routing);
epf_status epf_read_receipt(const epf_call *call, const epf_receipt *theirs, epf_receipt *receipt);

static inline bool epf_rows_aligned(epf_rows rows) {
    return ((uintptr_t)rows.data | (uintptr_t)rows.stride) % EPF_VECTOR_BYTES == 0;
}

// The offset in the segment of `bytes` at `data`, if they lie in the arena; otherwise 0. The arena
// then records that peers may access them.
int64_t epf_expose_bytes(const epf_call *call, const char *data, int64_t bytes);
// The zero-copy descriptor of the received array, or an empty one if peers cannot access it.
epf_zero_copy epf_expose_rows(const epf_call *call, epf_rows rows, int64_t row_bytes);

// ---- dispatch.c ----

typedef struct epf_dispatch_request {
    bool routes;
    bool by_recv_token;
    epf_routing routing;
    epf_receipt receipt;
    epf_payload payload;
} epf_dispatch_request;

// Reads all of `args` but its routing and receipt, for rows that are not in place.
epf_status epf_read_payload(const epf_call *call, const epf_dispatch_args *args,
                            epf_payload *payload);
epf_status epf_run_ht_prepare(epf_call *call, const epf_dispatch_request *request);
epf_status epf_run_dispatch(epf_call *call, const epf_dispatch_request *request);
epf_step epf_next_dispatch_step(epf_call *call, const epf_dispatch_request *request);
// Of that step, in low latency.
epf_status epf_run_dispatch_send(epf_call *call, const epf_step *step,
                                 const epf_dispatch_request *request, epf_open_call **open);
// Refuses each step that the request would have made.
void epf_refuse_dispatch(epf_call *call, const epf_dispatch_request *request);

// ---- in_place.c ----

epf_window epf_window_of(const epf_comm *comm);
// In place of the output and its scales.
epf_status epf_read_output_slots(const epf_call *call, const epf_dispatch_args *args,
                                 epf_payload *payload);
// What the receive half takes, of a dispatch that sends `payload`.
epf_payload epf_received_payload(const epf_payload *payload);
// In place of combine's input.
epf_status epf_read_results_in_place(const epf_call *call, const epf_combine_args *args,
                                     epf_sum *sum);
// Before a low-latency dispatch or prepare, and before a combine.
epf_status epf_require_free_window(const epf_call *call);
epf_status epf_require_rows_kept(const epf_call *call);
// Once a combine's arguments have passed.
void epf_note_combined(const epf_call *call);

// ---- overlaps.c ----

// The arrays of the routing, which stage 1 reads, and of the receipt, which the later ones write.
void epf_add_routing_regions(epf_regions *regions, const epf_call *call,
                             const epf_dispatch_request *request);

// Each takes arguments that have passed all other checks. A prepare counts as a dispatch.
epf_status epf_require_dispatch_apart(const epf_call *call, const epf_dispatch_request *request);
epf_status epf_require_combine_apart(const epf_call *call, const epf_sum *sum);
epf_status epf_require_return_apart(const epf_call *call, const float *row_weights,
                                    const float *weights);
epf_status epf_require_dispatch_backward_apart(const epf_call *call, const epf_sum *sum,
                                               const float *grad_row_weights,
                                               const float *grad_weights);
epf_status epf_require_combine_backward_apart(const epf_call *call, const epf_gradients *gradients,
                                              const float *grad_weights);

// ---- combine.c ----

// Reads all of `args` but its input, output and addends.
epf_status epf_read_sum_modes(const epf_call *call, const epf_combine_args *args, epf_sum *sum);
epf_status epf_read_sum(const epf_call *call, const epf_combine_args *args, epf_sum *sum);
epf_step epf_next_combine_step(epf_call *call, const epf_sum *sum, bool by_recv_token);
epf_status epf_run_combine(epf_call *call, const epf_sum *sum);
// Sums the route's `values` at each token's home rank, into `weights` [T, K] (NULL: into scratch).
epf_status epf_run_values_home(epf_call *call, float *weights);
epf_status epf_run_return_weights(epf_call *call, const float *row_weights, float *weights);

#endif
