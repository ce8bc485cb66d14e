// A trial's dispatch: its rows and scales, and where they must arrive.
#include "trial.h"

#include "core/dtype.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct scale_array {
    test_array *array;
    int64_t row_stride, column_stride, expert_stride; // as they are
    bool defaults;                                    // whether zeros say the same
} scale_array;

// The array's lines are rows of scales or, in column-major form, columns; each expert has its own.
static scale_array add_scales(test_trial *trial, const char *name, array_role role, epf_dtype dtype,
                              int64_t experts, int64_t rows, int64_t count) {
    bool by_column = trial->shape.column_major;
    bool spare_line = trial->shape.spacing != SPACING_DENSE && trial_draw(trial, 0, 1);
    int64_t lines = (by_column ? count : rows) + spare_line;
    test_array *array = trial_matrix(trial, name, role, dtype, experts * lines,
                                     by_column ? epf_round_up(epf_max(rows, 1), 4) : count);
    return (scale_array){array, by_column ? 1 : array->stride, by_column ? array->stride : 1,
                         lines * array->stride, !spare_line};
}

static void put_scales(const scale_array *scales, int64_t expert, int64_t row, int64_t count,
                       const char *values) {
    int64_t bytes = epf_dtype_bytes(scales->array->form.dtype);
    int64_t first = expert * scales->expert_stride + row * scales->row_stride;
    for (int64_t at = 0; at < count; at++)
        memcpy(scales->array->image + (first + at * scales->column_stride) * bytes,
               values + at * bytes, (size_t)bytes);
}

static void stage_input_scales(test_trial *trial, char *values) {
    const test_shape *shape = &trial->shape;
    scale_array scales = add_scales(trial, "input_scales", ARRAY_INPUT, shape->scale_dtype, 1,
                                    trial->tokens, shape->scale_count);
    for (int32_t token = 0; token < trial->tokens; token++) {
        make_row(shape, CONTENT_SCALES, (reference_origin){me.rank, token, 0}, shape->scale_dtype,
                 shape->scale_count, values);
        put_scales(&scales, 0, token, shape->scale_count, values);
    }
    trial->dispatch.input_scales = scales.array->data;
    trial->dispatch.input_scales_row_stride = shape->column_major ? 1 : array_stride(scales.array);
    trial->dispatch.input_scales_column_stride = shape->column_major ? scales.column_stride : 0;
    trial->dispatch.scale_dtype = shape->scale_dtype;
    trial->dispatch.scale_count = shape->scale_count;
}

static scale_array stage_output_scales(test_trial *trial, int64_t count) {
    const test_shape *shape = &trial->shape;
    epf_dtype dtype = !shape->quantization                            ? shape->scale_dtype
                      : shape->quantization == EPF_QUANTIZE_FP8_UE8M0 ? EPF_INT32
                                                                      : EPF_FLOAT32;
    int64_t experts = shape->layout == EPF_LAYOUT_PADDED ? trial->team->info.local_experts : 1;
    scale_array scales = add_scales(trial, "output_scales", ARRAY_OUTPUT, dtype, experts,
                                    trial->reference.capacities[me.rank], count);
    trial->scales = scales.array;
    trial->dispatch.output_scales = scales.array->data;
    trial->dispatch.output_scales_row_stride = shape->column_major ? 1 : array_stride(scales.array);
    trial->dispatch.output_scales_column_stride = shape->column_major ? scales.column_stride : 0;
    trial->dispatch.output_scales_expert_stride = scales.defaults ? 0 : scales.expert_stride;
    return scales;
}

// What arrives of a token: its `row`, and its dense `scales`.
static void make_recv_token(const test_shape *shape, reference_origin origin, void *scratch,
                            void *row, void *scales) {
    origin.column = 0;
    make_row(shape, CONTENT_INPUT, origin, shape->dtype, shape->hidden,
             shape->quantization ? scratch : row);
    if (shape->quantization)
        reference_quantize(scratch, shape->dtype, shape->hidden, shape->quantization, row, scales);
    else
        make_row(shape, CONTENT_SCALES, origin, shape->scale_dtype, shape->scale_count, scales);
}

static void verify_slot(const test_trial *trial, int64_t row, const char *slot, char *wanted) {
    const test_shape *shape = &trial->shape;
    int64_t bytes = shape->hidden * (shape->quantization ? 1 : bytes_of(shape->dtype));
    int64_t scale_bytes = shape->scale_count * (int64_t)epf_dtype_bytes(shape->scale_dtype) +
                          reference_scale_count(shape->quantization, shape->hidden) * INT64_C(4);
    int64_t scales = epf_round_up(bytes, 16);
    void *scratch = reference_alloc(shape->hidden, sizeof(float));
    make_recv_token(shape, trial->origins[row], scratch, wanted, wanted + scales);
    EXPECT_THAT(memcmp(slot, wanted, (size_t)bytes) == 0, "row %" PRId64 " differs", row);
    EXPECT_THAT(memcmp(slot + scales, wanted + scales, (size_t)scale_bytes) == 0,
                "the scales of row %" PRId64 " differ", row);
    free(scratch);
}

// It reads no slot but those of the rows, since peers may be writing the others.
void trial_verify_in_place(const test_trial *trial) {
    epf_window window = {.size = sizeof window};
    announce(trial->team, &trial->shape);
    CHECK_OK(epf_group_get_window(trial->team->group, &window));
    int32_t *slots = array_fetch(trial->slots);
    const int32_t *junk = array_image(trial->slots, 0);
    char *slot = reference_alloc(2, (size_t)window.slot_bytes);
    for (int64_t row = 0; row < trial->rows; row++) {
        int source = trial->origins[row].source;
        bool right = source >= 0 ? slots[row] >= 0 && slots[row] < window.slots
                                 : slots[row] == (source == REFERENCE_GAP ? 0 : junk[row]);
        EXPECT_THAT(right, "row %" PRId64 " from %d has slot %d", row, source, slots[row]);
        if (source < 0 || !right)
            continue;
        device_copy(me.way->backend, slot,
                    (const char *)window.data + slots[row] * window.slot_bytes,
                    (size_t)window.slot_bytes, me.stream);
        verify_slot(trial, row, slot, slot + window.slot_bytes);
    }
    free(slot);
    free(slots);
}

static void stage_output(test_trial *trial, int64_t count, char *values) {
    const test_shape *shape = &trial->shape;
    epf_dtype output_dtype = shape->quantization ? EPF_BYTE : shape->dtype;
    trial->received = trial_matrix(trial, "dispatch's output", ARRAY_OUTPUT, output_dtype,
                                   trial->rows, shape->hidden);
    trial->dispatch.output = trial->received->data;
    trial->dispatch.output_stride = array_stride(trial->received);
    void *scratch = reference_alloc(shape->hidden, sizeof(float));
    scale_array scales = count ? stage_output_scales(trial, count) : (scale_array){0};
    int64_t capacity = trial->reference.capacities[me.rank];
    for (int64_t row = 0; row < trial->rows; row++) {
        reference_origin origin = trial->origins[row];
        void *wanted = array_image(trial->received, row);
        if (origin.source == REFERENCE_UNUSED)
            continue;
        if (origin.source == REFERENCE_GAP) {
            memset(wanted, 0, (size_t)(shape->hidden * epf_dtype_bytes(output_dtype)));
            memset(values, 0, (size_t)count * sizeof(float));
        } else {
            make_recv_token(shape, origin, scratch, wanted, values);
        }
        if (scales.array)
            put_scales(&scales, row / capacity, row % capacity, count, values);
    }
    free(scratch);
}

void stage_dispatch(test_trial *trial) {
    const test_shape *shape = &trial->shape;
    bool routes = !shape->prepares && !shape->cached;
    trial->input = trial_token_rows(trial, "input", CONTENT_INPUT, 0, shape->dtype, shape->hidden);
    trial->dispatch = (epf_dispatch_args){
        .size = sizeof trial->dispatch,
        .routing = routes ? &trial->routing : NULL,
        .receipt = routes && shape->receipt != RECEIPT_NONE ? &trial->receipt : NULL,
        .dtype = shape->dtype,
        .quantization = shape->quantization,
        .hidden = shape->hidden,
        .input = trial->input->data,
        .input_stride = array_stride(trial->input),
    };

    int64_t count = shape->scale_count + reference_scale_count(shape->quantization, shape->hidden);
    char *values = reference_alloc(count, sizeof(float));
    if (shape->scale_count)
        stage_input_scales(trial, values);
    if (shape->in_place) {
        trial->slots = trial_dense(trial, "output_slots", ARRAY_SCRATCH, EPF_INT32, 1, trial->rows);
        trial->dispatch.output_slots = trial->slots->data;
    } else {
        stage_output(trial, count, values);
    }
    free(values);
}
