// The weight channel over peer memory. Weights lie in the caller's memory, which peers cannot map.
// So a sender packs each chunk into a buffer that they can, and the receiver copies it from there
// (GPUs: over NVLink or PCIe). The threads signal through host memory, and no kernel ever waits.
//
// It cannot deadlock: the lowest chunk that is not yet unpacked is its receiver's next, and is in a
// buffer or its sender's next with every buffer free.
#include "balance/migrate/channel.h"
#include "comm/peer_memory.h"

#include <stdlib.h>

#define BUFFERS 4
#define EMPTY 0
#define SHORTEST_SLEEP_NS 20000
#define LONGEST_SLEEP_NS EPF_NS_PER_MS

typedef struct flags {
    // The number of the chunk in each buffer. The owner releases it once its copy is complete, and
    // the receiver acquires it. The receiver releases EMPTY after its own copy, for the owner.
    uint64_t numbers[BUFFERS];
    // The last number of a transfer that the owner has given up. The owner writes it and peers
    // read it, relaxed: it guards no data.
    uint64_t abandoned;
} flags;

typedef struct peer_channel {
    epf_weight_channel channel;
    int rank;
    epf_peer_memory *flags, *buffers;
    // Of the current transfer.
    const epf_transfer *transfer;
    epf_chunk sending, receiving;
    int receivers[BUFFERS];
} peer_channel;

static flags *flags_of(const peer_channel *self, int rank) {
    return (flags *)self->flags->segments[rank]->base;
}

static char *buffer_of(const peer_channel *self, int rank, int buffer) {
    return self->buffers->segments[rank]->base + (size_t)buffer * self->channel.chunk_bytes;
}

static int find_buffer(const peer_channel *self, int rank, uint64_t number) {
    for (int buffer = 0; buffer < BUFFERS; buffer++)
        if (__atomic_load_n(&flags_of(self, rank)->numbers[buffer], __ATOMIC_ACQUIRE) == number)
            return buffer;
    return -1;
}

static epf_status try_to_send(peer_channel *self, bool *progress) {
    epf_chunk *chunk = &self->sending;
    while (chunk->bytes && chunk->move->from_rank != self->rank)
        epf_next_chunk(self->transfer, chunk);
    int buffer = chunk->bytes ? find_buffer(self, self->rank, EMPTY) : -1;
    if (buffer < 0)
        return EPF_OK;
    EPF_TRY(epf_pack_chunk(self->transfer, chunk, buffer_of(self, self->rank, buffer)));
    self->receivers[buffer] = chunk->move->to_rank;
    __atomic_store_n(&flags_of(self, self->rank)->numbers[buffer], chunk->number, __ATOMIC_RELEASE);
    epf_next_chunk(self->transfer, chunk);
    *progress = true;
    return EPF_OK;
}

static epf_status try_to_receive(peer_channel *self, bool *progress) {
    epf_chunk *chunk = &self->receiving;
    while (chunk->bytes && chunk->move->to_rank != self->rank)
        epf_next_chunk(self->transfer, chunk);
    int buffer = chunk->bytes ? find_buffer(self, chunk->move->from_rank, chunk->number) : -1;
    if (buffer < 0)
        return EPF_OK;
    int sender = chunk->move->from_rank;
    EPF_TRY(epf_unpack_chunk(self->transfer, chunk, buffer_of(self, sender, buffer)));
    // Compare and swap, so that a rank that timed out and wakes late frees no other chunk's buffer.
    __atomic_compare_exchange_n(&flags_of(self, sender)->numbers[buffer],
                                &(uint64_t){chunk->number}, EMPTY, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
    epf_next_chunk(self->transfer, chunk);
    *progress = true;
    return EPF_OK;
}

// The rank that is to unpack the lowest chunk in this rank's buffers, or -1.
static int awaited_receiver(const peer_channel *self) {
    const flags *own = flags_of(self, self->rank);
    uint64_t lowest = UINT64_MAX;
    int receiver = -1;
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        uint64_t number = __atomic_load_n(&own->numbers[buffer], __ATOMIC_ACQUIRE);
        if (number != EMPTY && number < lowest) {
            lowest = number;
            receiver = self->receivers[buffer];
        }
    }
    return receiver;
}

static bool has_abandoned(const peer_channel *self, int rank) {
    return rank >= 0 && __atomic_load_n(&flags_of(self, rank)->abandoned, __ATOMIC_RELAXED) >=
                            self->transfer->last_number;
}

static epf_status exchange_chunks(peer_channel *self) {
    epf_rebalancer *owner = self->transfer->owner;
    for (int64_t latest = epf_now_ns(); !epf_is_cancelled(owner);) {
        bool progress = false;
        EPF_TRY(try_to_send(self, &progress));
        EPF_TRY(try_to_receive(self, &progress));
        if (progress) {
            latest = epf_now_ns();
            continue;
        }
        int receiver = awaited_receiver(self);
        int sender = self->receiving.bytes ? self->receiving.move->from_rank : -1;
        if (receiver < 0 && sender < 0 && !self->sending.bytes)
            return EPF_OK;
        // The peer reports why it gave up, if that was an error.
        if (has_abandoned(self, sender) || has_abandoned(self, receiver))
            break;
        int64_t waited = epf_now_ns() - latest, timeout_ns = epf_rebalancer_timeout_ns(owner);
        if (waited > timeout_ns && (sender >= 0 || receiver >= 0))
            return EPF_FAIL(EPF_ERROR_TIMEOUT, "rank %d %s no weights for %g seconds",
                            sender >= 0 ? sender : receiver, sender >= 0 ? "sent" : "took",
                            (double)timeout_ns / EPF_NS_PER_SECOND);
        epf_sleep_ns(epf_min(SHORTEST_SLEEP_NS + waited / 8, LONGEST_SLEEP_NS));
    }
    return EPF_ERROR_ABORTED;
}

static epf_status run(epf_weight_channel *channel, const epf_transfer *transfer) {
    peer_channel *self = (peer_channel *)channel;
    flags *own = flags_of(self, self->rank);
    for (int buffer = 0; buffer < BUFFERS; buffer++) // a failed call may have left chunks
        __atomic_store_n(&own->numbers[buffer], EMPTY, __ATOMIC_RELAXED);
    self->transfer = transfer;
    self->sending = self->receiving = epf_first_chunk(transfer);
    epf_status status = exchange_chunks(self);
    if (status != EPF_OK)
        __atomic_store_n(&own->abandoned, transfer->last_number, __ATOMIC_RELAXED);
    return status;
}

static void destroy(epf_weight_channel *channel) {
    peer_channel *self = (peer_channel *)channel;
    epf_peer_memory_destroy(self->flags);
    epf_peer_memory_destroy(self->buffers);
    free(self);
}

epf_status epf_peer_channel_create(epf_bootstrap_session *session, const epf_rebalancer *owner,
                                   epf_weight_channel **channel) {
    peer_channel *self = calloc(1, sizeof *self);
    *channel = (epf_weight_channel *)self;
    if (!self)
        return epf_agree(session, epf_system_failure("allocating a channel"));
    size_t bytes =
        (size_t)epf_round_up((int64_t)owner->config.channel_bytes, BUFFERS * INT64_C(256));
    self->channel = (epf_weight_channel){bytes / BUFFERS, true, run, destroy};
    self->rank = owner->rank;
    EPF_TRY(epf_agree(session, EPF_OK));
    int64_t timeout_ns = epf_rebalancer_timeout_ns(owner);
    EPF_TRY(epf_peer_memory_create(session, &epf_host_memory, NULL, sizeof(flags), timeout_ns,
                                   &self->flags));
    return epf_peer_memory_create(session, epf_memory_kind_of(&owner->device), NULL, bytes,
                                  timeout_ns, &self->buffers);
}
