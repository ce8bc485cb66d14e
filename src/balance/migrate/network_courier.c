// The courier over a network transport, of which it opens an instance of its own. All ranks cut a
// consignment alike into *waves*, in which none sends or receives more pieces than it has trays,
// and each wave is one shipment.
//
// It does not run beside steps: NCCL's kernels wait for their peers, and two communicators at work
// together can deadlock; and MPI need not allow a second thread.
#include "balance/migrate/rebalancer.h"
#include "comm/choice.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#define TRAYS 4 // each way
#define YIELDING_NS (5 * EPF_NS_PER_MS)
#define NAP_NS 100000
// All ranks have just met when the transport opens.
#define LEAST_MEETING_NS (10 * EPF_NS_PER_SECOND)

typedef struct network_courier {
    epf_courier courier;
    epf_site site;
    epf_rebalancer *owner;
    epf_meeting *meeting; // while the transport opens
    const epf_transport_ops *ops;
    void *state;
    epf_segment *trays;
    // Two-sided transports use this, and the owner's deadline and abort, on the host only.
    epf_alarm alarm;
    int32_t nodes[EPF_MAX_RANKS];
} network_courier;

static const network_courier *courier_of(const epf_site *site) {
    return (const network_courier *)((const char *)site - offsetof(network_courier, site));
}

static epf_status gather(const epf_site *site, epf_status status, const void *mine, size_t bytes,
                         const void **all) {
    epf_meeting *meeting = courier_of(site)->meeting;
    if (all)
        *all = meeting->gathered;
    return bytes ? epf_gather(meeting, status, mine, bytes) : epf_agree(meeting, status);
}

static epf_alarm_cause pause_between_looks(const epf_site *site, int64_t *began) {
    const network_courier *self = courier_of(site);
    int64_t now = epf_now_ns();
    *began = *began ? *began : now;
    if (epf_is_aborted(self->owner))
        return EPF_ALARM_ABORTED;
    if (now - *began >=
        epf_max(epf_rebalancer_timeout_ns(self->owner), self->meeting ? LEAST_MEETING_NS : 0))
        return EPF_ALARM_SILENCE;
    if (now - *began < YIELDING_NS)
        sched_yield();
    else
        epf_sleep_ns(NAP_NS);
    return EPF_ALARM_NONE;
}

typedef struct wave {
    epf_message sends[TRAYS], receives[TRAYS];
    epf_shipment shipment;
    // What this rank unpacks, and from where. Its pieces for itself stay in their outgoing trays.
    epf_piece arrivals[TRAYS];
    const char *places[TRAYS];
    uint8_t sent[EPF_MAX_RANKS], received[EPF_MAX_RANKS];
} wave;

static char *tray_of(const network_courier *self, int tray) {
    return self->trays->base + (size_t)tray * self->courier.piece_bytes;
}

static epf_status load_wave(const network_courier *self, const epf_consignment *goods,
                            epf_piece *piece, wave *work) {
    int rank = self->site.rank;
    for (; piece->bytes; epf_next_piece(goods, piece)) {
        int sender = piece->move->from_rank, receiver = piece->move->to_rank;
        if (work->sent[sender] == TRAYS || work->received[receiver] == TRAYS)
            break;
        int out = work->sent[sender]++, in = work->received[receiver]++;
        epf_message message = {.peer = sender == rank ? receiver : sender,
                               .data = tray_of(self, sender == rank ? out : TRAYS + in),
                               .bytes = (int64_t)piece->bytes};
        if (sender == rank)
            EPF_TRY(epf_pack_piece(goods, piece, message.data));
        if (receiver == rank) {
            work->arrivals[in] = *piece;
            work->places[in] = message.data;
        }
        if (sender == rank && receiver != rank)
            work->sends[work->shipment.send_count++] = message;
        if (receiver == rank && sender != rank)
            work->receives[work->shipment.receive_count++] = message;
    }
    return EPF_OK;
}

static epf_status check_alarm(const network_courier *self) {
    epf_alarm_cause cause = __atomic_load_n(&self->alarm.cause, __ATOMIC_ACQUIRE);
    if (cause == EPF_ALARM_NONE)
        return EPF_OK;
    if (cause == EPF_ALARM_ABORTED)
        return EPF_FAIL(EPF_ERROR_SYSTEM,
                        "a transfer of weights over the network was aborted or "
                        "failed, which closes the channel; make a new rebalancer");
    bool silent[EPF_MAX_RANKS];
    for (int rank = 0; rank < self->site.ranks; rank++)
        silent[rank] = self->alarm.silent[rank];
    return EPF_FAIL(EPF_ERROR_TIMEOUT,
                    "%s stayed silent while weights were on the network; make a new rebalancer",
                    epf_list_ranks(silent, self->site.ranks).text);
}

static epf_status ship(const network_courier *self, wave *work) {
    const epf_live_device *device = &self->owner->device;
    if (work->shipment.send_count + work->shipment.receive_count == 0)
        return EPF_OK;
    work->shipment.sends = work->sends;
    work->shipment.receives = work->receives;
    EPF_TRY(self->ops->start(self->state, &work->shipment, device->stream));
    EPF_TRY(self->ops->finish(self->state, device->stream));
    EPF_TRY(device->platform->wait(device->stream, "moving weights"));
    return check_alarm(self);
}

static epf_status carry_waves(const network_courier *self, const epf_consignment *goods) {
    EPF_TRY(check_alarm(self));
    for (epf_piece piece = epf_first_piece(goods); piece.bytes;) {
        wave work = {0};
        EPF_TRY(load_wave(self, goods, &piece, &work));
        EPF_TRY(ship(self, &work));
        for (int at = 0; at < work.received[self->site.rank]; at++)
            EPF_TRY(epf_unpack_piece(goods, &work.arrivals[at], work.places[at]));
    }
    return EPF_OK;
}

// After any failure this rank's messages would meet the wrong ones, so the alarm stays raised.
static epf_status carry(epf_courier *courier, const epf_consignment *goods) {
    network_courier *self = (network_courier *)courier;
    epf_status status = carry_waves(self, goods);
    if (status != EPF_OK && status != EPF_ERROR_TIMEOUT)
        __atomic_store_n(&self->alarm.cause, EPF_ALARM_ABORTED, __ATOMIC_RELEASE);
    return status;
}

static void destroy(epf_courier *courier) {
    network_courier *self = (network_courier *)courier;
    if (!self->state || self->ops->close(self->state))
        epf_segment_release(self->trays);
    free(self);
}

// Each rank counts as a node, so that the transport connects all pairs.
static epf_status begin(network_courier *self, epf_rebalancer *owner, epf_transport transport) {
    size_t bytes =
        (size_t)epf_round_up((int64_t)owner->config.channel_bytes, INT64_C(256) * 2 * TRAYS);
    self->courier = (epf_courier){bytes / 2 / TRAYS, false, carry, destroy};
    self->owner = owner;
    for (int rank = 0; rank < owner->floor.ranks; rank++)
        self->nodes[rank] = rank;
    self->site = (epf_site){.rank = owner->rank,
                            .ranks = owner->floor.ranks,
                            .device = owner->device.index,
                            .nodes = self->nodes,
                            .communicator = owner->config.communicator,
                            .memory_bytes = (int64_t)bytes,
                            .timeout_ns = &owner->timeout_ns,
                            .aborted = &owner->aborted,
                            .alarm = &self->alarm,
                            .set_message = epf_set_message,
                            .gather = gather,
                            .pause = pause_between_looks};
    EPF_TRY(epf_find_transport(transport, &self->ops));
    EPF_TRY(epf_segment_create(owner->device.platform->memory, bytes, &self->trays));
    return epf_segment_reach(self->trays);
}

epf_status epf_network_courier_create(epf_meeting *meeting, epf_rebalancer *owner,
                                      epf_transport transport, epf_courier **courier) {
    network_courier *self = calloc(1, sizeof *self);
    *courier = (epf_courier *)self;
    if (!self)
        return epf_agree(meeting, epf_system_failure("allocating a channel"));
    epf_status begun = begin(self, owner, transport);
    EPF_TRY(epf_agree(meeting, begun));
    EPF_TRY(begun);
    self->meeting = meeting;
    epf_status status = self->ops->open(&self->site, &self->state);
    self->meeting = NULL;
    return epf_agree(meeting, status);
}
