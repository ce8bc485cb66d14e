// A rebalancer on the host, and what this folder's files export. Each calls only those before it.
//
// The *worker* is the background thread, or the caller's thread during a commit. All ranks' workers
// run the same sweep, and stay in lockstep through all-gathers. Within the worker,
// EPF_ERROR_ABORTED is no error and has no message: it means "begin again", or "end" after a stop.
#ifndef EPF_BALANCE_MIGRATE_REBALANCER_H
#define EPF_BALANCE_MIGRATE_REBALANCER_H

#include "balance/migrate/gpu/launch.h"
#include "balance/migrate/rounds.h"
#include "balance/route/balancer.h"
#include "comm/bootstrap.h"
#include "comm/segment.h"

typedef struct epf_weight_channel epf_weight_channel;

// A caller's list, checked, with its strides filled in, and grouped by layer.
typedef struct epf_tensor_list {
    epf_expert_tensor *tensors;
    int32_t *layer_starts; // [layers + 1]
    uint64_t hash;         // of all that ranks must agree on
} epf_tensor_list;

// What other threads ask of the worker.
typedef struct epf_requests {
    bool stopping;
    bool dead[EPF_MAX_RANKS];
    int32_t dead_count;
    bool repairing;     // no sweep has succeeded since the latest death
    int64_t next_sweep; // in counted steps
    uint64_t installs_asked, installs_ended;
    int32_t *install; // [layers, serving]; the worker's while one is pending
} epf_requests;

// The layers that are being rebalanced, and their workspace.
typedef struct epf_layer_batch {
    int32_t first_layer, layers;
    float *own_loads, *all_loads; // [layers, E] and [ranks, layers, E]
    double *loads;                // [layers, E]
    int32_t *targets;             // [layers, serving]
    int32_t *candidate;           // [serving]
    int32_t *next;                // [layers, slots]
    epf_move *moves;              // [layers * slots]
    int32_t move_count;
} epf_layer_batch;

typedef enum epf_caller_copy {
    EPF_CALLER_COPY_NONE,
    EPF_CALLER_COPY_OPEN, // the caller has the batch's moves
    EPF_CALLER_COPY_DONE,
    EPF_CALLER_COPY_FAILED
} epf_caller_copy;

struct epf_rebalancer {
    epf_rebalancer_config config; // with its defaults; `balancer` is the balancer's own
    epf_balancer *balancer;
    int32_t rank, layers;
    // Any thread writes these two, and the worker and its transport read them while they wait,
    // relaxed: they guard no data.
    uint64_t timeout_ns, aborted;
    epf_slot_layout layout; // its `dead` is the worker's
    // After creation nothing allocates on it or waits for all of it, which would deadlock against a
    // step's kernel that waits for a rank on the same GPU.
    epf_device device;
    epf_control_plane plane;
    epf_weight_channel *channel; // NULL unless weights come from peers
    pthread_t thread;
    bool started; // and not yet joined

    // The worker's alone.
    epf_bootstrap_session *session; // during creation; in a commit, in place of the control plane
    epf_stream stream;              // of that commit
    int64_t polled_ns;              // when the config's `interrupted` was last called
    epf_tensor_list tensors;
    bool dead[EPF_MAX_RANKS]; // as the sweep found them in `requests`
    int32_t dead_count;
    uint64_t last_chunk; // the highest number that this rank has given a chunk
    int64_t free_from;   // the step from which no handle names a staging slot
    double *all_layers;  // [layers, E]: room to read this rank's loads
    void *gathered;      // [ranks, EPF_GATHERED_BYTES]: the result of a small all-gather
    bool fatal;          // the ranks have different plans in force, so the thread gives up
    epf_layer_batch batch;

    // `lock` guards the rest, and `wake` tells the worker of a change. Only the worker writes
    // `placement`, so it reads that freely.
    pthread_mutex_t lock;
    pthread_cond_t wake;
    epf_requests requests;
    int32_t *placement; // [layers, slots]: the plan in force
    uint64_t vote;      // non-zero: the message that may have made the batch's `next` that plan
    epf_caller_copy caller_copy;
    epf_rebalancer_state state; // but for what the control plane and `requests` tell
    epf_status error;
    char error_text[EPF_MESSAGE_BYTES];
};

#define EPF_GATHERED_BYTES 64

// FNV-1a. It only has to tell honest mistakes apart.
static inline uint64_t epf_hash_bytes(uint64_t hash, const void *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at++) {
        // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): it cannot split words
        hash = (hash ^ ((const uint8_t *)data)[at]) * UINT64_C(0x100000001b3) + 1;
    }
    return hash;
}

// Both are for the worker, or while there is none.
static inline int32_t *epf_plan_in_force(const epf_rebalancer *self, int32_t layer) {
    return self->placement + (size_t)layer * (size_t)self->layout.slots;
}

static inline uint64_t epf_hash_placement(const epf_rebalancer *self) {
    return epf_hash_bytes(0, self->placement,
                          (size_t)self->layers * (size_t)self->layout.slots *
                              sizeof *self->placement);
}

static inline int64_t epf_rebalancer_timeout_ns(const epf_rebalancer *self) {
    return (int64_t)__atomic_load_n(&self->timeout_ns, __ATOMIC_RELAXED);
}

static inline char *epf_slot_address(const epf_expert_tensor *tensor, int32_t slot) {
    return (char *)tensor->slots + (size_t)slot * tensor->slots_stride_bytes;
}

// ---- tensors.c ----

// `list` is to be freed either way. With `floats`, dtypes count and layers may be left out.
epf_status epf_read_tensors(const epf_rebalancer *self, const epf_expert_tensor *tensors,
                            int32_t count, bool floats, epf_tensor_list *list);
void epf_free_tensors(epf_tensor_list *list);

// ---- requests.c ----

// Checks a caller's [layers, serving]. `name` is the argument's.
epf_status epf_check_targets(const epf_slot_layout *layout, int32_t layers, const int32_t *targets,
                             const char *name);
// Sets a flag that the lock guards, and wakes the worker.
void epf_set_flag(epf_rebalancer *self, bool *flag, bool value);

typedef bool epf_condition(const epf_rebalancer *self, int64_t value);

// The worker sleeps until `condition`, which is tested under the lock, or else a stop.
epf_status epf_sleep_until(epf_rebalancer *self, epf_condition *condition, int64_t value);
// Whether the worker is the caller's thread, and has been aborted or interrupted.
bool epf_is_aborted(epf_rebalancer *self);
// Whether a stop, a death or an abort has come since the sweep began.
bool epf_is_cancelled(epf_rebalancer *self);
// Under the lock.
bool epf_sweep_is_due(const epf_rebalancer *self);

// ---- consensus.c ----

typedef enum epf_control_tag {
    EPF_CONTROL_PROPOSAL = 1,
    EPF_CONTROL_LOADS,
    EPF_CONTROL_TARGETS,
    EPF_CONTROL_VOTE
} epf_control_tag;

// Gathers `bytes`, a multiple of 4, from each rank. Dead ranks' parts mean nothing.
epf_status epf_workers_allgather(epf_rebalancer *self, epf_control_tag tag, const void *mine,
                                 void *all, size_t bytes);

// Fails on all ranks if `status` does on any, or if their hashes differ, which `what` names. It
// also brings their `last_chunk` in line.
epf_status epf_workers_agree(epf_rebalancer *self, epf_status status, uint64_t hash,
                             const char *what);

// The batch's `next` becomes the plan in force on all ranks if each one's `status` is EPF_OK.
epf_status epf_vote_to_switch(epf_rebalancer *self, epf_status status);

// ---- transfers.c, over channel.h ----

// Makes this rank's part of `moves`, which all ranks pass alike. With `adds`, what arrives is added
// to the slot.
epf_status epf_make_moves(epf_rebalancer *self, const epf_move *moves, int32_t count, bool adds);

// ---- sweep.c, thread.c and commit.c ----

epf_status epf_sweep(epf_rebalancer *self);
void epf_end_thread(epf_rebalancer *self);
epf_status epf_require_rebalancer_bootstrap(const epf_rebalancer *self,
                                            const epf_bootstrap *bootstrap);

#endif
