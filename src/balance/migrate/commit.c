// The calls between steps, in which the caller's thread is the worker.
#include "balance/migrate/rebalancer.h"

typedef struct blocking_call {
    const char *name, *purpose;
    bool sums;
    epf_status (*run)(epf_rebalancer *self);
} blocking_call;

static int32_t list_replicas(epf_rebalancer *self, int32_t first_layer) {
    int32_t end = (int32_t)epf_min(first_layer + self->config.layers_at_once, self->layers);
    int32_t count = 0;
    for (int32_t layer = first_layer; layer < end; layer++)
        count += epf_moves_to_first_replicas(&self->layout, layer, epf_plan_in_force(self, layer),
                                             self->batch.moves + count);
    return count;
}

// A transfer ends only once peers have taken its chunks, so the next may follow with no agreement.
static epf_status reduce_and_broadcast(epf_rebalancer *self) {
    epf_move *moves = self->batch.moves;
    for (int32_t first = 0; first < self->layers; first += self->config.layers_at_once) {
        int32_t count = list_replicas(self, first);
        EPF_TRY(epf_make_moves(self, moves, count, true));
        for (epf_move *move = moves; move < moves + count; move++)
            *move = (epf_move){move->layer,   move->expert,    move->to_rank,
                               move->to_slot, move->from_rank, move->from_slot};
        EPF_TRY(epf_make_moves(self, moves, count, false));
    }
    return EPF_OK;
}

static epf_status sum_replicas(epf_rebalancer *self) {
    uint64_t hash = epf_hash_bytes(epf_hash_placement(self), &self->tensors.hash, sizeof(uint64_t));
    EPF_TRY(epf_workers_agree(self, EPF_OK, hash,
                              "their tensors' layers, bytes or dtypes, or their plans"));
    return epf_workers_agree(self, reduce_and_broadcast(self), 0, "nothing");
}

epf_status epf_require_rebalancer_bootstrap(const epf_rebalancer *self,
                                            const epf_bootstrap *bootstrap) {
    EPF_REQUIRE(bootstrap->rank == self->rank && bootstrap->ranks == self->layout.ranks,
                "the bootstrap is rank %d of %d; it must be the rebalancer's rank %d of %d",
                bootstrap->rank, bootstrap->ranks, self->rank, self->layout.ranks);
    return EPF_OK;
}

static epf_status check_call(epf_rebalancer *self, const blocking_call *call,
                             const epf_bootstrap *bootstrap) {
    EPF_TRY(epf_require_rebalancer_bootstrap(self, bootstrap));
    if (__atomic_load_n(&self->aborted, __ATOMIC_RELAXED))
        return EPF_FAIL(EPF_ERROR_ABORTED, "the rebalancer was aborted; it needs a reset");
    EPF_REQUIRE(!self->started, "the thread is started; %s needs a stop first", call->name);
    EPF_REQUIRE(self->config.source != EPF_WEIGHTS_FROM_CALLER,
                "the caller is the source of the weights, so %s cannot move any", call->name);
    EPF_REQUIRE(self->channel || !call->sums, "%s needs a rebalancer whose source is the peers",
                call->name);
    pthread_mutex_lock(&self->lock);
    int32_t dead_count = self->requests.dead_count;
    pthread_mutex_unlock(&self->lock);
    EPF_REQUIRE(dead_count == 0, "%d ranks were dropped, but %s needs all", dead_count, call->name);
    return EPF_OK;
}

static epf_status run_on_device(epf_rebalancer *self, const blocking_call *call,
                                epf_bootstrap_session *session, epf_stream stream) {
    const epf_device *device = &self->device;
    epf_device_scope scope;
    epf_status status = epf_device_enter_relaxed(device, &scope);
    if (status != EPF_OK)
        return epf_agree(session, status);
    status = epf_agree(session, epf_device_wait(device, stream, call->name));
    if (status == EPF_OK) {
        self->session = session;
        self->stream = stream;
        status = call->run(self);
        self->session = NULL;
    }
    epf_device_leave(&scope, EPF_OK);
    return status == EPF_ERROR_ABORTED
               ? EPF_FAIL(status, "a rank was aborted or dropped during %s", call->name)
               : status;
}

static epf_status run_call(epf_rebalancer *self, const blocking_call *call,
                           const epf_expert_tensor *tensors, int32_t count,
                           const epf_bootstrap *bootstrap, epf_stream stream) {
    EPF_REQUIRE(self, "rebalancer is NULL");
    epf_bootstrap_session session;
    EPF_TRY(epf_session_open(&session, bootstrap, call->purpose));
    epf_status status = check_call(self, call, &session.bootstrap);
    if (status == EPF_OK)
        status = epf_read_tensors(self, tensors, count, call->sums, &self->tensors);
    status = status == EPF_OK ? run_on_device(self, call, &session, stream)
                              : epf_agree(&session, status);
    if (!self->started)
        epf_free_tensors(&self->tensors);
    epf_session_close(&session);
    return status;
}

epf_status epf_rebalancer_commit(epf_rebalancer *rebalancer, const epf_expert_tensor *tensors,
                                 int32_t count, const epf_bootstrap *bootstrap, epf_stream stream) {
    static const blocking_call call = {"epf_rebalancer_commit", "commit", false, epf_sweep};
    return run_call(rebalancer, &call, tensors, count, bootstrap, stream);
}

epf_status epf_rebalancer_sum_replicas(epf_rebalancer *rebalancer, const epf_expert_tensor *tensors,
                                       int32_t count, const epf_bootstrap *bootstrap,
                                       epf_stream stream) {
    static const blocking_call call = {"epf_rebalancer_sum_replicas", "sum replicas", true,
                                       sum_replicas};
    return run_call(rebalancer, &call, tensors, count, bootstrap, stream);
}
