// Counting destinations, against the reference and against a result worked out by hand.
#include "check.h"
#include "core/dtype.h"
#include "reference/convert.h"
#include "support/device.h"
#include "support/random.h"

#include <stdlib.h>

#define RANDOM_SHAPES 300
#define GUARD_BYTES 64

enum {
    IDS,
    EXPERT_COUNTS,
    RANK_COUNTS,
    NODE_COUNTS,
    RANK_MAP,
    ARRAYS
};

// All arrays lie apart in one block of random bytes, so that a stray write shows as a difference.
typedef struct trial {
    epf_count_args shape;
    unsigned absent; // a bit for each output that is left out
    size_t offsets[ARRAYS], bytes;
    char *host;
} trial;

static trial make_trial(epf_count_args shape, unsigned absent, uint64_t *seed) {
    shape.size = sizeof shape;
    shape.backend = test_backend;
    trial made = {shape, absent, .bytes = GUARD_BYTES};
    int64_t bytes[ARRAYS] = {shape.tokens * shape.ids_stride * epf_dtype_bytes(shape.ids_dtype),
                             INT64_C(4) * shape.experts, INT64_C(4) * shape.ranks,
                             4 * epf_div_up(shape.ranks, shape.node_ranks),
                             shape.tokens * shape.rank_map_stride};
    for (int at = 0; at < ARRAYS; at++) {
        made.offsets[at] = made.bytes;
        made.bytes += (size_t)epf_round_up(bytes[at], 8) + GUARD_BYTES;
    }
    made.host = device_alloc(EPF_BACKEND_CPU, made.bytes);
    for (size_t at = 0; at < made.bytes; at++)
        made.host[at] = (char)random_bits(seed);
    return made;
}

static void *array_in(const trial *self, char *block, int which) {
    return self->absent >> which & 1 ? NULL : block + self->offsets[which];
}

static epf_count_args call_on(const trial *self, char *block) {
    epf_count_args args = self->shape;
    args.ids = array_in(self, block, IDS);
    args.expert_counts = array_in(self, block, EXPERT_COUNTS);
    args.rank_counts = array_in(self, block, RANK_COUNTS);
    args.node_counts = array_in(self, block, NODE_COUNTS);
    args.rank_map = array_in(self, block, RANK_MAP);
    return args;
}

// Afterwards the host's block holds the result. The back end gets zeros for defaults.
static void run(trial *self) {
    char *device = device_alloc(test_backend, self->bytes);
    char *found = device_alloc(EPF_BACKEND_CPU, self->bytes);
    epf_count_args args = call_on(self, device), on_host = call_on(self, self->host);
    args.node_ranks %= args.ranks;
    args.ids_stride = args.ids_stride == args.topk ? 0 : args.ids_stride;
    args.rank_map_stride = args.rank_map_stride == args.ranks ? 0 : args.rank_map_stride;
    device_copy(test_backend, device, self->host, self->bytes, NULL);
    CHECK_OK(epf_count_destinations(&args, NULL));
    device_copy(test_backend, found, device, self->bytes, NULL);
    reference_count_destinations(&on_host);
    CHECK_THAT(memcmp(found, self->host, self->bytes) == 0,
               "wrong for T %d, K %d, E %d, R %d, %d ranks a node", (int)args.tokens, args.topk,
               args.experts, args.ranks, on_host.node_ranks);
    device_free(test_backend, device);
    free(found);
}

// Ranks hold the experts 0 and 1, 2 and 3, and 4; the first two form a node.
static void a_known_routing(void) {
    static const int32_t ids[] = {0, 1, 3, 4, 4, -1, 5, -7, 2};
    uint64_t seed = 1;
    trial known = make_trial((epf_count_args){.tokens = 3,
                                              .topk = 3,
                                              .experts = 5,
                                              .ranks = 3,
                                              .node_ranks = 2,
                                              .ids_dtype = EPF_INT32,
                                              .ids_stride = 3,
                                              .rank_map_stride = 3},
                             0, &seed);
    memcpy(array_in(&known, known.host, IDS), ids, sizeof ids);
    run(&known);
    epf_count_args got = call_on(&known, known.host);
    CHECK(got.expert_counts && got.rank_counts && got.node_counts && got.rank_map);
    CHECK(memcmp(got.expert_counts, (int32_t[]){1, 1, 1, 1, 2}, 5 * sizeof(int32_t)) == 0);
    CHECK(memcmp(got.rank_counts, (int32_t[]){1, 2, 1}, 3 * sizeof(int32_t)) == 0);
    CHECK(got.node_counts[0] == 2 && got.node_counts[1] == 1);
    CHECK(memcmp(got.rank_map, (uint8_t[]){1, 1, 0, 0, 0, 1, 0, 1, 0}, 9) == 0);
    free(known.host);
}

static void run_at_random(int64_t tokens, int experts, int ranks, unsigned absent, uint64_t *seed) {
    epf_count_args shape = {.tokens = tokens, .experts = experts, .ranks = ranks};
    shape.topk = (int32_t)random_between(seed, 1, EPF_MAX_TOPK);
    shape.node_ranks = (int32_t)random_between(seed, 1, epf_min(ranks, 9));
    shape.ids_dtype = random_between(seed, 0, 1) ? EPF_INT64 : EPF_INT32;
    shape.ids_stride = shape.topk + random_between(seed, 0, 2);
    shape.rank_map_stride = ranks + random_between(seed, 0, 2);
    trial drawn = make_trial(shape, absent, seed);
    for (int64_t at = 0; at < tokens * shape.ids_stride; at++) {
        // An int64 id whose low half alone is in range must not count.
        int64_t high = random_between(seed, 0, 30) ? 0 : INT64_C(1) << 32;
        epf_store_id(array_in(&drawn, drawn.host, IDS), shape.ids_dtype, at,
                     high + random_between(seed, -2, experts + 1));
    }
    run(&drawn);
    free(drawn.host);
}

static void random_shapes_match_the_reference(void) {
    uint64_t seed = 2;
    for (int round = 0; round < RANDOM_SHAPES; round++) {
        int64_t tokens = round % 10 ? random_between(&seed, 1, 200) : 0;
        int experts = (int)random_between(&seed, 1, round % 2 ? 300 : 12);
        int ranks = (int)random_between(&seed, 1, 20);
        run_at_random(tokens, experts, ranks, round % 3 ? 0 : random_bits(&seed) & ~1u, &seed);
    }
}

static void the_largest_shapes_match_it_too(void) {
    uint64_t seed = 3;
    run_at_random(20000, 20, 8, 0, &seed);
    run_at_random(70, EPF_MAX_EXPERTS, EPF_MAX_RANKS, 0, &seed);
}

#define CHECK_REFUSED(field, value, words)                                                         \
    do {                                                                                           \
        epf_count_args args = good;                                                                \
        args.field = value;                                                                        \
        CHECK_FAILS(epf_count_destinations(&args, NULL), EPF_ERROR_ARGUMENT, words);               \
    } while (0)

static void bad_arguments_are_refused(void) {
    static int32_t cells[8];
    const epf_count_args good = {
        sizeof good,  test_backend, .topk = 2,    .tokens = 1,
        .experts = 4, .ranks = 2,   .ids = cells, .rank_map = (void *)cells};
    CHECK_FAILS(epf_count_destinations(NULL, NULL), EPF_ERROR_ARGUMENT, "args");
    CHECK_REFUSED(tokens, INT32_MAX, "tokens is 2147483647");
    CHECK_REFUSED(topk, 0, "topk is 0");
    CHECK_REFUSED(experts, EPF_MAX_EXPERTS + 1, "experts is 4097");
    CHECK_REFUSED(ranks, 0, "ranks is 0");
    CHECK_REFUSED(node_ranks, 3, "node_ranks is 3");
    CHECK_REFUSED(ids, NULL, "ids is NULL");
    CHECK_REFUSED(ids_dtype, EPF_FLOAT32, "ids_dtype is float32");
    CHECK_REFUSED(rank_counts, (void *)((char *)cells + 1), "rank_counts is at");
    CHECK_REFUSED(rank_map_stride, 1, "rank_map_stride is 1");
    CHECK_REFUSED(rank_map, (uint8_t *)cells + 7, "overlaps ids");
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(a_known_routing), CASE(random_shapes_match_the_reference),
        CASE(the_largest_shapes_match_it_too), CASE(bad_arguments_are_refused)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
