// The channel that carries weights between ranks, in pieces. It shares nothing with the exchange.
#ifndef EPF_BALANCE_MIGRATE_COURIER_H
#define EPF_BALANCE_MIGRATE_COURIER_H

#include "balance/migrate/platform.h"
#include "comm/bootstrap.h"

// Moves between ranks, the same on all of them. Each rank must unpack its pieces in their order.
typedef struct epf_consignment {
    epf_rebalancer *owner;
    const epf_move *moves, *end;
    bool adds;
    // Of its pieces. No other piece between any ranks has one of these numbers, and none has 0.
    uint64_t first_number, last_number;
} epf_consignment;

typedef struct epf_piece {
    size_t bytes; // 0 past the last piece
    uint64_t number;
    const epf_move *move;
    int32_t tensor; // of the move's layer
    size_t offset;  // in that tensor's expert
} epf_piece;

// All ranks' pieces: move by move, and tensor by tensor.
epf_piece epf_first_piece(const epf_consignment *goods);
void epf_next_piece(const epf_consignment *goods, epf_piece *piece);

// From the sender's slot to the back end's memory, and from there to the receiver's slot. Both are
// complete on return.
epf_status epf_pack_piece(const epf_consignment *goods, const epf_piece *piece, void *to);
epf_status epf_unpack_piece(const epf_consignment *goods, const epf_piece *piece, const void *from);

// A courier's own struct begins with this. Calls come from one thread at a time, on the device.
typedef struct epf_courier epf_courier;
struct epf_courier {
    size_t piece_bytes; // the most; a multiple of 256
    // Otherwise it could deadlock against a step, and serves only the calls between steps.
    bool beside_steps;
    // Returns when this rank has unpacked all that is for it, and its own pieces have left. If an
    // earlier call failed on any rank, all ranks have returned from it.
    epf_status (*carry)(epf_courier *courier, const epf_consignment *goods);
    void (*destroy)(epf_courier *courier);
};

// Both are collective, in failure too; `*courier` is then to be destroyed unless it is NULL.
epf_status epf_shared_courier_create(epf_meeting *meeting, const epf_rebalancer *owner,
                                     epf_courier **courier);
epf_status epf_network_courier_create(epf_meeting *meeting, epf_rebalancer *owner,
                                      epf_transport transport, epf_courier **courier);

#endif
