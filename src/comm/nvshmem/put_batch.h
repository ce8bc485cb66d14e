// A one-sided send batch as puts with signals, in a form that fits a kernel's arguments at any
// number of ranks. Nothing here needs NVSHMEM, so the tests run it on the CPU too.
//
// A signal vouches only for the data of its own put, and two puts may land in either order. So the
// header and the body each have a signal, and need no fence between them; on InfiniBand a fence can
// cost a round trip. A body's signal goes even if there is no body, since the receiver cannot know.
#ifndef EPF_COMM_NVSHMEM_PUT_BATCH_H
#define EPF_COMM_NVSHMEM_PUT_BATCH_H

#include "comm/transport.h"

#define EPF_PARTS 2 // the header and the body

// One part of the batch, for all peers. Addresses are those for the first peer.
typedef struct epf_put_series {
    const char *data, *used;
    int64_t data_stride, used_stride; // from one rank to the next
    char *place;
    int64_t bytes; // 0 if the batch has no such part
} epf_put_series;

typedef struct epf_put_batch {
    epf_put_series parts[EPF_PARTS];
    int32_t first_peer;
    const uint64_t *step;
    int64_t second_set;
} epf_put_batch;

typedef struct epf_put {
    const char *data;
    char *place;
    int64_t bytes; // may be 0
} epf_put;

EPF_INLINE int64_t epf_signal_count(int ranks) {
    return (int64_t)ranks * 2 * EPF_PARTS;
}

// A signal lies with the receiver. Only `source` writes it: the put-with-signal of that part sets
// it to the step's number, after the data. The receiver tests it for that number. Like the receive
// buffers there are two sets, so that a source one step ahead changes nothing that is still
// awaited.
EPF_INLINE int64_t epf_signal_index(int source, uint64_t step, int part) {
    return ((int64_t)source * 2 + (int64_t)(step & 1)) * EPF_PARTS + part;
}

// Reads the transport's memory.
EPF_INLINE epf_put epf_put_of(const epf_put_batch *put_batch, uint64_t step, int peer, int part) {
    const epf_put_series *series = &put_batch->parts[part];
    epf_put put = {NULL, NULL, series->bytes};
    int distance = peer - put_batch->first_peer;
    if (!put.bytes)
        return put;
    put.data = series->data + distance * series->data_stride;
    put.place = series->place + (int64_t)(step & 1) * put_batch->second_set;
    if (series->used)
        put.bytes =
            epf_min(put.bytes, *(const int64_t *)(series->used + distance * series->used_stride));
    return put;
}

EPF_INLINE bool epf_is_in_series(const epf_put_series *series, const epf_message *send,
                                 int distance) {
    return send->bytes == series->bytes && send->place == series->place &&
           send->data - series->data == distance * series->data_stride &&
           (intptr_t)send->used - (intptr_t)series->used == distance * series->used_stride;
}

// False unless the batch is as regular as transport.h promises, for this many inter-node peers.
EPF_INLINE bool epf_make_put_batch(const epf_send_batch *batch, int peers,
                                   epf_put_batch *put_batch) {
    int parts = batch->send_count / peers;
    if (parts < 1 || parts > EPF_PARTS || parts * peers != batch->send_count)
        return false;
    put_batch->first_peer = batch->sends[0].peer;
    put_batch->step = batch->step;
    put_batch->second_set = batch->second_set;
    put_batch->parts[EPF_PARTS - 1].bytes = 0;
    for (int part = 0; part < parts; part++) {
        const epf_message *first = &batch->sends[part];
        const epf_message *last = &batch->sends[(peers - 1) * parts + part];
        int64_t span = epf_max(last->peer - first->peer, 1);
        epf_put_series series = {first->data,
                                 (const char *)first->used,
                                 (last->data - first->data) / span,
                                 ((intptr_t)last->used - (intptr_t)first->used) / span,
                                 first->place,
                                 first->bytes};
        put_batch->parts[part] = series;
    }
    for (int at = 0; at < batch->send_count; at++)
        if (!epf_is_in_series(&put_batch->parts[at % parts], &batch->sends[at],
                              batch->sends[at].peer - put_batch->first_peer))
            return false;
    return true;
}

#endif
