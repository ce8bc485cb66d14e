// Carries out a list of moves: in chunks through the channel, or from the host copy.
#include "balance/migrate/rebalancer.h"

static int32_t tensor_count(const epf_rebalancer *self, const epf_move *move) {
    const int32_t *starts = self->tensors.layer_starts + move->layer;
    return starts[1] - starts[0];
}

static const epf_expert_tensor *tensor_of(const epf_rebalancer *self, const epf_move *move,
                                          int32_t tensor) {
    return &self->tensors.tensors[self->tensors.layer_starts[move->layer] + tensor];
}

static char *slot_of(const epf_expert_tensor *tensor, int32_t slot) {
    return (char *)tensor->slots + (size_t)slot * tensor->slots_stride_bytes;
}

// Advances the chunk to the first offset, from its own on, that has bytes to send.
static void skip_empty(const epf_transfer *transfer, epf_chunk *chunk) {
    const epf_rebalancer *self = transfer->owner;
    for (; chunk->move < transfer->end; chunk->move++, chunk->tensor = 0) {
        int32_t tensors = chunk->move->from_rank < 0 ? 0 : tensor_count(self, chunk->move);
        for (; chunk->tensor < tensors; chunk->tensor++, chunk->offset = 0) {
            size_t left = tensor_of(self, chunk->move, chunk->tensor)->bytes - chunk->offset;
            chunk->bytes = left < self->channel->chunk_bytes ? left : self->channel->chunk_bytes;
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
    const epf_expert_tensor *tensor = tensor_of(transfer->owner, chunk->move, chunk->tensor);
    return device->backend->copy(
        device, to, slot_of(tensor, chunk->move->from_slot) + chunk->offset, chunk->bytes);
}

epf_status epf_unpack_chunk(const epf_transfer *transfer, const epf_chunk *chunk,
                            const void *from) {
    const epf_migrate_device *device = &transfer->owner->device;
    const epf_expert_tensor *tensor = tensor_of(transfer->owner, chunk->move, chunk->tensor);
    char *to = slot_of(tensor, chunk->move->to_slot) + chunk->offset;
    return transfer->adds ? device->backend->add(device, to, from, chunk->bytes, tensor->dtype)
                          : device->backend->copy(device, to, from, chunk->bytes);
}

static epf_status move_between_ranks(epf_rebalancer *self, const epf_move *moves, int32_t count,
                                     bool adds) {
    epf_transfer transfer = {self, moves, moves + count, adds, self->last_chunk + 1, 0};
    for (epf_chunk chunk = epf_first_chunk(&transfer); chunk.bytes;
         epf_next_chunk(&transfer, &chunk))
        self->last_chunk = chunk.number;
    transfer.last_number = self->last_chunk;
    return self->channel->run(self->channel, &transfer);
}

static epf_status move_from_host(epf_rebalancer *self, const epf_move *move) {
    for (int32_t at = 0; at < tensor_count(self, move); at++) {
        const epf_expert_tensor *tensor = tensor_of(self, move, at);
        if (!tensor->host)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "expert %d of layer %d has no live replica, and no host copy to be "
                            "restored from",
                            move->expert, move->layer);
        if (epf_is_cancelled(self))
            return EPF_ERROR_ABORTED;
        const char *from =
            (const char *)tensor->host + (size_t)move->expert * tensor->host_stride_bytes;
        EPF_TRY(self->device.backend->upload(&self->device, slot_of(tensor, move->to_slot), from,
                                             tensor->bytes));
    }
    return EPF_OK;
}

epf_status epf_make_moves(epf_rebalancer *self, const epf_move *moves, int32_t count, bool adds) {
    bool from_peers = self->channel && (self->meeting || self->channel->overlaps_steps);
    if (from_peers)
        EPF_TRY(move_between_ranks(self, moves, count, adds));
    for (const epf_move *move = moves; move < moves + count; move++)
        if (move->to_rank == self->rank && (!from_peers || move->from_rank < 0))
            EPF_TRY(move_from_host(self, move));
    return EPF_OK;
}
