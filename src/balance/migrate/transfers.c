// Carries out a list of moves: in chunks through the channel, or from the host copy.
#include "balance/migrate/channel.h"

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
    const int32_t *starts = self->tensors.layer_starts + move->layer;
    for (int32_t at = starts[0]; at < starts[1]; at++) {
        const epf_expert_tensor *tensor = &self->tensors.tensors[at];
        if (!tensor->host)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "expert %d of layer %d has no live replica, and no host copy to be "
                            "restored from",
                            move->expert, move->layer);
        if (epf_is_cancelled(self))
            return EPF_ERROR_ABORTED;
        const char *from =
            (const char *)tensor->host + (size_t)move->expert * tensor->host_stride_bytes;
        EPF_TRY(epf_device_copy_pageable(&self->device, EPF_TO_DEVICE,
                                         epf_slot_address(tensor, move->to_slot), from,
                                         tensor->bytes));
    }
    return EPF_OK;
}

epf_status epf_make_moves(epf_rebalancer *self, const epf_move *moves, int32_t count, bool adds) {
    bool from_peers = self->channel && (self->session || self->channel->overlaps_steps);
    if (from_peers)
        EPF_TRY(move_between_ranks(self, moves, count, adds));
    for (const epf_move *move = moves; move < moves + count; move++)
        if (move->to_rank == self->rank && (!from_peers || move->from_rank < 0))
            EPF_TRY(move_from_host(self, move));
    return EPF_OK;
}
