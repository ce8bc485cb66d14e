// The channel that carries weights between ranks, in chunks. It shares nothing with the exchange.
#ifndef EPF_BALANCE_MIGRATE_CHANNEL_H
#define EPF_BALANCE_MIGRATE_CHANNEL_H

#include "balance/migrate/rebalancer.h"

// Moves between ranks, the same on all of them. Each rank must unpack its chunks in their order.
typedef struct epf_transfer {
    epf_rebalancer *owner;
    const epf_move *moves, *end;
    bool adds;
    // Of its chunks. No other chunk between any ranks has one of these numbers, and none has 0.
    uint64_t first_number, last_number;
} epf_transfer;

typedef struct epf_chunk {
    size_t bytes; // 0 past the last chunk
    uint64_t number;
    const epf_move *move;
    const epf_expert_tensor *tensor; // of the move's layer
    size_t offset;                   // in that tensor's expert
} epf_chunk;

// All ranks' chunks: move by move, and tensor by tensor.
epf_chunk epf_first_chunk(const epf_transfer *transfer);
void epf_next_chunk(const epf_transfer *transfer, epf_chunk *chunk);

// From the sender's slot to the back end's memory, and from there to the receiver's slot. Both are
// complete on return.
epf_status epf_pack_chunk(const epf_transfer *transfer, const epf_chunk *chunk, void *to);
epf_status epf_unpack_chunk(const epf_transfer *transfer, const epf_chunk *chunk, const void *from);

// A channel's own struct begins with this. Calls come from one thread at a time, on the device.
struct epf_weight_channel {
    size_t chunk_bytes; // the most; a multiple of 256
    // Otherwise it could deadlock against a step, and serves only the calls between steps.
    bool overlaps_steps;
    // Returns when this rank has unpacked all that is for it, and its own chunks have left. If an
    // earlier call failed on any rank, all ranks have returned from it.
    epf_status (*run)(epf_weight_channel *channel, const epf_transfer *transfer);
    void (*destroy)(epf_weight_channel *channel);
};

// Both are collective, in failure too; `*channel` is then to be destroyed unless it is NULL.
epf_status epf_peer_channel_create(epf_bootstrap_session *session, const epf_rebalancer *owner,
                                   epf_weight_channel **channel);
epf_status epf_network_channel_create(epf_bootstrap_session *session, epf_rebalancer *owner,
                                      epf_transport transport, epf_weight_channel **channel);

#endif
