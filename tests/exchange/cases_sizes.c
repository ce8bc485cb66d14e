// Extreme shapes: large batches, rows far apart, heavy skew and many ranks.
#include "trial.h"

#include "core/dtype.h"

// A real model's shapes, which kernels may treat specially.
static void model_shapes(void) {
    bool low_latency = me.regime == EPF_LOW_LATENCY;
    // The reference takes a core for each rank; a machine with a GPU has them.
    int64_t tokens = me.way->backend == EPF_BACKEND_CPU ? 12 : low_latency ? 128 : repetitions(300);
    test_team team;
    epf_group_config config = usual_config();
    config.experts = 256;
    config.dtype = EPF_BFLOAT16;
    config.hidden = 7168;
    config.max_tokens = 128;
    config.window_bytes = 64 << 20;
    config.arena_bytes = 256 << 20;
    team_open(&team, config);
    for (int at = 0; at < 3 && worth_going_on(); at++) {
        test_shape shape = plain_shape(tokens, 8, config.hidden);
        shape.layout = low_latency ? (epf_layout)at
                       : at == 1   ? EPF_LAYOUT_PACKED
                                   : EPF_LAYOUT_BY_TOKEN;
        shape.placement = at < 2 ? PLACE_ARENA : PLACE_ORDINARY;
        shape.unweighted = !low_latency;
        shape.wide_ids = true;
        if (at == 0) {
            shape.quantization = EPF_QUANTIZE_FP8;
            shape.column_major = low_latency;
            shape.sum_dtype = shape.dtype;
        }
        try_shape(&team, &shape);
    }
    team_close(&team);
}

static void twenty_windows(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.dtype = EPF_BFLOAT16;
    config.hidden = 128;
    config.max_topk = 4;
    config.window_bytes = 48 << 10;
    team_open(&team, config);
    int64_t tokens = 20 * (int64_t)config.window_bytes / (2 * config.hidden);
    for (int64_t at = 0; at < epf_min(repetitions(6), 6) && worth_going_on(); at++) {
        test_shape shape = plain_shape(tokens, 3, config.hidden);
        shape.tokens[1] = at & 1 ? 3 : tokens - 1;
        shape.layout = (epf_layout)((at + 1) % 3);
        shape.placement = at < 3 ? PLACE_ORDINARY : PLACE_MIXED;
        shape.reduction = at == 3 ? EPF_REDUCE_INVARIANT : EPF_REDUCE_AT_EXPERTS;
        shape.unweighted = at & 1;
        shape.backward = at == 0;
        shape.plain_copies = one_in(2);
        try_shape(&team, &shape);
    }
    team_close(&team);
}

// Full batches to one rank, to one expert, or to all but one rank, wherever the rows lie.
static void skew(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.window_bytes = 256 << 10;
    team_open(&team, config);
    int64_t tokens = me.regime == EPF_LOW_LATENCY ? config.max_tokens : 200;
    for (int at = 0; at < 18 && worth_going_on(); at += me.effort < 1 ? 5 : 1) {
        test_shape shape = plain_shape(tokens, config.max_topk, 64);
        shape.spread = (id_spread)(SPREAD_ONE_RANK + at % 3);
        shape.layout = (epf_layout)(at / 3 % 3);
        shape.placement = at < 9 ? PLACE_ORDINARY : PLACE_ARENA;
        shape.reduction = shape.layout != EPF_LAYOUT_BY_TOKEN && one_in(2);
        shape.unweighted = one_in(2);
        shape.tokens[draw(0, TOKEN_COUNTS - 1)] = 0;
        try_shape(&team, &shape);
    }
    team_close(&team);
}

// The third row lies past 2^31 elements and 2^32 bytes.
#define FAR_STRIDE ((INT64_C(1) << 30) + 4096)
#define FAR_ROWS 3
#define FAR_HIDDEN 256
#define FAR_ROW_BYTES ((size_t)FAR_HIDDEN * 2)
#define FAR_BYTES ((size_t)FAR_STRIDE * 2 * (FAR_ROWS - 1) + 3 * FAR_ROW_BYTES)

static void copy_far_rows(const test_array *near, char *far, bool outwards) {
    for (int64_t row = 0; row < near->form.rows; row++) {
        char *here = (char *)near->data + row * FAR_ROW_BYTES;
        char *there = far + row * FAR_STRIDE * 2;
        device_copy(me.way->backend, outwards ? there : here, outwards ? here : there,
                    FAR_ROW_BYTES, me.stream);
    }
}

// The three arrays' rows stand side by side in `memory`, which is otherwise never touched.
static void try_far_rows(test_team *team, char *memory, epf_layout layout) {
    test_shape shape = plain_shape(0, 2, FAR_HIDDEN);
    shape.tokens[0] = FAR_ROWS;
    shape.ids = (const int64_t[]){0, 1, 1, 0, 0, 1};
    shape.layout = layout;
    shape.unweighted = layout == EPF_LAYOUT_BY_TOKEN;
    test_trial *trial = trial_new(team, &shape);
    const test_array *arrays[] = {trial->input, trial->received, trial->output};
    for (size_t at = 0; at < 3; at++)
        copy_far_rows(arrays[at], memory + at * FAR_ROW_BYTES, true);
    trial->dispatch.input = memory;
    trial->combine.input = trial->dispatch.output = memory + FAR_ROW_BYTES;
    trial->combine.output = memory + 2 * FAR_ROW_BYTES;
    trial->dispatch.input_stride = trial->dispatch.output_stride = FAR_STRIDE;
    trial->combine.input_stride = trial->combine.output_stride = FAR_STRIDE;
    barrier();
    trial_calls(trial);
    for (size_t at = 0; at < 3; at++)
        copy_far_rows(arrays[at], memory + at * FAR_ROW_BYTES, false);
    trial_conclude(trial);
    trial_free(trial);
}

static void far_rows(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.experts = 2;
    config.arena_bytes = FAR_BYTES + 4096;
    void *ordinary = device_alloc(me.way->backend, FAR_BYTES);
    void *in_arena = NULL;
    team_open(&team, config);
    CHECK_OK(epf_group_alloc(team.group, FAR_BYTES, &in_arena));
    for (int at = 0; at < 6 && worth_going_on(); at++)
        try_far_rows(&team, at < 3 ? ordinary : in_arena, (epf_layout)(at % 3));
    team_close(&team);
    device_free(me.way->backend, ordinary);
}

// On CUDA only lockstep, and so low latency, can run them: a GPU has too few queues for the rest.
static void many_ranks(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.experts = me.ranks + 70;
    config.hidden = 8;
    config.max_topk = 4;
    config.max_tokens = 3;
    config.window_bytes = 256 << 10;
    config.arena_bytes = 0;
    config.node = 7;
    team_open(&team, config);
    test_shape shape = plain_shape(3, 4, 8);
    shape.layout = me.ranks % 2 ? EPF_LAYOUT_BY_TOKEN : EPF_LAYOUT_PACKED;
    shape.tokens[2] = 0;
    shape.tokens[5] = 1;
    shape.statistics = 2;
    try_shape(&team, &shape);
    team_close(&team);
}

const exchange_case size_cases[] = {
    EXCHANGE_CASE(model_shapes, EACH_REGIME, 3, 8),
    EXCHANGE_CASE(twenty_windows, HIGH_THROUGHPUT, 3),
    EXCHANGE_CASE(skew, EACH_REGIME, 3, 8),
    EXCHANGE_CASE(far_rows, EACH_REGIME, 2),
    EXCHANGE_CASE(many_ranks, EACH_REGIME | ONE_WAY, 129, 300),
    {0},
};
