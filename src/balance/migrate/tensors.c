// Reads a caller's list of the arrays that experts consist of.
#include "balance/migrate/rebalancer.h"
#include "core/arrays.h"

#include <stdlib.h>
#include <string.h>

static epf_status check_stride(const char *name, size_t *stride, size_t bytes) {
    *stride = *stride ? *stride : bytes;
    EPF_REQUIRE(*stride >= bytes && *stride <= (size_t)INT64_MAX / EPF_MAX_EXPERTS,
                "%s is %zu; it must be at least an expert's %zu bytes, and fit in memory", name,
                *stride, bytes);
    return EPF_OK;
}

static epf_status check_floats(const epf_expert_tensor *tensor) {
    EPF_REQUIRE(epf_dtype_is_float(tensor->dtype), "dtype is %s; a sum needs a float type",
                epf_dtype_name(tensor->dtype));
    size_t element = (size_t)epf_dtype_bytes(tensor->dtype);
    EPF_REQUIRE(tensor->bytes % element == 0 && tensor->slots_stride_bytes % element == 0,
                "bytes is %zu and slots_stride_bytes %zu; both must hold whole %s elements",
                tensor->bytes, tensor->slots_stride_bytes, epf_dtype_name(tensor->dtype));
    return epf_check_alignment("slots", tensor->slots, tensor->dtype);
}

static epf_status read_tensor(const epf_rebalancer *self, const epf_expert_tensor *tensors,
                              int32_t at, bool floats, epf_expert_tensor *tensor) {
    const void *theirs = (const char *)tensors + (size_t)at * tensors->size;
    size_t size = 0;
    memcpy(&size, theirs, sizeof size);
    EPF_REQUIRE(size == tensors->size, "size is %zu; it must be the first tensor's, %zu", size,
                tensors->size);
    EPF_TRY(epf_read_struct(tensor, sizeof *tensor, theirs, "epf_expert_tensor"));
    EPF_TRY(epf_require_range("layer", tensor->layer, 0, self->layers - 1));
    EPF_REQUIRE(tensor->bytes > 0, "bytes is 0; it must be positive");
    EPF_REQUIRE(tensor->slots, "slots is NULL");
    EPF_REQUIRE(tensor->host || floats || self->config.source != EPF_WEIGHTS_FROM_HOST,
                "host is NULL, but the weights are to come from the host copy");
    EPF_TRY(check_stride("slots_stride_bytes", &tensor->slots_stride_bytes, tensor->bytes));
    EPF_TRY(check_stride("host_stride_bytes", &tensor->host_stride_bytes, tensor->bytes));
    return floats ? check_floats(tensor) : EPF_OK;
}

epf_status epf_read_tensors(const epf_rebalancer *self, const epf_expert_tensor *tensors,
                            int32_t count, bool floats, epf_tensor_list *list) {
    *list = (epf_tensor_list){0};
    EPF_REQUIRE(count >= 0, "count is %d; it must not be negative", count);
    EPF_REQUIRE(tensors || count == 0, "tensors is NULL, but count is %d", count);
    list->tensors = calloc((size_t)count + 1, sizeof *list->tensors);
    list->layer_starts = calloc((size_t)self->layers + 2, sizeof *list->layer_starts);
    if (!list->tensors || !list->layer_starts)
        return epf_system_failure("allocating a list of tensors");

    // A counting sort. Placing a layer's tensors moves its `places` entry on to the next layer's.
    int32_t *places = list->layer_starts + 1;
    epf_expert_tensor tensor;
    for (int32_t at = 0; at < count; at++) {
        epf_status status = read_tensor(self, tensors, at, floats, &tensor);
        if (status != EPF_OK)
            return EPF_FAIL(status, "tensor %d: %s", at, epf_last_error());
        places[tensor.layer + 1]++;
    }
    bool needs_all = !floats && self->config.source != EPF_WEIGHTS_FROM_CALLER;
    for (int32_t layer = 0; layer < self->layers; layer++) {
        EPF_REQUIRE(places[layer + 1] > 0 || !needs_all,
                    "layer %d has no tensor; each of the %d layers needs one", layer, self->layers);
        places[layer + 1] += places[layer];
    }
    for (int32_t at = 0; at < count; at++) {
        EPF_TRY(read_tensor(self, tensors, at, floats, &tensor));
        list->tensors[places[tensor.layer]++] = tensor;
        uint64_t shape[] = {(uint64_t)tensor.layer, tensor.bytes, floats ? tensor.dtype : 0};
        list->hash = epf_hash_bytes(list->hash, shape, sizeof shape);
    }
    return EPF_OK;
}

void epf_free_tensors(epf_tensor_list *list) {
    free(list->tensors);
    free(list->layer_starts);
    *list = (epf_tensor_list){0};
}
