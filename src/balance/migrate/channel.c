// Cuts a transfer into chunks, and copies them out of slots and into slots.
#include "balance/migrate/channel.h"
#include "core/dtype.h"

// Advances the chunk to the first offset, from its own on, that has bytes to send.
static void skip_empty(const epf_transfer *transfer, epf_chunk *chunk) {
    const epf_tensor_list *list = &transfer->owner->tensors;
    size_t most = transfer->owner->channel->chunk_bytes;
    for (; chunk->move < transfer->end; chunk->move++, chunk->tensor = NULL) {
        const int32_t *starts = list->layer_starts + chunk->move->layer;
        chunk->tensor = chunk->tensor ? chunk->tensor : list->tensors + starts[0];
        for (; chunk->move->from_rank >= 0 && chunk->tensor < list->tensors + starts[1];
             chunk->tensor++, chunk->offset = 0) {
            size_t left = chunk->tensor->bytes - chunk->offset;
            chunk->bytes = left < most ? left : most;
            if (chunk->bytes)
                return;
        }
    }
    chunk->bytes = 0;
}

epf_chunk epf_first_chunk(const epf_transfer *transfer) {
    epf_chunk chunk = {.number = transfer->first_number, .move = transfer->moves};
    skip_empty(transfer, &chunk);
    return chunk;
}

void epf_next_chunk(const epf_transfer *transfer, epf_chunk *chunk) {
    chunk->offset += chunk->bytes;
    chunk->number++;
    skip_empty(transfer, chunk);
}

epf_status epf_pack_chunk(const epf_transfer *transfer, const epf_chunk *chunk, void *to) {
    const char *from = epf_slot_address(chunk->tensor, chunk->move->from_slot) + chunk->offset;
    return epf_device_copy(&transfer->owner->device, to, from, chunk->bytes);
}

// Inlined for each dtype, so that the loop is vectorised.
static inline __attribute__((always_inline)) void add_as(void *to, const void *from,
                                                         int64_t elements, epf_dtype dtype) {
    for (int64_t at = 0; at < elements; at++)
        epf_store_float(to, dtype, at,
                        epf_load_float(to, dtype, at) + epf_load_float(from, dtype, at));
}

epf_status epf_unpack_chunk(const epf_transfer *transfer, const epf_chunk *chunk,
                            const void *from) {
    const epf_device *device = &transfer->owner->device;
    char *to = epf_slot_address(chunk->tensor, chunk->move->to_slot) + chunk->offset;
    if (!transfer->adds)
        return epf_device_copy(device, to, from, chunk->bytes);
    epf_dtype dtype = chunk->tensor->dtype;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the tensors were checked to be floats.
    int64_t elements = (int64_t)chunk->bytes / epf_dtype_bytes(dtype);
    if (EPF_IS_GPU(device->backend)) {
        EPF_TRY(epf_add_cuda(to, from, elements, dtype, device->stream));
        return epf_gpu_synchronize(device->stream);
    }
    if (dtype == EPF_FLOAT32)
        add_as(to, from, elements, EPF_FLOAT32);
    else if (dtype == EPF_BFLOAT16)
        add_as(to, from, elements, EPF_BFLOAT16);
    else
        add_as(to, from, elements, EPF_FLOAT16);
    return EPF_OK;
}
