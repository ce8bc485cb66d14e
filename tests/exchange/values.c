// The numbers in a trial: any rank can make any rank's.
#include "trial.h"

#include "core/fp8.h"
#include "support/random.h"

#include <math.h>
#include <stdlib.h>

uint64_t sequence_of(uint64_t seed, row_content content, reference_origin origin) {
    const int64_t parts[] = {content, origin.source, origin.token, origin.column};
    for (size_t at = 0; at < EPF_COUNT_OF(parts); at++)
        seed = random_bits(&seed) + (uint64_t)parts[at];
    return random_bits(&seed);
}

static void make_wild(uint64_t *random, epf_dtype dtype, int64_t count, void *row) {
    static const float oddities[] = {NAN,   INFINITY, -INFINITY, -0.0f,  0.0f,
                                     3e38f, 65504.0f, 1e-40f,    -1e-7f, 448.0f};
    for (int64_t begin = 0; begin < count; begin += EPF_FP8_BLOCK) {
        int64_t end = epf_min(begin + EPF_FP8_BLOCK, count);
        int exponent = (int)random_between(random, -24, 14);
        float scale = random_between(random, 0, 5) ? ldexpf(1, exponent) : 0;
        for (int64_t at = begin; at < end; at++)
            epf_store_float(row, dtype, at,
                            epf_load_float(row, dtype, at) *
                                ldexpf(scale, -(int)random_between(random, 0, 19)));
        if (random_between(random, 0, 2) == 0)
            epf_store_float(row, dtype, random_between(random, begin, end - 1),
                            oddities[random_bits(random) % EPF_COUNT_OF(oddities)]);
    }
}

void make_row(const test_shape *shape, row_content content, reference_origin origin,
              epf_dtype dtype, int64_t count, void *row) {
    uint64_t random = sequence_of(shape->row_seed, content, origin);
    if (!epf_dtype_is_float(dtype)) {
        for (int64_t at = 0; at < count * epf_dtype_bytes(dtype); at++)
            ((uint8_t *)row)[at] = (uint8_t)random_bits(&random);
        return;
    }
    for (int64_t at = 0; at < count; at++)
        epf_store_float(row, dtype, at, random_float(&random, -2, 2));
    if (shape->wild && (content == CONTENT_INPUT || content == CONTENT_RESULT))
        make_wild(&random, dtype, count, row);
}

static int64_t draw_id(const test_team *team, const test_shape *shape, uint64_t *random) {
    const reference_exchange exchange = {.ranks = me.ranks, .experts = team->config.experts};
    int64_t ids = exchange.experts + team->config.identity_experts;
    // Ranks past the number of experts hold none.
    int chosen = (int)(shape->seed % (uint64_t)epf_min(me.ranks, exchange.experts));
    int64_t first = reference_first_expert(&exchange, chosen);
    int64_t end = reference_first_expert(&exchange, chosen + 1);
    if (shape->bad_ids && random_between(random, 0, 15) == 0) {
        const int64_t bad[] = {ids,     -2,        INT32_MAX,  INT32_MIN,
                               1 << 16, INT64_MIN, UINT32_MAX, (INT64_C(1) << 32) + first};
        return bad[random_between(random, 0, shape->wide_ids ? 7 : 4)];
    }
    int64_t id = random_between(random, 0, ids - 1);
    switch (shape->spread) {
    case SPREAD_SPARSE:
        return random_between(random, 0, 3) ? EPF_NO_EXPERT : id;
    case SPREAD_ONE_RANK:
        return random_between(random, first, end - 1);
    case SPREAD_ONE_EXPERT:
        return end - 1;
    case SPREAD_IDLE_RANK:
        return id >= first && id < end ? EPF_NO_EXPERT : id;
    default:
        return random_between(random, 0, 31) ? id : EPF_NO_EXPERT;
    }
}

static int compare_ids(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left; // unsigned, so that -1 comes last
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

// A map holds each id once, in ascending order.
static void order_as_map(int64_t *ids, int topk) {
    qsort(ids, (size_t)topk, sizeof *ids, compare_ids);
    for (int k = topk - 1; k > 0; k--)
        if (ids[k] == ids[k - 1])
            ids[k] = EPF_NO_EXPERT;
    qsort(ids, (size_t)topk, sizeof *ids, compare_ids);
}

void make_routing(const test_team *team, const test_shape *shape, int rank, int64_t *ids,
                  float *weights) {
    uint64_t random = sequence_of(shape->seed, CONTENT_ROUTING, (reference_origin){rank, 0, 0});
    for (int64_t choice = 0; choice < tokens_of(shape, rank) * shape->topk; choice++) {
        ids[choice] = shape->ids ? shape->ids[choice] : draw_id(team, shape, &random);
        float weight = random_between(&random, 0, 31) ? random_float(&random, -0.5f, 1) : 0;
        weights[choice] = shape->unit_weights ? 1
                          : shape->weights    ? shape->weights[choice]
                                              : weight;
    }
    for (int64_t token = 0; shape->map && token < tokens_of(shape, rank); token++)
        order_as_map(ids + token * shape->topk, shape->topk);
}
