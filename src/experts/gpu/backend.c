// A feed-forward call on a GPU: the workspace's layout, and the choice of kernels.
#include "experts/gpu/plan.h"

#define MOST_DEVICES 256
#define HOPPER_MAJOR 9

typedef struct device_facts {
    int16_t sms; // 0 until the kernels are loaded
    bool hopper, pdl;
} __attribute__((aligned(4))) device_facts;

// Any thread writes and reads these two, relaxed: they guard no other memory.
static device_facts known_devices[MOST_DEVICES];
static bool forces_mma;

static epf_status load_kernels(device_facts *facts) {
    int sms = 0, major = 0;
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_SMS, &sms));
    EPF_TRY(epf_gpu_get_attribute(EPF_GPU_MAJOR, &major));
    *facts = (device_facts){(int16_t)sms, major == HOPPER_MAJOR, false};
    EPF_TRY(epf_gpu_preload(epf_ffn_plan_kernels, 0));
    EPF_TRY(epf_gpu_preload(epf_ffn_mma_kernels, EPF_ALL_SHARED_BYTES));
    if (facts->hopper)
        EPF_TRY(epf_gpu_preload(epf_ffn_wgmma_kernels, EPF_ALL_SHARED_BYTES));
    return epf_gpu_supports_pdl(epf_ffn_plan_kernels.kernels[0], &facts->pdl);
}

static epf_status open_device(bool reloads, device_facts *facts) {
    int device = 0;
    EPF_TRY(epf_gpu_current(&device));
    EPF_TRY(epf_require_range("the current device", device, 0, MOST_DEVICES - 1));
    __atomic_load(&known_devices[device], facts, __ATOMIC_RELAXED);
    if (facts->sms && !reloads)
        return EPF_OK;
    EPF_TRY(load_kernels(facts));
    __atomic_store(&known_devices[device], facts, __ATOMIC_RELAXED);
    return EPF_OK;
}

epf_status epf_ffn_gpu_preload(void) {
    device_facts facts;
    return open_device(true, &facts);
}

void epf_ffn_force_mma(bool forced) {
    __atomic_store_n(&forces_mma, forced, __ATOMIC_RELAXED);
}

// Offsets in the workspace.
typedef struct layout {
    int64_t counters, chunks, tiles_done, hidden, wide_hidden, hidden_scales, input, input_scales;
    int64_t end;
    int32_t most_chunks;
} layout;

static int64_t take(layout *at, int64_t bytes) {
    int64_t offset = at->end;
    at->end += epf_round_up(bytes, EPF_WORKSPACE_ALIGNMENT);
    return offset;
}

static layout lay_out(const epf_ffn *ffn) {
    int64_t fp8_rows = ffn->format == EPF_WEIGHTS_FP8_BLOCK ? ffn->rows : 0;
    int64_t scale_bytes = fp8_rows * (int64_t)sizeof(float);
    layout at = {.most_chunks = ffn->rows / EPF_CHUNK_ROWS + ffn->experts};
    at.counters = take(&at, 2 * sizeof(int32_t));
    at.chunks = take(&at, at.most_chunks * (int64_t)sizeof(epf_chunk));
    at.tiles_done = take(&at, at.most_chunks * (int64_t)sizeof(int32_t));
    at.hidden = take(&at, (fp8_rows ? 1 : 2) * (int64_t)ffn->rows * ffn->intermediate);
    at.wide_hidden = take(&at, 2 * fp8_rows * ffn->intermediate);
    at.hidden_scales = take(&at, ffn->intermediate / EPF_FP8_BLOCK * scale_bytes);
    at.input = take(&at, fp8_rows * ffn->hidden);
    at.input_scales = take(&at, ffn->hidden / EPF_FP8_BLOCK * scale_bytes);
    return at;
}

int64_t epf_ffn_gpu_bytes(const epf_ffn *ffn) {
    return lay_out(ffn).end;
}

epf_status epf_ffn_make_plan(epf_ffn *ffn, epf_ffn_plan *plan) {
    device_facts device;
    EPF_TRY(open_device(false, &device));
    ffn->sms = ffn->sms && ffn->sms < device.sms ? ffn->sms : device.sms;
    // Widening MXFP4 takes most of an SM's instructions, so TMA and wgmma measure no faster.
    bool uses_wgmma = device.hopper && ffn->format != EPF_WEIGHTS_MXFP4 &&
                      !__atomic_load_n(&forces_mma, __ATOMIC_RELAXED);
    layout at = lay_out(ffn);
    char *base = ffn->workspace;
    *plan = (epf_ffn_plan){.chunk_count = (int32_t *)(base + at.counters),
                           .chunks = (epf_chunk *)(base + at.chunks),
                           .most_chunks = at.most_chunks,
                           .uses_wgmma = uses_wgmma,
                           .pdl = device.pdl,
                           .lead = at.most_chunks,
                           .next_tile = (int32_t *)(base + at.counters) + 1,
                           .tiles_done = (int32_t *)(base + at.tiles_done),
                           .hidden = base + at.hidden,
                           .wide_hidden = base + at.wide_hidden,
                           .hidden_scales = (float *)(base + at.hidden_scales)};
    return EPF_OK;
}

epf_status epf_ffn_multiply(const epf_ffn *given, const epf_ffn_plan *plan, epf_stream stream) {
    epf_ffn ffn = *given;
    if (ffn.format == EPF_WEIGHTS_FP8_BLOCK && !ffn.input_scales) {
        layout at = lay_out(&ffn);
        char *codes = ffn.workspace + at.input;
        float *scales = (float *)(ffn.workspace + at.input_scales);
        EPF_TRY(epf_ffn_quantize(&ffn, plan, ffn.input, ffn.input_stride, ffn.hidden, codes, scales,
                                 stream));
        ffn.input = codes, ffn.input_stride = ffn.hidden;
        ffn.input_scales = scales, ffn.scale_row_stride = 1, ffn.scale_column_stride = ffn.rows;
    }
    return (plan->uses_wgmma ? epf_ffn_wgmma : epf_ffn_mma)(&ffn, plan, stream);
}

epf_status epf_ffn_gpu(const epf_ffn *given, epf_stream stream) {
    epf_ffn ffn = *given;
    epf_ffn_plan plan;
    EPF_TRY(epf_ffn_make_plan(&ffn, &plan));
    EPF_TRY(epf_ffn_list_chunks(&ffn, &plan, stream));
    return epf_ffn_multiply(&ffn, &plan, stream);
}
