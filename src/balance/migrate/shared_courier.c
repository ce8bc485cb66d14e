// The courier for ranks of one host. Weights lie in the caller's memory, which peers cannot map. So
// a sender packs each piece into a tray in memory that they can, and the receiver unpacks it from
// there. The threads signal through host memory, and no kernel ever waits.
//
// The lowest piece that is not yet unpacked is its receiver's next, and is in a tray or its
// sender's next with every tray free. So some rank can always go on.
#include "balance/migrate/rebalancer.h"
#include "comm/peer_memory.h"

#include <stdlib.h>

#define TRAYS 4
#define EMPTY 0
#define SHORTEST_NAP_NS 20000
#define LONGEST_NAP_NS EPF_NS_PER_MS

typedef struct labels {
    // The number of the piece in each tray. The owner releases it once its copy is complete, and
    // the receiver acquires it. The receiver releases EMPTY after its own copy, for the owner.
    uint64_t numbers[TRAYS];
    // The last number of a consignment that the owner has given up. The owner writes it and peers
    // read it, relaxed: it guards no data.
    uint64_t quit;
} labels;

typedef struct shared_courier {
    epf_courier courier;
    int rank;
    epf_peer_memory *labels, *trays;
    // Of the consignment in hand.
    const epf_consignment *goods;
    epf_piece sending, receiving;
    int receivers[TRAYS];
} shared_courier;

static labels *labels_of(const shared_courier *self, int rank) {
    return (labels *)self->labels->segments[rank]->base;
}

static char *tray_of(const shared_courier *self, int rank, int tray) {
    return self->trays->segments[rank]->base + (size_t)tray * self->courier.piece_bytes;
}

static int find_tray(const shared_courier *self, int rank, uint64_t number) {
    for (int tray = 0; tray < TRAYS; tray++)
        if (__atomic_load_n(&labels_of(self, rank)->numbers[tray], __ATOMIC_ACQUIRE) == number)
            return tray;
    return -1;
}

static epf_status try_to_send(shared_courier *self, bool *progress) {
    epf_piece *piece = &self->sending;
    while (piece->bytes && piece->move->from_rank != self->rank)
        epf_next_piece(self->goods, piece);
    int tray = piece->bytes ? find_tray(self, self->rank, EMPTY) : -1;
    if (tray < 0)
        return EPF_OK;
    EPF_TRY(epf_pack_piece(self->goods, piece, tray_of(self, self->rank, tray)));
    self->receivers[tray] = piece->move->to_rank;
    __atomic_store_n(&labels_of(self, self->rank)->numbers[tray], piece->number, __ATOMIC_RELEASE);
    epf_next_piece(self->goods, piece);
    *progress = true;
    return EPF_OK;
}

static epf_status try_to_receive(shared_courier *self, bool *progress) {
    epf_piece *piece = &self->receiving;
    while (piece->bytes && piece->move->to_rank != self->rank)
        epf_next_piece(self->goods, piece);
    int tray = piece->bytes ? find_tray(self, piece->move->from_rank, piece->number) : -1;
    if (tray < 0)
        return EPF_OK;
    int sender = piece->move->from_rank;
    EPF_TRY(epf_unpack_piece(self->goods, piece, tray_of(self, sender, tray)));
    // By exchange, so that a rank that was given up on and wakes late frees no other piece's tray.
    __atomic_compare_exchange_n(&labels_of(self, sender)->numbers[tray], &(uint64_t){piece->number},
                                EMPTY, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    epf_next_piece(self->goods, piece);
    *progress = true;
    return EPF_OK;
}

// The rank that is to unpack the lowest piece in this rank's trays, or -1.
static int awaited_receiver(const shared_courier *self) {
    const labels *own = labels_of(self, self->rank);
    uint64_t lowest = UINT64_MAX;
    int receiver = -1;
    for (int tray = 0; tray < TRAYS; tray++) {
        uint64_t number = __atomic_load_n(&own->numbers[tray], __ATOMIC_ACQUIRE);
        if (number != EMPTY && number < lowest) {
            lowest = number;
            receiver = self->receivers[tray];
        }
    }
    return receiver;
}

static bool has_quit(const shared_courier *self, int rank) {
    return rank >= 0 && __atomic_load_n(&labels_of(self, rank)->quit, __ATOMIC_RELAXED) >=
                            self->goods->last_number;
}

static epf_status trade_pieces(shared_courier *self) {
    epf_rebalancer *owner = self->goods->owner;
    for (int64_t latest = epf_now_ns(); !epf_is_outdated(owner);) {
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
        // The peer reports why it quit, if that was an error.
        if (has_quit(self, sender) || has_quit(self, receiver))
            break;
        int64_t waited = epf_now_ns() - latest, timeout_ns = epf_rebalancer_timeout_ns(owner);
        if (waited > timeout_ns && (sender >= 0 || receiver >= 0))
            return EPF_FAIL(EPF_ERROR_TIMEOUT, "rank %d %s no weights for %g seconds",
                            sender >= 0 ? sender : receiver, sender >= 0 ? "sent" : "took",
                            (double)timeout_ns / EPF_NS_PER_SECOND);
        epf_sleep_ns(epf_min(SHORTEST_NAP_NS + waited / 8, LONGEST_NAP_NS));
    }
    return EPF_ERROR_ABORTED;
}

static epf_status carry(epf_courier *courier, const epf_consignment *goods) {
    shared_courier *self = (shared_courier *)courier;
    labels *own = labels_of(self, self->rank);
    for (int tray = 0; tray < TRAYS; tray++) // a failed call may have left pieces
        __atomic_store_n(&own->numbers[tray], EMPTY, __ATOMIC_RELAXED);
    self->goods = goods;
    self->sending = self->receiving = epf_first_piece(goods);
    epf_status status = trade_pieces(self);
    if (status != EPF_OK)
        __atomic_store_n(&own->quit, goods->last_number, __ATOMIC_RELAXED);
    return status;
}

static void destroy(epf_courier *courier) {
    shared_courier *self = (shared_courier *)courier;
    epf_peer_memory_destroy(self->labels);
    epf_peer_memory_destroy(self->trays);
    free(self);
}

epf_status epf_shared_courier_create(epf_meeting *meeting, const epf_rebalancer *owner,
                                     epf_courier **courier) {
    shared_courier *self = calloc(1, sizeof *self);
    *courier = (epf_courier *)self;
    if (!self)
        return epf_agree(meeting, epf_system_failure("allocating a channel"));
    size_t bytes = (size_t)epf_round_up((int64_t)owner->config.channel_bytes, TRAYS * INT64_C(256));
    self->courier = (epf_courier){bytes / TRAYS, true, carry, destroy};
    self->rank = owner->rank;
    EPF_TRY(epf_agree(meeting, EPF_OK));
    int64_t timeout_ns = epf_rebalancer_timeout_ns(owner);
    EPF_TRY(epf_peer_memory_create(meeting, &epf_host_memory, sizeof(labels), timeout_ns,
                                   &self->labels));
    return epf_peer_memory_create(meeting, owner->device.platform->memory, bytes, timeout_ns,
                                  &self->trays);
}
