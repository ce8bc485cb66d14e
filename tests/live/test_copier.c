// Copies within a step: their choice, their weights and gradients, and what is refused.
#include "../group/ranks.h"

#include "balance/solve/copies.h"
#include "core/dtype.h"
#include "support/device.h"
#include "support/loopback.h"
#include "support/random.h"

#include <stdlib.h>
#include <string.h>

enum {
    SLOTS = 14,
    SPARES = 2,
    MOST_RANKS = 5,
    ALL_SPARES = MOST_RANKS * SPARES,
    TOKENS = 700,
    TOPK = 3,
    COST = 20,
    TENSORS = 4,
    GAP = 48, // between a tensor's slots
    MOST_BYTES = (1 << 20) + 4096
};

// More than one pass of the GPU's 16 blocks; then sizes that are no multiple of a vector.
static const size_t tensor_bytes[TENSORS] = {MOST_BYTES, 4100, 74, 1024};
static const epf_dtype tensor_dtypes[TENSORS] = {EPF_BFLOAT16, EPF_FLOAT32, EPF_FLOAT16,
                                                 EPF_FLOAT32};
#define EXPERT_BYTES (MOST_BYTES + 4100 + 74 + 1024)

typedef struct rig {
    rank_context *self;
    epf_stream stream;
    epf_group *group;
    epf_copier *copier;
    int first_slot, own_slots, dead_rank;
    // In the back end's memory.
    int32_t *ids, *slots, *copies;
    epf_expert_tensor weights[TENSORS], gradients[TENSORS];
    void *spares[TENSORS], *spare_gradients[TENSORS];
    // On the host.
    int32_t chosen[ALL_SPARES];
    char *wanted, *found;
} rig;

static epf_group_config group_config(int ranks) {
    epf_group_config config = small_config();
    config.experts = config.max_statistics = SLOTS + ranks * SPARES;
    config.identity_experts = 1;
    config.max_topk = TOPK;
    config.sms = 4;
    CHECK_OK(epf_copier_bytes(
        &(epf_copier_config){sizeof(epf_copier_config), .expert_bytes = EXPERT_BYTES},
        &config.arena_bytes));
    config.arena_bytes += 4096;
    return config;
}

static void copy(const rig *run, void *to, const void *from, size_t bytes) {
    device_copy(test_backend, to, from, bytes, run->stream);
}

// The values of tensor `at` that go by this number. Their sums are not exact in any dtype.
static float value_of(int at, int number, int64_t element) {
    uint64_t state = (uint64_t)(element % 251) << 32 | (uint64_t)(number * TENSORS + at);
    return random_float(&state, -1, 1);
}

static int64_t elements_of(int at) {
    return (int64_t)tensor_bytes[at] / (tensor_dtypes[at] == EPF_FLOAT32 ? 4 : 2);
}

// `first` and then the `count` numbers in `added`, summed in that order.
static void want_sum(const rig *run, int at, int first, const int *added, int count) {
    int64_t elements = elements_of(at), element_bytes = (int64_t)tensor_bytes[at] / elements;
    for (int64_t element = 0; element < epf_min(elements, 251); element++) {
        float sum = 0;
        for (int term = -1; term < count; term++) {
            float value = value_of(at, term < 0 ? first : added[term], element);
            epf_store_float(run->wanted, tensor_dtypes[at], element, value);
            sum += epf_load_float(run->wanted, tensor_dtypes[at], element);
        }
        epf_store_float(run->wanted, tensor_dtypes[at], element, sum);
    }
    for (int64_t done = 251; done < elements; done *= 2)
        memcpy(run->wanted + done * element_bytes, run->wanted,
               (size_t)(epf_min(done, elements - done) * element_bytes));
}

static void fill(const rig *run, void *to, int at, int number) {
    want_sum(run, at, number, NULL, 0);
    copy(run, to, run->wanted, tensor_bytes[at]);
}

static bool holds_wanted(const rig *run, const void *place, int at) {
    copy(run, run->found, place, tensor_bytes[at]);
    return memcmp(run->found, run->wanted, tensor_bytes[at]) == 0;
}

static char *slot_in(const epf_expert_tensor *tensor, int slot) {
    return (char *)tensor->slots + (size_t)slot * tensor->slots_stride_bytes;
}

static epf_expert_tensor new_tensor(const rig *run, int at) {
    size_t stride = tensor_bytes[at] + GAP;
    return (epf_expert_tensor){.size = sizeof(epf_expert_tensor),
                               .dtype = tensor_dtypes[at],
                               .bytes = tensor_bytes[at],
                               .slots = device_alloc(test_backend, (size_t)run->own_slots * stride),
                               .slots_stride_bytes = stride};
}

static void open_rig(rig *run, rank_context *self, int32_t cost) {
    int first = epf_run_start(SLOTS, self->ranks, self->rank);
    *run = (rig){self,
                 device_stream_create(test_backend),
                 create_group(self, group_config(self->ranks)),
                 .first_slot = first,
                 .own_slots = epf_run_start(SLOTS, self->ranks, self->rank + 1) - first,
                 .dead_rank = -1,
                 .ids = device_alloc(test_backend, sizeof(int32_t[TOKENS][TOPK])),
                 .slots = device_alloc(test_backend, sizeof(int32_t[TOKENS][TOPK])),
                 .copies = device_alloc(test_backend, sizeof run->chosen),
                 .wanted = device_alloc(EPF_BACKEND_CPU, MOST_BYTES),
                 .found = device_alloc(EPF_BACKEND_CPU, MOST_BYTES)};
    for (int at = 0; at < TENSORS; at++) {
        run->weights[at] = new_tensor(run, at);
        run->gradients[at] = new_tensor(run, at);
        run->spare_gradients[at] = device_alloc(test_backend, SPARES * tensor_bytes[at]);
        for (int slot = 0; slot < run->own_slots; slot++)
            fill(run, slot_in(&run->weights[at], slot), at, first + slot);
    }
    // The ranks' buffers then lie at different offsets.
    void *ahead = NULL;
    CHECK_OK(epf_group_alloc(run->group, (size_t)self->rank * 256, &ahead));
    epf_copier_config config = {sizeof config, EXPERT_BYTES, .copy_cost = cost,
                                .row_seconds = 1e-7 * (1 + self->rank)};
    CHECK_OK(epf_copier_create(run->group, &config, &self->bootstrap, &run->copier));
}

static void close_rig(rig *run) {
    barrier(run->self);
    epf_copier_destroy(run->copier);
    epf_group_destroy(run->group);
    for (int at = 0; at < TENSORS; at++) {
        device_free(test_backend, run->weights[at].slots);
        device_free(test_backend, run->gradients[at].slots);
        device_free(test_backend, run->spare_gradients[at]);
    }
    void *arrays[] = {run->ids, run->slots, run->copies};
    for (size_t at = 0; at < EPF_COUNT_OF(arrays); at++)
        device_free(test_backend, arrays[at]);
    device_stream_destroy(test_backend, run->stream);
    free(run->wanted);
    free(run->found);
}

// Rank 1 has no tokens, and the others have different numbers.
static int tokens_of(int rank) {
    return rank == 1 ? 0 : TOKENS - 37 * rank;
}

// In step 0 the load is even. Later ones crowd around one expert, and have other kinds of id too.
static void draw_ids(int rank, int step, int32_t *ids) {
    uint64_t state = (uint64_t)step * MOST_RANKS + (uint64_t)rank;
    for (int at = 0; at < tokens_of(rank) * TOPK; at++) {
        float draw = random_float(&state, 0, 1);
        int32_t id = (5 * step + (int)(draw * draw * draw * SLOTS)) % SLOTS;
        ids[at] = step == 0 ? at % SLOTS : at % 50 == 7 ? EPF_NO_EXPERT : at % 50 == 9 ? SLOTS : id;
    }
}

static epf_copier_route_args route_args(const rig *run) {
    return (epf_copier_route_args){.size = sizeof(epf_copier_route_args),
                                   .tokens = tokens_of(run->self->rank),
                                   .topk = TOPK,
                                   .ids = run->ids,
                                   .slots = run->slots,
                                   .copies = run->copies};
}

static epf_copier_transfer_args transfer_args(rig *run, bool gradients) {
    return (epf_copier_transfer_args){.size = sizeof(epf_copier_transfer_args),
                                      .copies = run->copies,
                                      .tensors = gradients ? run->gradients : run->weights,
                                      .count = TENSORS,
                                      .spares = gradients ? run->spare_gradients : run->spares};
}

static void enqueue_forward(rig *run) {
    epf_copier_route_args route = route_args(run);
    epf_copier_transfer_args send = transfer_args(run, false);
    CHECK_OK(epf_copier_route(run->copier, &route, run->stream));
    CHECK_OK(epf_copier_send(run->copier, &send, run->stream));
    CHECK_OK(epf_copier_wait(run->copier, run->stream));
}

static void enqueue_backward(rig *run) {
    epf_copier_transfer_args args = transfer_args(run, true);
    CHECK_OK(epf_copier_return_gradients(run->copier, &args, run->stream));
}

// What a call that returned `status` comes to, once its work has run.
static epf_status outcome(const rig *run, epf_status status) {
    device_sync(test_backend, run->stream);
    return status == EPF_OK ? epf_group_check(run->group) : status;
}

// The token's first choice of the same id. A repeat counts once, and goes to the same slot.
static int first_alike(const int32_t *ids, int at) {
    int first = at - at % TOPK;
    while (ids[first] != ids[at])
        first++;
    return first;
}

// The CPU's solver on all ranks' ids gives the copies. An expert's tokens then go, in the order of
// (rank, token), to its own slot and its copies in turn. Gives the number of copies.
static int check_choice(rig *run, int step) {
    int ranks = run->self->ranks, made = 0;
    int32_t ids[TOKENS * TOPK], slots[TOKENS * TOPK], rows[SLOTS] = {0}, taken[SLOTS] = {0};
    int32_t live[MOST_RANKS], sources[ALL_SPARES], copy_rows[ALL_SPARES];
    int32_t workspace[EPF_COPY_WORKSPACE_WORDS(MOST_RANKS)];
    for (int rank = 0; rank < ranks; rank++) {
        live[rank] = rank != run->dead_rank;
        draw_ids(rank, step, ids);
        for (int at = 0; live[rank] && at < tokens_of(rank) * TOPK; at++) {
            if (ids[at] < 0 || ids[at] == SLOTS || first_alike(ids, at) < at ||
                epf_rank_of_slot(SLOTS, ranks, ids[at]) == run->dead_rank)
                continue;
            rows[ids[at]]++;
            taken[ids[at]] += rank < run->self->rank;
        }
    }
    epf_copy_phases((epf_copy_problem){ranks, ranks - (run->dead_rank >= 0), SLOTS, SPARES, COST,
                                       16, live, rows, sources, copy_rows, workspace});
    copy(run, run->chosen, run->copies, sizeof run->chosen);
    for (int spare = 0; spare < ranks * SPARES; spare++) {
        CHECK(run->chosen[spare] == sources[spare]);
        CHECK(sources[spare] < 0 || (live[spare / SPARES] && copy_rows[spare] > COST &&
                                     live[epf_rank_of_slot(SLOTS, ranks, sources[spare])]));
        made += sources[spare] >= 0;
    }
    draw_ids(run->self->rank, step, ids);
    copy(run, slots, run->slots, sizeof slots);
    for (int at = 0; at < tokens_of(run->self->rank) * TOPK; at++) {
        int id = ids[at], wanted = id < 0 ? id : id + ranks * SPARES;
        if (first_alike(ids, at) < at) {
            wanted = slots[first_alike(ids, at)];
        } else if (id >= 0 && id < SLOTS) {
            wanted = id + epf_rank_of_slot(SLOTS, ranks, id) * SPARES;
            for (int spare = 0, place = taken[id]++ - rows[id]; spare < ranks * SPARES; spare++) {
                if (sources[spare] != id || place < 0)
                    continue;
                wanted = epf_run_start(SLOTS, ranks, spare / SPARES + 1) + spare;
                place -= copy_rows[spare];
            }
        }
        CHECK_THAT(slots[at] == wanted, "step %d, choice %d: id %d went to %d, not %d", step, at,
                   id, slots[at], wanted);
    }
    return made;
}

// Numbers for value_of, beside the slots' own, which are their weights'.
#define GRADIENT(slot) (SLOTS + (slot))
#define SPARE_GRADIENT(spare) (2 * SLOTS + (spare))

static void check_spares_and_fill_gradients(const rig *run) {
    for (int at = 0; at < TENSORS; at++) {
        for (int place = 0; place < SPARES; place++) {
            int spare = run->self->rank * SPARES + place;
            size_t offset = (size_t)place * tensor_bytes[at];
            want_sum(run, at, run->chosen[spare], NULL, 0);
            CHECK(run->chosen[spare] < 0 ||
                  holds_wanted(run, (char *)run->spares[at] + offset, at));
            fill(run, (char *)run->spare_gradients[at] + offset, at, SPARE_GRADIENT(spare));
        }
        for (int slot = 0; slot < run->own_slots; slot++)
            fill(run, slot_in(&run->gradients[at], slot), at, GRADIENT(run->first_slot + slot));
    }
}

static void check_gradients(const rig *run) {
    for (int slot = 0; slot < run->own_slots; slot++) {
        int added[ALL_SPARES], count = 0;
        for (int spare = 0; spare < run->self->ranks * SPARES; spare++)
            if (run->chosen[spare] == run->first_slot + slot)
                added[count++] = SPARE_GRADIENT(spare);
        for (int at = 0; at < TENSORS; at++) {
            want_sum(run, at, GRADIENT(run->first_slot + slot), added, count);
            CHECK_THAT(holds_wanted(run, slot_in(&run->gradients[at], slot), at),
                       "tensor %d of slot %d, with %d copies", at, slot, count);
        }
    }
}

// `graphs` is NULL, or the forward and the backward one.
static int make_step(rig *run, int step, device_graph *const *graphs) {
    int32_t ids[TOKENS * TOPK] = {0};
    draw_ids(run->self->rank, step, ids);
    copy(run, run->ids, ids, sizeof ids);
    graphs ? device_graph_launch(graphs[0], run->stream) : enqueue_forward(run);
    CHECK_OK(outcome(run, EPF_OK));
    int made = check_choice(run, step);
    check_spares_and_fill_gradients(run);
    graphs ? device_graph_launch(graphs[1], run->stream) : enqueue_backward(run);
    CHECK_OK(outcome(run, EPF_OK));
    check_gradients(run);
    return made;
}

static void steps(rank_context *self) {
    rig run;
    device_graph *graphs[2] = {0};
    open_rig(&run, self, COST);
    for (int at = 0; test_backend == EPF_BACKEND_CUDA && at < 2; at++) {
        device_capture_begin(run.stream);
        (at ? enqueue_backward : enqueue_forward)(&run);
        graphs[at] = device_capture_end(run.stream);
    }
    barrier(self);
    for (int step = 0; step < 5; step++) {
        int made = make_step(&run, step, graphs[0] && step % 2 ? graphs : NULL);
        CHECK(self->ranks == 1 ? made == 0 : step == 0 || made > 0);
        CHECK(self->ranks != 2 || step > 0 || made == 0);
    }
    barrier(self);
    for (int at = 0; at < 2 && graphs[at]; at++)
        device_graph_destroy(graphs[at]);
    close_rig(&run);
}

static void copies_take_their_rows_weights_and_gradients(void) {
    run_ranks((rank_run){.function = steps, .ranks = 1});
    run_ranks((rank_run){.function = steps, .ranks = MOST_RANKS});
    run_ranks((rank_run){.function = steps, .ranks = 2, .processes = 2});
}

static void masking(rank_context *self) {
    rig run;
    open_rig(&run, self, COST);
    CHECK(make_step(&run, 1, NULL) > 0);
    int spare = 0;
    while (run.chosen[spare] < 0)
        spare++;
    run.dead_rank = spare / SPARES;
    bool dead[MOST_RANKS] = {0};
    dead[run.dead_rank] = true;
    barrier(self);
    if (!dead[self->rank]) {
        CHECK_OK(epf_group_mask(run.group, dead));
        // The copies from before name that rank.
        epf_copier_transfer_args send = transfer_args(&run, false);
        CHECK_FAILS(outcome(&run, epf_copier_send(run.copier, &send, run.stream)),
                    EPF_ERROR_MISMATCH, "masked rank");
    }
    barrier(self);
    if (!dead[self->rank])
        CHECK_OK(epf_group_mask(run.group, dead));
    barrier(self);
    int made = 0;
    for (int step = 1; step < 4 && !dead[self->rank]; step++)
        made += make_step(&run, step, NULL);
    CHECK(made > 0 || dead[self->rank]);
    close_rig(&run);
}

static void a_masked_rank_gives_and_gets_no_copy(void) {
    run_ranks((rank_run){.function = masking, .ranks = 4});
}

// Rank 0 gets `words`, and the others hear that it refused.
#define REFUSED_BY_RANK_0(run, call, words)                                                        \
    CHECK_FAILS(outcome(run, call), (run)->self->rank ? EPF_ERROR_PEER : EPF_ERROR_ARGUMENT,       \
                (run)->self->rank ? "rank 0 refused" : (words))

static void refusing(rank_context *self) {
    rig run;
    open_rig(&run, self, COST);
    bool errs = self->rank == 0;
    CHECK_FAILS(epf_copier_wait(run.copier, run.stream), EPF_ERROR_ARGUMENT, "no send is open");
    CHECK(make_step(&run, 1, NULL) > 0);

    epf_copier_transfer_args args = transfer_args(&run, true);
    run.gradients[1].dtype = errs ? EPF_INT32 : EPF_FLOAT32;
    REFUSED_BY_RANK_0(&run, epf_copier_return_gradients(run.copier, &args, run.stream), "float");
    run.gradients[1].dtype = EPF_FLOAT32;
    args = transfer_args(&run, false);
    run.weights[3].bytes += errs;
    REFUSED_BY_RANK_0(&run, epf_copier_send(run.copier, &args, run.stream), "expert_bytes");
    run.weights[3].bytes -= errs;
    epf_copier_route_args route = route_args(&run);
    route.copies = errs ? NULL : route.copies;
    REFUSED_BY_RANK_0(&run, epf_copier_route(run.copier, &route, run.stream), "copies is NULL");
    CHECK(make_step(&run, 2, NULL) > 0);

    run.chosen[0] = errs ? SLOTS - 1 : SLOTS - 2;
    copy(&run, run.copies, run.chosen, sizeof run.chosen);
    CHECK_FAILS(outcome(&run, epf_copier_send(run.copier, &args, run.stream)), EPF_ERROR_MISMATCH,
                "differ between the ranks");
    barrier(self);
    CHECK_OK(epf_group_reset(run.group, &self->bootstrap));
    CHECK(make_step(&run, 3, NULL) > 0);
    close_rig(&run);
}

static void a_refusal_or_a_mismatch_reaches_all_ranks(void) {
    run_ranks((rank_run){.function = refusing, .ranks = 3});
}

static void measuring(rank_context *self) {
    rig run;
    open_rig(&run, self, 0);
    epf_copier_info info = {.size = sizeof info}, all[MOST_RANKS];
    CHECK_OK(epf_copier_get_info(run.copier, &info));
    CHECK(self->bootstrap.allgather(self->bootstrap.context, &info, all, sizeof info) == 0);
    CHECK(info.copy_cost == all[0].copy_cost && info.spare_slots == SPARES);
    // Rank 0's rows are the quickest.
    double rows = EXPERT_BYTES / info.link_bytes_per_second / 1e-7;
    CHECK(info.copy_cost >= rows * 0.999 && info.copy_cost <= rows + 1.001);
    close_rig(&run);
}

static void the_cost_comes_from_the_measured_link(void) {
    run_ranks((rank_run){.function = measuring, .ranks = 3});
}

static void refuse_creation(rank_context *self, epf_group_config group_shape,
                            epf_copier_config config, epf_status status, const char *words) {
    epf_group *group = create_group(self, group_shape);
    epf_copier *copier = NULL;
    CHECK_FAILS(epf_copier_create(group, &config, &self->bootstrap, &copier), status, words);
    CHECK(!copier);
    barrier(self);
    epf_group_destroy(group);
}

static void creating(rank_context *self) {
    const epf_group_config good = group_config(self->ranks);
    const epf_copier_config config = {sizeof config, EXPERT_BYTES, .copy_cost = COST};
    epf_group_config shape = good;
    shape.max_statistics--;
    refuse_creation(self, shape, config, EPF_ERROR_ARGUMENT, "max_statistics");
    shape = good;
    shape.arena_bytes = 0;
    refuse_creation(self, shape, config, EPF_ERROR_MEMORY, "arena_bytes");
    shape = good;
    shape.node = 1 + self->rank;
    shape.transport = test_backend == EPF_BACKEND_CPU ? EPF_TRANSPORT_MPI : EPF_TRANSPORT_NCCL;
    refuse_creation(self, shape, config, EPF_ERROR_UNAVAILABLE, "spans 2 nodes");
    epf_copier_config other = config;
    other.copy_cost = 0;
    refuse_creation(self, good, other, EPF_ERROR_ARGUMENT, "row_seconds is 0");
    other.copy_cost = 1 + self->rank;
    refuse_creation(self, good, other, EPF_ERROR_MISMATCH, "copy_cost is 2 on rank 1");
    other = config;
    other.spare_slots = SLOTS;
    refuse_creation(self, good, other, EPF_ERROR_ARGUMENT, "one of its own");
}

static void creation_names_what_it_cannot_do(void) {
    use_loopback(test_backend);
    run_ranks((rank_run){.function = creating, .ranks = 2});
}

int main(int argc, char **argv) {
    // Ranks wait for each other's kernels, so their streams must not share a hardware queue.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    become_ranks_if_asked(argc, argv);
    static const test_case cases[] = {
        CASE(copies_take_their_rows_weights_and_gradients),
        CASE(a_masked_rank_gives_and_gets_no_copy), CASE(a_refusal_or_a_mismatch_reaches_all_ranks),
        CASE(the_cost_comes_from_the_measured_link), CASE(creation_names_what_it_cannot_do)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
