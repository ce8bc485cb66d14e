#include "bench/layer.h"

#include "bench/laps.h"
#include "core/dtype.h"
#include "reference/exchange.h"
#include "reference/layer.h"
#include "support/device.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

// Spread evenly from the first rank's first token to the last rank's last.
#define SAMPLES 8

static void compare_with_parts(const layer_model *model, double bound) {
    const layer_options *options = &model->options;
    int64_t hidden = options->hidden;
    size_t bytes = batch_bytes(model);
    uint16_t *got = reference_alloc(1, bytes);
    double *wanted = reference_alloc(hidden, sizeof *wanted);
    for (int r = 0; r < options->ranks; r++) {
        const char *parts = model->outputs_of_parts + r * bytes;
        device_copy(options->backend, got, model->rank[r].layer.output, bytes,
                    lasting_stream(options->backend, 0));
        for (int64_t token = 0; token < model->tokens; token++) {
            for (int64_t at = 0; at < hidden; at++)
                wanted[at] = epf_load_float(parts, EPF_BFLOAT16, token * hidden + at);
            double error =
                reference_row_error(got + token * hidden, EPF_BFLOAT16, wanted, hidden, 0);
            if (error > bound)
                bench_fail("with %" PRId64 " tokens, token %" PRId64 " of rank %d differs by %.3g "
                           "between rank 0's layer call and its parts, above %.3g",
                           model->tokens, token, r, error, bound);
        }
    }
    free(got);
    free(wanted);
}

double check_layer(const layer_model *model) {
    const layer_options *options = &model->options;
    int64_t all = options->ranks * model->tokens, samples = epf_min(all, SAMPLES);
    int64_t hidden = options->hidden, topk = options->topk, places[SAMPLES];
    size_t row_bytes = hidden * sizeof(uint16_t);
    char *input = reference_alloc(samples, row_bytes), *got = reference_alloc(samples, row_bytes);
    double *wanted = reference_alloc(samples * hidden, sizeof *wanted), worst = 0;
    int32_t ids[SAMPLES * EPF_MAX_TOPK];
    float weights[SAMPLES * EPF_MAX_TOPK];
    epf_stream stream = lasting_stream(options->backend, 0);

    for (int r = 0; r < options->ranks; r++)
        check_gating(&model->rank[r].gating, stream);
    for (int64_t at = 0; at < samples; at++) {
        places[at] = at * (all - 1) / epf_max(samples - 1, 1);
        const layer_rank *rank = &model->rank[places[at] / model->tokens];
        void *const *gated = rank->gating.host;
        int64_t token = places[at] % model->tokens;
        memcpy(input + at * row_bytes, (char *)rank->host_input + token * row_bytes, row_bytes);
        device_copy(options->backend, got + at * row_bytes,
                    (char *)rank->layer.output + token * row_bytes, row_bytes, stream);
        for (int64_t k = 0; k < topk; k++) {
            int64_t id = epf_load_id(gated[GATE_IDS], rank->gate.ids_dtype, token * topk + k);
            ids[at * topk + k] = (int32_t)(id % model->distinct.count);
            weights[at * topk + k] = ((const float *)gated[GATE_WEIGHTS])[token * topk + k];
        }
    }
    reference_run_layer(
        &(reference_layer){&model->distinct, NULL, samples, topk, input, NULL, ids, weights},
        wanted);
    double bound = reference_layer_bound(model->rank->sets, NULL) +
                   (options->fp8_combine ? REFERENCE_FP8_COMBINE_BOUND : 0);
    for (int64_t at = 0; at < samples; at++) {
        const char *row = got + at * row_bytes;
        double error = reference_row_error(row, EPF_BFLOAT16, wanted + at * hidden, hidden, 0);
        if (error > bound)
            bench_fail("with %" PRId64 " tokens, token %" PRId64 " of rank %" PRId64
                       " has a relative error of %.3g, above %.3g; it begins with %g, not %g",
                       model->tokens, places[at] % model->tokens, places[at] / model->tokens, error,
                       bound, epf_load_float(row, EPF_BFLOAT16, 0), wanted[at * hidden]);
        worst = fmax(worst, error);
    }
    if (options->replay)
        compare_with_parts(model, bound);
    free(input);
    free(got);
    free(wanted);
    return worst;
}
