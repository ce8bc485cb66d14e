// The routing conversions, against their reference and against results worked out by hand.
#include "check.h"
#include "core/dtype.h"
#include "support/conversion.h"
#include "support/device.h"
#include "support/random.h"

#include <math.h>

#define RANDOM_SHAPES 400
#define EVERY_ARRAY (WITH_WEIGHTS | WITH_MAP | WITH_BITMAP | WITH_PROBABILITIES | WITH_DROPPED)

static epf_convert_args shape_of(int64_t tokens, int topk, int experts) {
    return (epf_convert_args){.size = sizeof(epf_convert_args),
                              .backend = test_backend,
                              .tokens = tokens,
                              .topk = topk,
                              .experts = experts,
                              .columns = experts,
                              .ids_dtype = EPF_INT64};
}

// Afterwards the host's arrays hold the result. The back end gets zeros for defaults, where it can.
static int64_t run(conversion *work, int kind, const char *words) {
    epf_convert_args args = work->on_device;
    if (args.first_expert + args.columns == args.experts)
        args.columns = 0;
    if (args.ids_stride == args.topk)
        args.ids_stride = 0;
    if (args.bitmap_stride == (work->on_device.columns + 7) / 8)
        args.bitmap_stride = 0;
    conversion_upload(work);
    epf_status status = conversion_kinds[kind].run(&args, work->stream);
    int64_t dropped = conversion_compare(work, &conversion_kinds[kind]);
    CHECK_THAT(dropped >= 0, "%s differs at T %lld, K %d, E %d, %d columns from %d",
               conversion_kinds[kind].name, (long long)args.tokens, args.topk, args.experts,
               args.columns, args.first_expert);
    if (dropped && test_backend == EPF_BACKEND_CPU)
        CHECK_FAILS(status, EPF_ERROR_EXPERT_ID, words);
    else
        CHECK_OK(status);
    return dropped;
}

#define FILL(array, type, ...) memcpy(array, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))
#define CHECK_HOLDS(array, type, ...)                                                              \
    for (size_t at = 0; at < sizeof((type[]){__VA_ARGS__}) / sizeof(type); at++)                   \
    CHECK(((const type *)(array))[at] == ((type[]){__VA_ARGS__})[at])

static void there_and_back(void) {
    uint64_t seed = 1;
    conversion work = conversion_create(shape_of(2, 3, 10), EVERY_ARRAY, false, &seed);
    epf_convert_args *args = &work.on_host;
    FILL(args->ids, int64_t, 9, 2, -1, 3, 0, 3);
    FILL(args->weights, float, 0.75f, 0.25f, NAN, 0.5f, 0, 0.25f);
    CHECK(run(&work, LISTS_TO_DENSE, NULL) == 0);
    CHECK_HOLDS(args->bitmap, uint8_t, 0x04, 0x02, 0x09, 0x00);
    CHECK_HOLDS(args->map, uint8_t, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0);
    CHECK_HOLDS(args->probabilities, float, 0, 0, 0.25f, 0, 0, 0, 0, 0, 0, 0.75f, 0, 0, 0, 0.75f);
    CHECK(run(&work, GATHER_FROM_DENSE, NULL) == 0);
    CHECK_HOLDS(args->weights, float, 0.75f, 0.25f, 0, 0.75f, 0, 0.75f);
    args->bitmap = work.on_device.bitmap = NULL;
    CHECK(run(&work, DENSE_TO_LISTS, NULL) == 0);
    CHECK_HOLDS(args->ids, int64_t, 2, 9, -1, 0, 3, -1);
    CHECK_HOLDS(args->weights, float, 0.25f, 0.75f, 0, 0, 0.75f, 0);
    conversion_destroy(&work);
}

static void a_range_has_its_own_columns(void) {
    uint64_t seed = 2;
    epf_convert_args shape = shape_of(1, 4, 12);
    shape.first_expert = 3;
    shape.columns = 3;
    conversion work = conversion_create(shape, WITH_WEIGHTS | WITH_BITMAP, false, &seed);
    FILL(work.on_host.ids, int64_t, 5, 6, 2, 3);
    CHECK(run(&work, LISTS_TO_DENSE, NULL) == 0);
    CHECK_HOLDS(work.on_host.bitmap, uint8_t, 0x05);
    CHECK(run(&work, DENSE_TO_LISTS, NULL) == 0);
    CHECK_HOLDS(work.on_host.ids, int64_t, 3, 5, -1, -1);
    work.on_host.local_ids = work.on_device.local_ids = true;
    CHECK(run(&work, DENSE_TO_LISTS, NULL) == 0);
    CHECK_HOLDS(work.on_host.ids, int64_t, 0, 2, -1, -1);
    CHECK_HOLDS(work.on_host.weights, float, 1, 1, 0, 0);
    conversion_destroy(&work);
}

static void bad_choices_are_dropped_and_reported(void) {
    uint64_t seed = 3;
    conversion work = conversion_create(shape_of(3, 2, 4), EVERY_ARRAY - WITH_BITMAP, false, &seed);
    epf_convert_args *args = &work.on_host;
    *args->dropped = 100;
    FILL(args->ids, int64_t, 1, -1, 0, (INT64_C(1) << 32) + 3, 4, INT64_MIN);
    CHECK(run(&work, LISTS_TO_DENSE, "token 1 chose expert 4294967299") == 3);
    CHECK_HOLDS(args->map, uint8_t, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0);
    CHECK(run(&work, GATHER_FROM_DENSE, "from 0 to 3") == 3);
    FILL(args->map + 8, uint8_t, 0, 255, 128, 2);
    CHECK(run(&work, DENSE_TO_LISTS, "token 2 has more experts set than topk") == 1);
    CHECK_HOLDS(args->ids, int64_t, 1, -1, 0, -1, 1, 2);
    CHECK(*args->dropped == 107);
    conversion_destroy(&work);
}

// ---- Random shapes ----

static bool chance(uint64_t *seed, int one_in) {
    return random_between(seed, 1, one_in) == 1;
}

static epf_convert_args random_shape(uint64_t *seed) {
    static const int experts[] = {1, 7, 8, 9, 63, 64, 65, 160, 256, 257, 512, 1000, 4096, 8192};
    epf_convert_args shape =
        shape_of(0, (int)random_between(seed, 1, chance(seed, 2) ? 8 : EPF_MAX_TOPK),
                 experts[random_between(seed, 0, EPF_COUNT_OF(experts) - 1)]);
    shape.tokens = random_between(seed, 0, shape.experts > 512 ? 10 : 70);
    shape.ids_dtype = chance(seed, 2) ? EPF_INT32 : EPF_INT64;
    shape.local_ids = chance(seed, 3);
    if (chance(seed, 2)) {
        shape.first_expert = (int32_t)random_between(seed, 0, shape.experts);
        int rest = shape.experts - shape.first_expert;
        shape.columns = rest ? (int32_t)random_between(seed, 1, rest) : 0;
    }
    return shape;
}

static int random_arrays(uint64_t *seed, int kind) {
    int arrays = (int)random_between(seed, 0, EVERY_ARRAY);
    if (kind == GATHER_FROM_DENSE)
        return arrays | WITH_WEIGHTS | WITH_PROBABILITIES;
    if (kind == DENSE_TO_LISTS)
        return (arrays & ~WITH_BITMAP) | (arrays & WITH_MAP ? 0 : WITH_BITMAP);
    return arrays & (WITH_MAP | WITH_BITMAP | WITH_PROBABILITIES) ? arrays : arrays | WITH_MAP;
}

// Many crowd into a few columns, so that ids repeat and share bytes of the bitmap.
static void fill_ids(const epf_convert_args *args, bool faulty, uint64_t *seed) {
    int last = (args->local_ids ? args->columns : args->experts) - 1;
    for (int64_t token = 0; token < args->tokens; token++) {
        int64_t crowd = random_between(seed, -1, last);
        for (int k = 0; k < args->topk; k++) {
            int64_t id = chance(seed, 2) ? epf_min(crowd + random_between(seed, 0, 3), last)
                                         : random_between(seed, -1, last);
            if (faulty && chance(seed, 20))
                id = chance(seed, 2) ? -2 : last + 1;
            epf_store_id(args->ids, args->ids_dtype, token * args->ids_stride + k, (int32_t)id);
        }
    }
}

// The bitmap's spare bits keep their junk.
static void set_column(const epf_convert_args *args, int64_t token, int column, int value) {
    if (args->map) {
        args->map[token * args->map_stride + column] = (uint8_t)value;
        return;
    }
    uint8_t *byte = &args->bitmap[token * args->bitmap_stride + column / 8];
    *byte = (uint8_t)((*byte & ~(1 << column % 8)) | (value != 0) << column % 8);
}

static void fill_dense(const epf_convert_args *args, bool faulty, uint64_t *seed) {
    for (int64_t token = 0; args->columns && token < args->tokens; token++) {
        for (int column = 0; column < args->columns; column++)
            set_column(args, token, column, 0);
        int most = faulty && chance(seed, 4) ? 2 * args->columns : args->topk;
        for (int64_t left = random_between(seed, 0, most); left > 0; left--)
            set_column(args, token, (int)random_between(seed, 0, args->columns - 1),
                       1 << random_between(seed, 0, 7));
    }
}

static conversion random_conversion(epf_convert_args shape, int kind, bool faulty, uint64_t *seed) {
    conversion work = conversion_create(shape, random_arrays(seed, kind), !chance(seed, 3), seed);
    (kind == DENSE_TO_LISTS ? fill_dense : fill_ids)(&work.on_host, faulty, seed);
    return work;
}

static void random_shapes_match_the_reference(void) {
    for (int kind = 0; kind < CONVERSION_KINDS; kind++) {
        int64_t dropped = 0;
        for (uint64_t trial = 0; trial < RANDOM_SHAPES; trial++) {
            uint64_t seed = trial;
            bool faulty = trial % 3 == 0;
            conversion work = random_conversion(random_shape(&seed), kind, faulty, &seed);
            int64_t count = run(&work, kind, "dropped");
            CHECK(faulty || count == 0);
            dropped += count;
            conversion_destroy(&work);
        }
        CHECK(dropped > 0);
    }
}

// More tokens than CUDA's largest grid takes in one pass.
static void a_long_batch_is_converted_whole(void) {
    for (int kind = 0; kind < CONVERSION_KINDS; kind++) {
        uint64_t seed = 4;
        int topk = kind == GATHER_FROM_DENSE ? EPF_MAX_TOPK : 2;
        epf_convert_args shape = shape_of(270001, topk, 3);
        shape.ids_dtype = EPF_INT32;
        conversion work = random_conversion(shape, kind, true, &seed);
        CHECK(run(&work, kind, "dropped") > 0);
        conversion_destroy(&work);
    }
}

static void rows_may_lie_far_apart(void) {
    const int64_t stride = (INT64_C(1) << 31) + 3;
    uint64_t seed = 5;
    conversion work = conversion_create(shape_of(2, 1, 4), 0, false, &seed);
    epf_convert_args args = work.on_device;
    args.map = device_alloc(test_backend, (size_t)stride + 4);
    args.map_stride = stride;
    int64_t ids[] = {2, 1};
    uint8_t row[4];
    device_copy(test_backend, args.ids, ids, sizeof ids, work.stream);
    CHECK_OK(epf_lists_to_dense(&args, work.stream));
    device_copy(test_backend, row, args.map + stride, sizeof row, work.stream);
    CHECK_HOLDS(row, uint8_t, 0, 1, 0, 0);
    device_fill(test_backend, args.ids, 0, sizeof ids, work.stream);
    CHECK_OK(epf_dense_to_lists(&args, work.stream));
    device_copy(test_backend, ids, args.ids, sizeof ids, work.stream);
    CHECK_HOLDS(ids, int64_t, 2, 1);
    device_free(test_backend, args.map);
    conversion_destroy(&work);
}

static void graphs_replay_on_new_inputs(void) {
    for (int kind = 0; kind < CONVERSION_KINDS; kind++) {
        uint64_t seed = 6;
        conversion work = random_conversion(shape_of(33, 8, 256), kind, false, &seed);
        device_capture_begin(work.stream);
        CHECK_OK(conversion_kinds[kind].run(&work.on_device, work.stream));
        device_graph *graph = device_capture_end(work.stream);
        for (int replay = 0; replay < 3; replay++) {
            (kind == DENSE_TO_LISTS ? fill_dense : fill_ids)(&work.on_host, true, &seed);
            conversion_upload(&work);
            device_graph_launch(graph, work.stream);
            CHECK(conversion_compare(&work, &conversion_kinds[kind]) > 0);
        }
        device_graph_destroy(graph);
        conversion_destroy(&work);
    }
}

#define CHECK_REFUSED(function, field, value, words)                                               \
    do {                                                                                           \
        epf_convert_args args = work.on_device;                                                    \
        args.field = value;                                                                        \
        CHECK_FAILS(function(&args, work.stream), EPF_ERROR_ARGUMENT, words);                      \
    } while (0)

static void bad_arguments_are_refused(void) {
    uint64_t seed = 7;
    conversion work = conversion_create(shape_of(2, 3, 10), WITH_MAP | WITH_WEIGHTS, false, &seed);
    CHECK_FAILS(epf_lists_to_dense(NULL, work.stream), EPF_ERROR_ARGUMENT, "args");
    CHECK_REFUSED(epf_lists_to_dense, backend, (epf_backend)2, "backend is 2");
    CHECK_REFUSED(epf_lists_to_dense, tokens, -1, "tokens is -1");
    CHECK_REFUSED(epf_lists_to_dense, topk, 33, "topk is 33");
    CHECK_REFUSED(epf_lists_to_dense, experts, 0, "experts is 0");
    CHECK_REFUSED(epf_lists_to_dense, first_expert, 11, "first_expert is 11");
    CHECK_REFUSED(epf_lists_to_dense, first_expert, 1, "columns is 10; it must be from 0 to 9");
    CHECK_REFUSED(epf_lists_to_dense, ids_dtype, EPF_FLOAT32, "ids_dtype is float32");
    CHECK_REFUSED(epf_lists_to_dense, ids, NULL, "ids is NULL");
    CHECK_REFUSED(epf_lists_to_dense, ids, work.device + 4, "aligned");
    CHECK_REFUSED(epf_lists_to_dense, dropped, (int64_t *)(work.device + 4), "dropped is at");
    CHECK_REFUSED(epf_lists_to_dense, map_stride, 9, "the stride of map is 9");
    CHECK_REFUSED(epf_lists_to_dense, weights_stride, INT64_MAX / 2, "past any address");
    CHECK_REFUSED(epf_lists_to_dense, map, NULL, "set at least one");
    CHECK_REFUSED(epf_dense_to_lists, map, NULL, "both NULL");
    CHECK_REFUSED(epf_dense_to_lists, bitmap, work.on_device.map, "both set");
    CHECK_REFUSED(epf_gather_from_dense, probabilities, NULL, "probabilities is NULL");
    CHECK_REFUSED(epf_gather_from_dense, weights, NULL, "weights is NULL");
    CHECK_REFUSED(epf_lists_to_dense, map, work.on_device.ids, "overlaps ids");
    CHECK_REFUSED(epf_dense_to_lists, weights, work.on_device.ids, "overlaps weights");
    epf_convert_args empty = shape_of(0, 1, 1);
    for (int kind = 0; kind < CONVERSION_KINDS; kind++)
        CHECK_OK(conversion_kinds[kind].run(&empty, work.stream));
    conversion_destroy(&work);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(there_and_back),
        CASE(a_range_has_its_own_columns),
        CASE(bad_choices_are_dropped_and_reported),
        CASE(random_shapes_match_the_reference),
        CASE(a_long_batch_is_converted_whole),
        CASE(rows_may_lie_far_apart),
        CASE(bad_arguments_are_refused),
        CASE(graphs_replay_on_new_inputs),
    };
    // The last case has no meaning on the CPU.
    bool on_cuda = argc > 1 && strcmp(argv[1], "cuda") == 0;
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases) - !on_cuda);
}
