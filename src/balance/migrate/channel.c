// Cuts a transfer into chunks, and copies them out of slots and into slots.
#include "balance/migrate/channel.h"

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
    const epf_migrate_device *device = &transfer->owner->device;
    const char *from = epf_slot_address(chunk->tensor, chunk->move->from_slot) + chunk->offset;
    return device->backend->copy(device, to, from, chunk->bytes);
}

epf_status epf_unpack_chunk(const epf_transfer *transfer, const epf_chunk *chunk,
                            const void *from) {
    const epf_migrate_device *device = &transfer->owner->device;
    char *to = epf_slot_address(chunk->tensor, chunk->move->to_slot) + chunk->offset;
    if (transfer->adds)
        return device->backend->add(device, to, from, chunk->bytes, chunk->tensor->dtype);
    return device->backend->copy(device, to, from, chunk->bytes);
}
