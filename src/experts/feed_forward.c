// Checks a feed-forward call, fills in its defaults and picks the back end.
#include "core/arrays.h"
#include "core/overlap.h"
#include "device/device.h"
#include "experts/problem.h"

#include <math.h>

// So that the bytes of a row fit 32 bits, and those of all rows 64.
#define MOST_WIDTH (1 << 20)
#define GPU_ALIGNMENT 16

static int element_bytes_of(const epf_ffn *ffn) {
    return ffn->dtype == EPF_FLOAT32 ? 4 : 2;
}

static epf_status read_sizes(const epf_experts *experts) {
    static const char *const names[] = {"plain weights on a GPU", "FP8 weights", "MXFP4 weights"};
    const int multiples[] = {experts->backend == EPF_BACKEND_CPU ? 1 : 8, EPF_FP8_BLOCK,
                             EPF_MXFP4_BLOCK};
    EPF_TRY(epf_require_range("experts.format", experts->format, 0, EPF_WEIGHTS_MXFP4));
    EPF_TRY(epf_require_range("experts.count", experts->count, 0, EPF_MAX_EXPERTS));
    EPF_TRY(epf_require_range("experts.hidden", experts->hidden, 1, MOST_WIDTH));
    EPF_TRY(epf_require_range("experts.intermediate", experts->intermediate, 1, MOST_WIDTH));
    int multiple = multiples[experts->format];
    EPF_REQUIRE(experts->hidden % multiple == 0 && experts->intermediate % multiple == 0,
                "experts.hidden is %d and experts.intermediate is %d; with %s both must be "
                "multiples of %d",
                experts->hidden, experts->intermediate, names[experts->format], multiple);
    bool wide = experts->dtype == EPF_FLOAT32 && experts->backend == EPF_BACKEND_CPU;
    EPF_REQUIRE(wide || experts->dtype == EPF_BFLOAT16 || experts->dtype == EPF_FLOAT16,
                "experts.dtype is %s; it must be bfloat16, float16, or on the CPU float32",
                epf_dtype_name(experts->dtype));
    return EPF_OK;
}

static epf_status read_activation(const epf_experts *experts, epf_ffn *ffn) {
    // tanh(x) is 2 * sigmoid(2 * x) - 1, and the first factor is 2 * sqrt(2 / pi).
    const float gelu_linear = 1.5957691216f, gelu_cubic = gelu_linear * 0.044715f;
    EPF_TRY(epf_require_range("experts.activation", experts->activation, 0, EPF_ACTIVATION_RELU2));
    EPF_REQUIRE(isfinite(experts->alpha) && isfinite(experts->up_offset) && experts->limit >= 0,
                "experts.alpha is %g, up_offset is %g and limit is %g; the first two must be "
                "finite, and the last at least 0",
                experts->alpha, experts->up_offset, experts->limit);
    EPF_REQUIRE(experts->alpha == 0 || experts->activation == EPF_ACTIVATION_SWIGLU,
                "experts.alpha is %g, but only SwiGLU has one", experts->alpha);
    ffn->gated = experts->activation != EPF_ACTIVATION_RELU2;
    ffn->interleaved = experts->interleaved != 0;
    EPF_REQUIRE(ffn->gated || !(experts->limit != 0 || experts->up_offset != 0 || ffn->interleaved),
                "squared ReLU has no gate, so experts.limit, up_offset and interleaved must be 0");
    EPF_REQUIRE(!ffn->interleaved || experts->format != EPF_WEIGHTS_FP8_BLOCK,
                "experts.interleaved is set, but FP8 weights must have the gate's rows first");
    ffn->gating = (epf_gating){experts->alpha != 0 ? experts->alpha : 1, 0,
                               experts->limit != 0 ? experts->limit : INFINITY, experts->up_offset};
    if (experts->activation == EPF_ACTIVATION_GEGLU)
        ffn->gating.linear = gelu_linear, ffn->gating.cubic = gelu_cubic;
    return EPF_OK;
}

epf_status epf_read_experts(const epf_experts *theirs, epf_backend *backend, epf_ffn *ffn) {
    epf_experts experts;
    EPF_TRY(epf_read_struct(&experts, sizeof experts, theirs, "experts"));
    EPF_TRY(epf_require_backend(experts.backend));
    EPF_TRY(read_sizes(&experts));
    *backend = experts.backend;
    *ffn = (epf_ffn){.dtype = experts.dtype,
                     .format = experts.format,
                     .experts = experts.count,
                     .hidden = experts.hidden,
                     .intermediate = experts.intermediate};
    EPF_TRY(read_activation(&experts, ffn));
    ffn->gate_up = (epf_matrices){experts.gate_up, experts.gate_up_scales, experts.gate_up_bias,
                                  (1 + ffn->gated) * ffn->intermediate, ffn->hidden};
    ffn->down = (epf_matrices){experts.down, experts.down_scales, experts.down_bias, ffn->hidden,
                               ffn->intermediate};
    return EPF_OK;
}

static epf_status read_rows(int64_t rows, epf_backend backend, epf_ffn *ffn, size_t *bytes) {
    if (EPF_WITH_HIP && EPF_IS_GPU(backend))
        return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                        EPF_HIP_LACKS "the experts' kernels, and so epf_feed_forward, epf_layer "
                                      "and quantised experts; multiply with another library");
    EPF_TRY(epf_require_range("rows", rows, 0, INT32_MAX));
    ffn->rows = (int32_t)rows;
    *bytes = (size_t)(EPF_IS_GPU(backend) ? epf_ffn_gpu_bytes(ffn) : epf_ffn_cpu_bytes(ffn));
    return EPF_OK;
}

epf_status epf_feed_forward_bytes(const epf_experts *experts, int64_t rows, size_t *bytes) {
    epf_backend backend;
    epf_ffn ffn;
    EPF_REQUIRE(bytes, "bytes is NULL");
    EPF_TRY(epf_read_experts(experts, &backend, &ffn));
    return read_rows(rows, backend, &ffn, bytes);
}

static epf_status check_matrices(const char *name, const epf_ffn *ffn, const epf_matrices *matrices,
                                 epf_backend backend) {
    bool plain = ffn->format == EPF_WEIGHTS_PLAIN, fp8 = ffn->format == EPF_WEIGHTS_FP8_BLOCK;
    int element_bytes = element_bytes_of(ffn);
    int alignment = EPF_IS_GPU(backend) ? GPU_ALIGNMENT : plain ? element_bytes : 1;
    EPF_REQUIRE(matrices->weights, "experts.%s is NULL", name);
    EPF_REQUIRE(((uintptr_t)matrices->weights & (uintptr_t)(alignment - 1)) == 0,
                "experts.%s is at %p; it must be aligned to %d bytes", name,
                (const void *)matrices->weights, alignment);
    EPF_REQUIRE(plain == !matrices->scales, "experts.%s_scales is %s", name,
                plain ? "given, but plain weights have none" : "NULL, but the format has scales");
    EPF_TRY(
        epf_check_alignment("an array of scales", matrices->scales, fp8 ? EPF_FLOAT32 : EPF_BYTE));
    EPF_REQUIRE(!EPF_IS_GPU(backend) || (uintptr_t)matrices->scales % 4 == 0,
                "experts.%s_scales is at %p; on a GPU it must be aligned to 4 bytes", name,
                (const void *)matrices->scales);
    EPF_TRY(epf_check_alignment("a bias", matrices->bias, ffn->dtype));
    return EPF_OK;
}

static void add_matrices(epf_regions *regions, const char *name, const epf_ffn *ffn,
                         const epf_matrices *matrices) {
    bool plain = ffn->format == EPF_WEIGHTS_PLAIN, fp8 = ffn->format == EPF_WEIGHTS_FP8_BLOCK;
    int element_bytes = element_bytes_of(ffn);
    int64_t outputs = (int64_t)ffn->experts * matrices->outputs, count = outputs * matrices->inputs;
    epf_add_vector(regions, name, EPF_INPUT, matrices->weights, plain || fp8 ? count : count / 2,
                   plain ? element_bytes : 1);
    epf_add_vector(regions, "the experts' scales", EPF_INPUT, matrices->scales,
                   count / (fp8 ? EPF_FP8_BLOCK * EPF_FP8_BLOCK : EPF_MXFP4_BLOCK), fp8 ? 4 : 1);
    epf_add_vector(regions, "a bias", EPF_INPUT, matrices->bias, outputs, element_bytes);
}

void epf_add_expert_regions(epf_regions *regions, const epf_ffn *ffn) {
    add_matrices(regions, "gate_up", ffn, &ffn->gate_up);
    add_matrices(regions, "down", ffn, &ffn->down);
}

// Turns `*stride` into bytes.
static epf_status read_array(const char *name, const void *data, int element_bytes,
                             const epf_ffn *ffn, epf_backend backend, int64_t *stride) {
    EPF_TRY(epf_read_matrix(name, data, ffn->rows, ffn->hidden, element_bytes, stride));
    *stride *= element_bytes;
    EPF_REQUIRE(!EPF_IS_GPU(backend) || ((uintptr_t)data | (uint64_t)*stride) % GPU_ALIGNMENT == 0,
                "%s is at %p, with rows %" PRId64 " bytes apart; on a GPU both must be multiples "
                "of %d",
                name, data, *stride, GPU_ALIGNMENT);
    return EPF_OK;
}

static epf_status read_scales(const epf_feed_forward_args *args, epf_ffn *ffn) {
    if (!args->input_scales)
        return EPF_OK;
    EPF_REQUIRE(ffn->format == EPF_WEIGHTS_FP8_BLOCK,
                "input_scales is given, but only FP8 weights take FP8 rows");
    EPF_TRY(epf_check_alignment("input_scales", args->input_scales, EPF_FLOAT32));
    EPF_TRY(
        epf_require_range("input_scales_row_stride", args->input_scales_row_stride, 0, INT32_MAX));
    EPF_TRY(epf_require_range("input_scales_column_stride", args->input_scales_column_stride, 0,
                              INT32_MAX));
    EPF_TRY(epf_require_range("input_scales_expert_stride", args->input_scales_expert_stride, 0,
                              INT64_MAX / 8 / EPF_MAX_EXPERTS));
    ffn->input_scales = args->input_scales;
    ffn->scale_column_stride = epf_max(args->input_scales_column_stride, 1);
    ffn->scale_row_stride = args->input_scales_row_stride
                                ? args->input_scales_row_stride
                                : ffn->hidden / EPF_FP8_BLOCK * ffn->scale_column_stride;
    ffn->scale_expert_stride = args->input_scales_expert_stride;
    return EPF_OK;
}

static epf_status read_arrays(const epf_feed_forward_args *args, epf_backend backend, size_t bytes,
                              epf_ffn *ffn) {
    int element_bytes = element_bytes_of(ffn);
    int input_bytes = args->input_scales ? 1 : element_bytes;
    epf_regions regions;
    regions.count = 0;
    EPF_TRY(check_matrices("gate_up", ffn, &ffn->gate_up, backend));
    EPF_TRY(check_matrices("down", ffn, &ffn->down, backend));
    EPF_TRY(epf_check_alignment("expert_offsets", args->expert_offsets, EPF_INT32));
    EPF_TRY(epf_check_alignment("expert_counts", args->expert_counts, EPF_INT32));
    ffn->offsets = args->expert_offsets, ffn->counts = args->expert_counts;
    ffn->input = args->input, ffn->input_stride = args->input_stride;
    ffn->output = args->output, ffn->output_stride = args->output_stride;
    ffn->workspace = args->workspace;
    EPF_TRY(read_array("input", ffn->input, input_bytes, ffn, backend, &ffn->input_stride));
    EPF_TRY(read_array("output", ffn->output, element_bytes, ffn, backend, &ffn->output_stride));
    EPF_TRY(read_scales(args, ffn));
    EPF_REQUIRE(ffn->workspace && (uintptr_t)ffn->workspace % EPF_WORKSPACE_ALIGNMENT == 0,
                "workspace is at %p; it must be aligned to %d bytes, and not NULL", args->workspace,
                EPF_WORKSPACE_ALIGNMENT);
    EPF_REQUIRE(args->workspace_bytes >= bytes,
                "workspace_bytes is %zu, but %d rows need %zu; epf_feed_forward_bytes tells",
                args->workspace_bytes, ffn->rows, bytes);

    epf_add_expert_regions(&regions, ffn);
    epf_add_vector(&regions, "expert_offsets", EPF_INPUT, ffn->offsets, ffn->experts + 1, 4);
    epf_add_vector(&regions, "expert_counts", EPF_INPUT, ffn->counts, ffn->experts, 4);
    // With an expert stride, only the scales of each expert's first row are known to exist.
    epf_add_region(
        &regions, &(epf_region){.name = "input_scales",
                                .use = EPF_INPUT,
                                .begin = (uintptr_t)ffn->input_scales,
                                .bytes = ffn->input_scales ? 4 : 0,
                                .counts = {ffn->scale_expert_stride ? ffn->experts : ffn->rows,
                                           ffn->hidden / EPF_FP8_BLOCK, 1},
                                .strides = {4 * (ffn->scale_expert_stride ? ffn->scale_expert_stride
                                                                          : ffn->scale_row_stride),
                                            4 * ffn->scale_column_stride}});
    epf_add_matrix(&regions, "input", EPF_INPUT | EPF_ELEMENTWISE, ffn->input, ffn->rows,
                   (int64_t)ffn->hidden * input_bytes, 1, ffn->input_stride);
    epf_add_matrix(&regions, "output", EPF_OUTPUT | EPF_ELEMENTWISE, ffn->output, ffn->rows,
                   (int64_t)ffn->hidden * element_bytes, 1, ffn->output_stride);
    epf_add_vector(&regions, "workspace", EPF_OUTPUT, ffn->workspace, (int64_t)bytes, 1);
    return epf_require_apart(&regions);
}

static bool has_work(const epf_ffn *ffn) {
    return ffn->rows > 0 && ffn->experts > 0;
}

epf_status epf_read_feed_forward(const epf_experts *experts, const epf_feed_forward_args *theirs,
                                 epf_backend *backend, epf_ffn *ffn) {
    epf_feed_forward_args args;
    size_t bytes;
    EPF_TRY(epf_read_experts(experts, backend, ffn));
    EPF_TRY(epf_read_struct(&args, sizeof args, theirs, "args"));
    EPF_TRY(read_rows(args.rows, *backend, ffn, &bytes));
    EPF_TRY(epf_require_range("sms", args.sms, 0, INT32_MAX));
    ffn->sms = (int32_t)args.sms;
    return has_work(ffn) ? read_arrays(&args, *backend, bytes, ffn) : EPF_OK;
}

epf_status epf_ffn_run(const epf_ffn *ffn, epf_backend backend, epf_stream stream) {
    if (!has_work(ffn))
        return EPF_OK;
    return EPF_IS_GPU(backend) ? epf_ffn_gpu(ffn, stream) : epf_ffn_cpu(ffn);
}

epf_status epf_feed_forward(const epf_experts *experts, const epf_feed_forward_args *args,
                            epf_stream stream) {
    epf_backend backend;
    epf_ffn ffn;
    EPF_TRY(epf_read_feed_forward(experts, args, &backend, &ffn));
    EPF_REQUIRE(ffn.offsets || !has_work(&ffn), "expert_offsets is NULL");
    return epf_ffn_run(&ffn, backend, stream);
}
