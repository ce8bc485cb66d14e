// Carries out a list of moves: in pieces through the courier, or from the host copy.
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

// Moves on to the first place from the piece's own at which there is something to carry.
static void settle(const epf_consignment *goods, epf_piece *piece) {
    const epf_rebalancer *self = goods->owner;
    for (; piece->move < goods->end; piece->move++, piece->tensor = 0) {
        int32_t tensors = piece->move->from_rank < 0 ? 0 : tensor_count(self, piece->move);
        for (; piece->tensor < tensors; piece->tensor++, piece->offset = 0) {
            size_t left = tensor_of(self, piece->move, piece->tensor)->bytes - piece->offset;
            piece->bytes = left < self->courier->piece_bytes ? left : self->courier->piece_bytes;
            if (piece->bytes)
                return;
        }
    }
    piece->bytes = 0;
}

epf_piece epf_first_piece(const epf_consignment *goods) {
    epf_piece piece = {.number = goods->first_number, .move = goods->moves};
    settle(goods, &piece);
    return piece;
}

void epf_next_piece(const epf_consignment *goods, epf_piece *piece) {
    piece->offset += piece->bytes;
    piece->number++;
    settle(goods, piece);
}

epf_status epf_pack_piece(const epf_consignment *goods, const epf_piece *piece, void *to) {
    const epf_live_device *device = &goods->owner->device;
    const epf_expert_tensor *tensor = tensor_of(goods->owner, piece->move, piece->tensor);
    return device->platform->copy(
        device, to, slot_of(tensor, piece->move->from_slot) + piece->offset, piece->bytes);
}

epf_status epf_unpack_piece(const epf_consignment *goods, const epf_piece *piece,
                            const void *from) {
    const epf_live_device *device = &goods->owner->device;
    const epf_expert_tensor *tensor = tensor_of(goods->owner, piece->move, piece->tensor);
    char *to = slot_of(tensor, piece->move->to_slot) + piece->offset;
    return goods->adds ? device->platform->add(device, to, from, piece->bytes, tensor->dtype)
                       : device->platform->copy(device, to, from, piece->bytes);
}

static epf_status move_between_ranks(epf_rebalancer *self, const epf_move *moves, int32_t count,
                                     bool adds) {
    epf_consignment goods = {self, moves, moves + count, adds, self->last_piece + 1, 0};
    for (epf_piece piece = epf_first_piece(&goods); piece.bytes; epf_next_piece(&goods, &piece))
        self->last_piece = piece.number;
    goods.last_number = self->last_piece;
    return self->courier->carry(self->courier, &goods);
}

static epf_status move_from_host(epf_rebalancer *self, const epf_move *move) {
    for (int32_t at = 0; at < tensor_count(self, move); at++) {
        const epf_expert_tensor *tensor = tensor_of(self, move, at);
        if (!tensor->host)
            return EPF_FAIL(EPF_ERROR_UNAVAILABLE,
                            "expert %d of layer %d has no live replica, and no host copy to be "
                            "restored from",
                            move->expert, move->layer);
        if (epf_is_outdated(self))
            return EPF_ERROR_ABORTED;
        const char *from =
            (const char *)tensor->host + (size_t)move->expert * tensor->host_stride_bytes;
        EPF_TRY(self->device.platform->upload(&self->device, slot_of(tensor, move->to_slot), from,
                                              tensor->bytes));
    }
    return EPF_OK;
}

epf_status epf_make_moves(epf_rebalancer *self, const epf_move *moves, int32_t count, bool adds) {
    bool from_peers = self->courier && (self->meeting || self->courier->beside_steps);
    if (from_peers)
        EPF_TRY(move_between_ranks(self, moves, count, adds));
    for (const epf_move *move = moves; move < moves + count; move++)
        if (move->to_rank == self->rank && (!from_peers || move->from_rank < 0))
            EPF_TRY(move_from_host(self, move));
    return EPF_OK;
}
