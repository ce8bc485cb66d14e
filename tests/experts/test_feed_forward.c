// epf_feed_forward against its reference.
//
//     test_feed_forward BACKEND [default|mma] [plain|fp8|mxfp4] [CASE...]
//
// On CUDA each call takes the default kernels and then the plain tensor-core ones, unless one of
// the two is named. A wrong result does not end the program, so that one run shows all of them.
#include "check.h"
#include "trial.h"

#include "core/dtype.h"
#include "support/device.h"
#include "support/random.h"

#define FORMATS 3
#define FP8 EPF_WEIGHTS_FP8_BLOCK

static bool format_is_tested[FORMATS] = {true, true, true};

// Either side of each size of tile.
static const int32_t edge_counts[] = {17, 0, 1, 7, 8, 9, 16, 300, 33, 64, 65, 100, 128, 129};
#define EDGES ((int32_t)EPF_COUNT_OF(edge_counts))
static const int32_t few_counts[EDGES] = {1, 2, 0, 0, 1, 0, 3, 0, 0, 0, 1};

static bool on_gpu(void) {
    return test_backend == EPF_BACKEND_CUDA;
}

static int block_of(epf_weight_format format) {
    return format == FP8 ? 128 : format == EPF_WEIGHTS_MXFP4 ? 32 : on_gpu() ? 8 : 1;
}

static epf_experts shape_of(epf_weight_format format, int count, int hidden, int intermediate) {
    return (epf_experts){.size = sizeof(epf_experts),
                         .count = count,
                         .hidden = hidden,
                         .intermediate = intermediate,
                         .dtype = EPF_BFLOAT16,
                         .format = format};
}

static void for_each_format(void (*run)(epf_weight_format format)) {
    for (int format = 0; format < FORMATS; format++)
        if (format_is_tested[format])
            run((epf_weight_format)format);
}

// Defines a case that runs its body for each format.
#define FORMAT_CASE(name)                                                                          \
    static void name##_in(epf_weight_format format);                                               \
    static void name(void) {                                                                       \
        for_each_format(name##_in);                                                                \
    }                                                                                              \
    static void name##_in(epf_weight_format format)

FORMAT_CASE(row_counts) {
    trial t = trial_create(shape_of(format, EDGES, 256, 128), false, 1);
    trial_call(&t, (call_shape){.counts = few_counts});
    trial_call(&t, (call_shape){.counts = edge_counts});
    trial_call(&t, (call_shape){.counts = (const int32_t[EDGES]){0}, .spare_rows = 9});
    trial_destroy(&t);
}

FORMAT_CASE(activations) {
    static const epf_experts forms[] = {
        {.activation = EPF_ACTIVATION_SWIGLU},
        {.activation = EPF_ACTIVATION_SWIGLU, .limit = 0.75f},
        {.alpha = 1.702f, .limit = 1.5f, .up_offset = 1, .interleaved = 1},
        {.activation = EPF_ACTIVATION_GEGLU},
        {.activation = EPF_ACTIVATION_GEGLU, .limit = 1, .up_offset = -0.5f, .interleaved = 1},
        {.activation = EPF_ACTIVATION_RELU2},
        {.activation = EPF_ACTIVATION_RELU2}};
    for (epf_dtype dtype = on_gpu() ? EPF_FLOAT16 : EPF_FLOAT32; dtype <= EPF_BFLOAT16; dtype++)
        for (size_t at = 0; at < EPF_COUNT_OF(forms); at++) {
            epf_experts shape = shape_of(format, 2, 128, 256);
            shape.dtype = dtype;
            shape.activation = forms[at].activation;
            shape.alpha = forms[at].alpha;
            shape.limit = forms[at].limit;
            shape.up_offset = forms[at].up_offset;
            shape.interleaved = format != FP8 && forms[at].interleaved;
            trial t = trial_create(shape, at % 2 == 0, 10 + at);
            trial_call(&t, (call_shape){.counts = (const int32_t[]){5, 12}});
            if (on_gpu())
                trial_call(&t, (call_shape){.counts = (const int32_t[]){270, 150}});
            trial_destroy(&t);
        }
}

// One trial makes all these calls, so each must give the bits of the others.
FORMAT_CASE(invariance) {
    static const call_shape shapes[] = {{.layout = GAPS},
                                        {.layout = PADDED, .strided = true},
                                        {.reversed = true, .spare_rows = 2000},
                                        {.in_place = true},
                                        {.layout = GAPS, .in_place = true, .strided = true},
                                        {.sms = 1},
                                        {.sms = 3},
                                        {.nan_rows = true},
                                        {.cut_rows = 3},
                                        {.layout = GAPS, .replayed = true}};
    trial t =
        trial_create(shape_of(format, EDGES, on_gpu() ? 640 : 128, on_gpu() ? 384 : 128), true, 2);
    for (size_t at = 0; at < EPF_COUNT_OF(shapes); at++)
        for (int many = 0; many < 2; many++) {
            call_shape shape = shapes[at];
            shape.counts = many ? edge_counts : few_counts;
            trial_call(&t, shape);
        }
    trial_destroy(&t);
}

static void quantized_rows(void) {
    static const call_shape shapes[] = {
        {.form = UNQUANTIZED},
        {.form = ROW_MAJOR_SCALES},
        {.form = ROW_MAJOR_SCALES, .layout = GAPS, .strided = true, .nan_rows = true},
        {.form = COLUMN_MAJOR_SCALES, .layout = GAPS, .replayed = true},
        {.form = COLUMN_MAJOR_SCALES, .strided = true},
        {.form = PER_EXPERT_SCALES, .layout = PADDED}};
    if (!format_is_tested[FP8])
        return;
    trial t = trial_create(shape_of(FP8, EDGES, 384, 128), false, 3);
    for (size_t at = 0; at < EPF_COUNT_OF(shapes); at++)
        for (int many = 0; many < 2; many++) {
            call_shape shape = shapes[at];
            shape.counts = many ? edge_counts : few_counts;
            trial_call(&t, shape);
        }
    trial_destroy(&t);
}

FORMAT_CASE(random_shapes) {
    uint64_t seed = 40 + format;
    int block = block_of(format), most = on_gpu() ? 1200 : 300;
    for (int round = 0; round < (on_gpu() ? 16 : 8); round++) {
        // The first three have the least H, I or both.
        int hidden = block * (int)random_between(&seed, 1, round < 2 ? 1 : most / block);
        int width =
            block * (int)random_between(&seed, 1, round == 0 || round == 2 ? 1 : most / block);
        epf_experts shape = shape_of(format, (int)random_between(&seed, 1, 5), hidden, width);
        shape.dtype = (epf_dtype)random_between(&seed, EPF_FLOAT32 + on_gpu(), EPF_BFLOAT16);
        shape.activation = (epf_activation)random_between(&seed, 0, EPF_ACTIVATION_RELU2);
        shape.interleaved = format != FP8 && shape.activation != EPF_ACTIVATION_RELU2 && round % 2;
        trial t = trial_create(shape, random_bits(&seed) % 2, random_bits(&seed));
        for (int call = 0; call < 3; call++) {
            int32_t counts[5];
            for (int slot = 0; slot < shape.count; slot++)
                counts[slot] = (call ? edge_counts : few_counts)[random_bits(&seed) % EDGES];
            call_shape asked = {.counts = counts};
            asked.layout = (row_layout)random_between(&seed, DENSE, PADDED);
            asked.strided = random_bits(&seed) % 2;
            asked.sms = (int)random_between(&seed, 0, 1) * 7;
            trial_call(&t, asked);
        }
        trial_destroy(&t);
    }
}

FORMAT_CASE(many_experts) {
    static int32_t counts[EPF_MAX_EXPERTS];
    int count = on_gpu() ? 1100 : 300, width = (int)epf_max(block_of(format), 32);
    uint64_t seed = 5;
    trial t = trial_create(shape_of(format, count, width, width), true, 5);
    for (int most = 2; most <= 200; most *= 100) {
        for (int slot = 0; slot < count; slot++)
            counts[slot] = slot % 31 && slot + 1 < count ? 0 : random_between(&seed, 1, most);
        trial_call(&t, (call_shape){.counts = counts});
    }
    trial_destroy(&t);
}

static void run_model(epf_experts shape, bool biased) {
    // Peers' errors, but for FP8: rounding both products' inputs costs that much on normal values.
    double bound = shape.format == FP8 ? 0.05 : 0.004;
    trial t = trial_create(shape, biased, 6);
    trial_call(&t, (call_shape){.counts = (const int32_t[]){8, 1}});
    if (on_gpu()) {
        trial_call(&t, (call_shape){.counts = (const int32_t[]){40, 23}, .layout = GAPS});
        trial_call(&t, (call_shape){.counts = (const int32_t[]){1100, 700}});
    }
    trial_compare_with_model(&t, bound);
    trial_destroy(&t);
}

FORMAT_CASE(model_shapes) {
    if (format != EPF_WEIGHTS_MXFP4)
        run_model(shape_of(format, 1 + on_gpu(), 2048, 768), false); // Qwen3-30B
    if (format != EPF_WEIGHTS_MXFP4 && on_gpu())
        run_model(shape_of(format, 2, 7168, 2048), false); // DeepSeek-V3
    if (format != FP8) {
        epf_experts gpt_oss = shape_of(format, 1 + on_gpu(), 2880, on_gpu() ? 2880 : 96);
        gpt_oss.alpha = 1.702f;
        gpt_oss.limit = 7;
        gpt_oss.up_offset = 1;
        gpt_oss.interleaved = 1;
        run_model(gpt_oss, true);
    }
}

FORMAT_CASE(wild_ranges) {
    trial t = trial_create(shape_of(format, EDGES, 128, 128), false, 7);
    for (int round = 0; round < (on_gpu() ? 8 : 5); round++)
        trial_call(&t, (call_shape){.counts = round < 4 ? few_counts : edge_counts,
                                    .layout = round % 2 ? GAPS : DENSE,
                                    .wild_ranges = true});
    trial_call(&t, (call_shape){.counts = few_counts});
    trial_destroy(&t);
}

#define CHECK_REFUSED(change, words)                                                               \
    do {                                                                                           \
        epf_experts experts = good_experts;                                                        \
        epf_feed_forward_args args = good;                                                         \
        (change);                                                                                  \
        CHECK_FAILS(epf_feed_forward(&experts, &args, NULL), EPF_ERROR_ARGUMENT, words);           \
    } while (0)

static void refusals(void) {
    trial t = trial_create(shape_of(FP8, 2, 128, 128), false, 8);
    const epf_experts good_experts = t.device;
    size_t bytes;
    CHECK_OK(epf_feed_forward_bytes(&good_experts, 4, &bytes));
    char *memory = device_alloc(test_backend, 4096 + bytes);
    const epf_feed_forward_args good = {.size = sizeof good,
                                        .rows = 4,
                                        .expert_offsets = (const int32_t *)memory,
                                        .input = memory + 1024,
                                        .output = memory + 2048,
                                        .workspace = memory + 4096,
                                        .workspace_bytes = bytes};
    CHECK_FAILS(epf_feed_forward(NULL, &good, NULL), EPF_ERROR_ARGUMENT, "experts");
    CHECK_FAILS(epf_feed_forward(&good_experts, NULL, NULL), EPF_ERROR_ARGUMENT, "args");
    CHECK_FAILS(epf_feed_forward_bytes(&good_experts, 4, NULL), EPF_ERROR_ARGUMENT, "bytes");
    CHECK_REFUSED(experts.count = -1, "experts.count is -1");
    CHECK_REFUSED(experts.format = 3, "experts.format is 3");
    CHECK_REFUSED(experts.hidden = 192, "multiples of 128");
    CHECK_REFUSED((experts.format = EPF_WEIGHTS_MXFP4, experts.intermediate = 48), "of 32");
    CHECK_REFUSED(experts.dtype = EPF_INT32, "experts.dtype is int32");
    CHECK_REFUSED(experts.activation = 3, "experts.activation is 3");
    CHECK_REFUSED(experts.limit = -1, "limit is -1");
    CHECK_REFUSED((experts.activation = EPF_ACTIVATION_GEGLU, experts.alpha = 2), "only SwiGLU");
    CHECK_REFUSED((experts.activation = EPF_ACTIVATION_RELU2, experts.limit = 2), "no gate");
    CHECK_REFUSED(experts.interleaved = 1, "experts.interleaved");
    CHECK_REFUSED(experts.down = NULL, "experts.down is NULL");
    CHECK_REFUSED(experts.gate_up_scales = NULL, "experts.gate_up_scales is NULL");
    CHECK_REFUSED(experts.format = EPF_WEIGHTS_PLAIN, "plain weights have none");
    CHECK_REFUSED(args.rows = -1, "rows is -1");
    CHECK_REFUSED(args.sms = -1, "sms is -1");
    CHECK_REFUSED(args.expert_offsets = NULL, "expert_offsets is NULL");
    CHECK_REFUSED(args.input = NULL, "input is NULL");
    CHECK_REFUSED(args.output_stride = 64, "stride of output is 64");
    CHECK_REFUSED(args.output = memory + 1280, "overlaps");
    CHECK_REFUSED(args.workspace = memory + 4112, "aligned to 256");
    CHECK_REFUSED(args.workspace_bytes--, "epf_feed_forward_bytes");
    if (on_gpu()) {
        CHECK_REFUSED(experts.dtype = EPF_FLOAT32, "experts.dtype is float32");
        CHECK_REFUSED(args.input_stride = 132, "multiples of 16");
    } else {
        trial three = trial_create(shape_of(FP8, 3, 128, 128), false, 8);
        memcpy(memory, (int32_t[]){0, 3, 1, 4}, 4 * sizeof(int32_t));
        CHECK_REFUSED(experts = three.device, "expert_offsets[2] is 1");
        trial_destroy(&three);
    }
    device_free(test_backend, memory);
    trial_destroy(&t);
}

// Narrows `tested` to the one of `names` that the second argument is, and drops that argument.
static void take_choice(int *argc, char **argv, const char *const *names, bool *tested, int count) {
    for (int at = 0; *argc > 2 && at < count; at++)
        if (strcmp(argv[2], names[at]) == 0) {
            memset(tested, 0, (size_t)count);
            tested[at] = true;
            memmove(argv + 2, argv + 3, (size_t)(--*argc - 2) * sizeof *argv);
            return;
        }
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(row_counts),     CASE(activations),  CASE(invariance),
                                      CASE(quantized_rows), CASE(model_shapes), CASE(random_shapes),
                                      CASE(many_experts),   CASE(wild_ranges),  CASE(refusals)};
    path_is_tested[PATH_MMA] = argc > 1 && strcmp(argv[1], "cuda") == 0;
    take_choice(&argc, argv, (const char *const[]){"default", "mma"}, path_is_tested, PATHS);
    take_choice(&argc, argv, (const char *const[]){"plain", "fp8", "mxfp4"}, format_is_tested,
                FORMATS);
    run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
    return trial_summary() > 0;
}
