// The calls between steps, and what the rebalancer refuses.
#include "rig.h"

#include "comm/loader.h"
#include "core/dtype.h"
#include "support/loopback.h"
#include "support/random.h"

#define ELEMENTS 700
// In elements. The gap after a slot must stay as it is.
#define STRIDE 703

// Threads share it; other processes keep the default.
static epf_transport transport;

static live_shape shape_over_transport(void) {
    live_shape shape = small_shape();
    shape.rebalancer.transport = transport;
    return shape;
}

static void commit(rank_context *self, const live_model *model) {
    CHECK_OK(epf_rebalancer_commit(model->rebalancer, model->tensors, model->tensor_count,
                                   &self->bootstrap, model->stream));
    barrier(self);
}

static void train(rank_context *self) {
    live_shape shape = shape_over_transport();
    shape.rebalancer.interval = 20;
    live_model *model = make_model(self, shape);
    shape.balanced = false;
    shape.stream = model->stream;
    live_model *plain = make_model(self, shape);
    live_model_capture(model);
    barrier(self);
    for (int step = 0; step < 100; step++) {
        if (step == 70)
            live_model_take_imbalance(model, &self->bootstrap);
        live_model_feed(model, (uint64_t)step, 0);
        live_model_feed(plain, (uint64_t)step, 0);
        live_model_step(model);
        live_model_step(plain);
        CHECK(live_model_same_output(model, plain));
        commit(self, model);
        CHECK(state_of(model).sweeps == (step + 1) / 20);
    }
    check_slots(model);
    CHECK(live_model_take_imbalance(model, &self->bootstrap) < 1.12);
    CHECK(live_model_take_imbalance(plain, &self->bootstrap) > 1.3);

    int32_t plan[LAYERS * SERVING];
    random_plan(1, plan);
    CHECK_OK(epf_rebalancer_install(model->rebalancer, plan));
    commit(self, model);
    check_plan_is(model, plan);
    check_slots(model);
    live_model_step(model);
    CHECK(live_model_same_output(model, plain));

    int32_t saved[LAYERS * MOST_SLOTS] = {0}, resumed[LAYERS * MOST_SLOTS] = {0};
    CHECK_OK(epf_rebalancer_get_plan(model->rebalancer, saved));
    end_model(self, plain);
    end_model(self, model);
    shape.balanced = true;
    shape.stream = NULL;
    shape.rebalancer.resumed_plan = saved;
    model = make_model(self, shape);
    CHECK_OK(epf_rebalancer_get_plan(model->rebalancer, resumed));
    CHECK(memcmp(saved, resumed, sizeof saved) == 0);
    end_model(self, model);
}

static void commits_sweep_at_each_interval(void) {
    run_ranks((rank_run){.function = train, .ranks = 4});
}

static float gradient(epf_dtype dtype, int slot, int at) {
    uint64_t seed = (uint64_t)slot * STRIDE + (uint64_t)at;
    float stored = 0;
    epf_store_float(&stored, dtype, 0, random_float(&seed, -1, 1));
    return epf_load_float(&stored, dtype, 0);
}

static float sum_over_replicas(const int32_t *plan, int slots, epf_dtype dtype, int own, int at) {
    if (plan[own] == EPF_NO_EXPERT || at >= ELEMENTS)
        return gradient(dtype, own, at);
    float stored = 0;
    for (int slot = 0; slot < slots; slot++)
        if (plan[slot] == plan[own])
            epf_store_float(&stored, dtype, 0,
                            epf_load_float(&stored, dtype, 0) + gradient(dtype, slot, at));
    return epf_load_float(&stored, dtype, 0);
}

// Layer 2 has no gradient.
static void sum_gradients(rank_context *self) {
    static const epf_dtype dtypes[] = {EPF_FLOAT32, EPF_BFLOAT16, EPF_FLOAT16, EPF_FLOAT32};
    static const int layers[] = {4, 0, 3, 0};
    live_shape shape = shape_over_transport();
    int32_t plan[LAYERS * MOST_SLOTS];
    random_plan(7, plan);
    for (int slot = 0; slot < SERVING; slot++) // one expert with many replicas, some on one rank
        plan[4 * SERVING + slot] = slot % 5 ? slot - 1 - slot / 5 : 11;
    shape.balancer.slot_to_expert = plan;
    shape.rebalancer.channel_bytes = 2048;
    live_model *model = make_model(self, shape);
    int first = model->info.first_slot, count = model->info.local_slots * STRIDE;
    CHECK_OK(epf_rebalancer_get_plan(model->rebalancer, plan));

    epf_expert_tensor tensors[EPF_COUNT_OF(dtypes)];
    float *host = device_alloc(EPF_BACKEND_CPU, (size_t)count * sizeof *host);
    for (size_t which = 0; which < EPF_COUNT_OF(tensors); which++) {
        size_t element = (size_t)epf_dtype_bytes(dtypes[which]);
        tensors[which] = (epf_expert_tensor){.size = sizeof *tensors,
                                             .layer = layers[which],
                                             .dtype = dtypes[which],
                                             .bytes = ELEMENTS * element,
                                             .slots = device_alloc(test_backend, count * element),
                                             .slots_stride_bytes = STRIDE * element};
        for (int at = 0; at < count; at++)
            epf_store_float(host, dtypes[which], at,
                            gradient(dtypes[which], first + at / STRIDE, at % STRIDE));
        device_copy(test_backend, tensors[which].slots, host, count * element, model->stream);
    }
    CHECK_OK(epf_rebalancer_sum_replicas(model->rebalancer, tensors, EPF_COUNT_OF(tensors),
                                         &self->bootstrap, model->stream));
    for (size_t which = 0; which < EPF_COUNT_OF(tensors); which++) {
        epf_dtype dtype = dtypes[which];
        device_copy(test_backend, host, tensors[which].slots,
                    (size_t)count * (size_t)epf_dtype_bytes(dtype), model->stream);
        for (int at = 0; at < count; at++)
            CHECK(epf_load_float(host, dtype, at) ==
                  sum_over_replicas(plan + (size_t)layers[which] * model->info.slots,
                                    model->info.slots, dtype, first + at / STRIDE, at % STRIDE));
        device_free(test_backend, tensors[which].slots);
    }
    device_free(EPF_BACKEND_CPU, host);
    end_model(self, model);
}

static void replicas_get_the_same_sum(void) {
    run_ranks((rank_run){.function = sum_gradients, .ranks = 1});
    run_ranks_each_way(sum_gradients, 4);
}

static void serve_over_a_network(rank_context *self) {
    live_shape shape = shape_over_transport();
    shape.host_copy = true;
    live_model *model = make_model(self, shape);
    epf_expert_tensor *last = &model->tensors[model->tensor_count - 1], whole = *last;
    last->host = NULL;
    CHECK_FAILS(epf_rebalancer_start(model->rebalancer, model->tensors, model->tensor_count),
                EPF_ERROR_ARGUMENT, "layer 4 has no host copy");
    *last = whole;
    start(model);
    live_model_feed(model, 0, 0);
    for (int step = 0; !on_all_ranks(self, state_of(model).rounds >= 2); step++) {
        CHECK(step < PATIENCE);
        live_model_step(model);
    }
    check_slots(model);
    end_model(self, model);
}

static void a_network_carries_commits_and_sums(void) {
    use_loopback(test_backend);
    transport = test_backend == EPF_BACKEND_CUDA ? EPF_TRANSPORT_NCCL : EPF_TRANSPORT_MPI;
    run_ranks((rank_run){.function = sum_gradients, .ranks = 5});
    run_ranks((rank_run){.function = train, .ranks = 4});
    run_ranks((rank_run){.function = serve_over_a_network, .ranks = 2});
    transport = EPF_TRANSPORT_AUTO;
    epf_substitute_transport(NULL);
}

// Only rank 1 makes the change.
#define REFUSED(self, change, status, words)                                                       \
    do {                                                                                           \
        epf_balancer_config shape = {                                                              \
            .size = sizeof shape, .backend = test_backend, .experts = 4, .slots = 6};              \
        epf_rebalancer_config config = {.size = sizeof config, .balancer = &shape};                \
        epf_rebalancer *made = NULL;                                                               \
        if ((self)->rank == 1)                                                                     \
            (change);                                                                              \
        bool own = (self)->rank == 1 || (status) == EPF_ERROR_MISMATCH;                            \
        CHECK_FAILS(epf_rebalancer_create(&config, &(self)->bootstrap, &made),                     \
                    own ? (status) : EPF_ERROR_PEER, (words));                                     \
        CHECK(!made);                                                                              \
    } while (0)

static void create_badly(rank_context *self) {
    static const int32_t gap[] = {0, 1, 1, 3, 3, -1}, stray[] = {0, 1, 2, 3, 4, 0},
                         other[] = {3, 2, 1, 0, 0, 1};
    REFUSED(self, config.balancer = NULL, EPF_ERROR_ARGUMENT, "config.balancer is NULL");
    REFUSED(self, shape.slots = 3, EPF_ERROR_ARGUMENT, "slots is 3");
    REFUSED(self, shape.layers = -2, EPF_ERROR_ARGUMENT, "layers is -2");
    REFUSED(self, shape.decay = 2, EPF_ERROR_ARGUMENT, "decay is 2");
    REFUSED(self, shape.slot_to_expert = gap, EPF_ERROR_ARGUMENT, "expert 2 no slot");
    REFUSED(self, shape.slot_to_expert = stray, EPF_ERROR_ARGUMENT, "is 4 in layer 0, slot 4");
    REFUSED(self, config.staging_slots = INT32_MAX, EPF_ERROR_ARGUMENT, "at most 4096");
    REFUSED(self, config.interval = -1, EPF_ERROR_ARGUMENT, "interval is -1");
    REFUSED(self, config.groups = 3, EPF_ERROR_ARGUMENT, "groups is 3");
    REFUSED(self, config.min_gain = __builtin_nan(""), EPF_ERROR_ARGUMENT, "min_gain is");
    REFUSED(self, config.source = 3, EPF_ERROR_ARGUMENT, "source is 3");
    REFUSED(self, config.channel_bytes = SIZE_MAX, EPF_ERROR_ARGUMENT, "channel_bytes");
    REFUSED(self, config.transport = EPF_TRANSPORT_NVSHMEM, EPF_ERROR_ARGUMENT, "no weights");
    REFUSED(self, config.interval = 7, EPF_ERROR_MISMATCH, "interval is 7 on rank 1");
    REFUSED(self, shape.slot_to_expert = other, EPF_ERROR_MISMATCH, "slot_to_expert");
}

static void a_bad_config_fails_on_every_rank(void) {
    run_ranks((rank_run){.function = create_badly, .ranks = 2});
}

static void call_badly(rank_context *self) {
    live_model *model = make_model(self, small_shape());
    epf_rebalancer *rebalancer = model->rebalancer;
    epf_expert_tensor *tensors = model->tensors, good = tensors[4];
    const epf_bootstrap *bootstrap = &self->bootstrap;
    int32_t count = model->tensor_count;
    CHECK_FAILS(epf_rebalancer_start(rebalancer, tensors, count - LIVE_TENSORS), EPF_ERROR_ARGUMENT,
                "layer 4 has no tensor");
    CHECK_FAILS(epf_rebalancer_start(rebalancer, NULL, 1), EPF_ERROR_ARGUMENT, "tensors is NULL");
    tensors[4].layer = LAYERS;
    CHECK_FAILS(epf_rebalancer_start(rebalancer, tensors, count), EPF_ERROR_ARGUMENT,
                "tensor 4: layer is 5");
    tensors[4] = good;
    tensors[4].size += sizeof(size_t);
    CHECK_FAILS(epf_rebalancer_start(rebalancer, tensors, count), EPF_ERROR_ARGUMENT,
                "it must be the first tensor's");
    tensors[4] = good;
    tensors[4].slots_stride_bytes = self->rank ? 1 : good.slots_stride_bytes;
    CHECK_FAILS(epf_rebalancer_commit(rebalancer, tensors, count, bootstrap, model->stream),
                self->rank ? EPF_ERROR_ARGUMENT : EPF_ERROR_PEER, "slots_stride_bytes is 1");
    tensors[4] = good;
    CHECK_FAILS(epf_rebalancer_sum_replicas(rebalancer, tensors, count, bootstrap, model->stream),
                EPF_ERROR_ARGUMENT, "needs a float type");
    epf_expert_tensor halves = tensors[2];
    halves.dtype = self->rank ? EPF_FLOAT16 : EPF_BFLOAT16;
    CHECK_FAILS(epf_rebalancer_sum_replicas(rebalancer, &halves, 1, bootstrap, model->stream),
                EPF_ERROR_MISMATCH, "dtypes");
    int32_t plan[LAYERS * SERVING] = {0};
    CHECK_FAILS(epf_rebalancer_install(rebalancer, plan), EPF_ERROR_ARGUMENT, "expert 1 no slot");
    const epf_move *moves = NULL;
    CHECK_FAILS(epf_rebalancer_get_moves(rebalancer, &moves, &(int32_t){0}), EPF_ERROR_ARGUMENT,
                "moves the weights itself");
    start(model);
    CHECK_FAILS(epf_rebalancer_start(rebalancer, tensors, count), EPF_ERROR_ARGUMENT, "already");
    CHECK_FAILS(epf_rebalancer_commit(rebalancer, tensors, count, bootstrap, model->stream),
                EPF_ERROR_ARGUMENT, "needs a stop");
    CHECK_OK(epf_rebalancer_stop(rebalancer, model->stream));
    commit(self, model);
    check_slots(model);
    end_model(self, model);
}

static void bad_calls_are_refused_and_harm_nothing(void) {
    run_ranks((rank_run){.function = call_badly, .ranks = 2});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(commits_sweep_at_each_interval),     CASE(replicas_get_the_same_sum),
        CASE(a_bad_config_fails_on_every_rank),   CASE(bad_calls_are_refused_and_harm_nothing),
        CASE(a_network_carries_commits_and_sums),
    };
    return run_live_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
