// A trial's combine: the experts' results, and the sums that must come home.
#include "trial.h"

#include <stdlib.h>

row_source trial_results(const test_trial *trial) {
    const test_shape *shape = &trial->shape;
    return shape->sum_dtype ? (row_source){shape, CONTENT_RESULT, shape->sum_dtype}
                            : (row_source){shape, CONTENT_INPUT, shape->dtype};
}

static void stage_returned_weights(test_trial *trial) {
    int32_t topk = trial->shape.topk;
    // Only with every field do all ranks have row weights to send.
    if (trial->shape.receipt != RECEIPT_ALL)
        trial->row_weights = NULL;
    if (trial->shape.receipt == RECEIPT_SOME && trial_draw(trial, 0, 3) == 0)
        return;
    trial->returned_weights =
        trial_dense(trial, "returned weights", ARRAY_OUTPUT, EPF_FLOAT32, trial->tokens, topk);
    float *wanted = array_image(trial->returned_weights, 0);
    for (int64_t choice = 0; choice < trial->tokens * topk; choice++)
        wanted[choice] =
            trial->row_weights && reference_rank_of(&trial->reference, me.rank, choice) >= 0
                ? reference_weight_of(&trial->reference, me.rank, choice)
                : 0;
}

static test_array *optional_rows(test_trial *trial, bool given, const char *name,
                                 row_content content, int column, epf_dtype dtype) {
    return given ? trial_token_rows(trial, name, content, column, dtype, trial->shape.hidden)
                 : NULL;
}

void trial_write_in_place(const test_trial *trial) {
    epf_window window = {.size = sizeof window};
    CHECK_OK(epf_group_get_window(trial->team->group, &window));
    int32_t *slots = array_fetch(trial->slots);
    for (int64_t row = 0; row < trial->rows && trial->origins[row].source >= 0; row++) {
        CHECK(slots[row] >= 0 && slots[row] < window.slots);
        device_copy(me.way->backend, (char *)window.data + slots[row] * window.slot_bytes,
                    array_image(trial->results, row),
                    (size_t)(trial->shape.hidden * bytes_of(trial->shape.sum_dtype)), me.stream);
    }
    free(slots);
}

void stage_combine(test_trial *trial) {
    const test_shape *shape = &trial->shape;
    row_source results = trial_results(trial);
    epf_dtype dtype = results.dtype;
    trial->results = shape->sum_dtype
                         ? trial_received_rows(trial, "combine's input", CONTENT_RESULT, dtype)
                         : trial->received;
    test_array *weights = shape->late_weights
                              ? trial_token_rows(trial, "combine's weights", CONTENT_LATE_WEIGHTS,
                                                 0, EPF_FLOAT32, shape->topk)
                              : NULL;
    test_array *identity =
        optional_rows(trial, shape->identity, "identity", CONTENT_IDENTITY, 0, dtype);
    test_array *first =
        optional_rows(trial, shape->addends & 1, "addends[0]", CONTENT_ADDEND, 0, dtype);
    test_array *last =
        optional_rows(trial, shape->addends & 2, "addends[1]", CONTENT_ADDEND, 1, dtype);
    trial->output =
        trial_matrix(trial, "combine's output", ARRAY_OUTPUT, dtype, trial->tokens, shape->hidden);
    trial->output->any_nan = shape->wild;
    trial->combine = (epf_combine_args){
        .size = sizeof trial->combine,
        .dtype = dtype,
        .reduction = shape->reduction,
        .hidden = shape->hidden,
        .input = trial->results->data,
        .input_stride = array_stride(trial->results),
        .output = trial->output->data,
        .output_stride = array_stride(trial->output),
        .unweighted = shape->unweighted,
        .weights = array_data(weights),
        .weights_stride = array_stride(weights),
        .identity = array_data(identity),
        .identity_stride = array_stride(identity),
        .addends = {array_data(first), array_data(last)},
        .addend_strides = {array_stride(first), array_stride(last)},
        .flags = (shape->topk_order ? EPF_COMBINE_TOPK_ORDER : 0) |
                 (shape->fp8_combine ? EPF_COMBINE_FP8 : 0),
    };
    if (shape->results_in_place) {
        trial->combine.flags |= EPF_COMBINE_IN_PLACE;
        trial->combine.input = NULL;
    }
    for (int64_t token = 0; token < trial->tokens; token++) {
        reference_sum sum = {
            .dtype = dtype,
            .reduction = shape->reduction,
            .hidden = shape->hidden,
            .unweighted = shape->unweighted,
            .topk_order = shape->topk_order,
            .fp8 = shape->fp8_combine,
            .result = row_from_source,
            .context = &results,
            .weights = array_image(weights, token),
            .identity = array_image(identity, token),
            .addends = {array_image(first, token), array_image(last, token)},
        };
        reference_combine(&trial->reference, &sum, me.rank, token,
                          array_image(trial->output, token));
    }
    if (shape->returns_weights)
        stage_returned_weights(trial);
}
