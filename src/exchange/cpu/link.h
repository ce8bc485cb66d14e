// How bytes and signals reach a CPU peer. Nothing else in this folder touches a peer's memory
// without asking here, and a place in a peer's segment is named by the same place in our own.
#ifndef EPF_EXCHANGE_CPU_LINK_H
#define EPF_EXCHANGE_CPU_LINK_H

#include "exchange/step.h"

// What is sent to a rank on another node is lost: the network packs that rank's share itself.
static inline bool epf_link_is_internode(const epf_step *step, int peer) {
    const int32_t *nodes = (const int32_t *)(step->comm.segment + step->comm.offsets.nodes);
    return step->network && nodes[peer] != nodes[step->comm.rank];
}

// Gives memory to fill, and never to read, whose `bytes` stand at the peer's `place` by the time
// that it sees our next signal. The peer may be this rank.
void *epf_link_send_buffer(const epf_step *step, int peer, void *place, int64_t bytes);
// Copies `data` there.
void epf_link_write(const epf_step *step, int peer, void *place, const void *data, int64_t bytes);

// Releases `word` into the peer's `flag`, after all that we have sent to it or read from it.
void epf_link_signal(const epf_step *step, int peer, uint64_t *flag, uint64_t word);

// Acquires one of our own flags. Sequentially consistent, as epf_link_sleep needs.
static inline uint64_t epf_link_poll(const uint64_t *flag) {
    return __atomic_load_n(flag, __ATOMIC_SEQ_CST);
}

// Sleeps until `peer` signals or the time is up, and perhaps less. It asks `ready` once it is sure
// to be woken, and does not sleep if that is true.
void epf_link_sleep(const epf_step *step, int peer, int64_t nanoseconds,
                    bool (*ready)(const void *context, int peer), const void *context);

// The segment of a peer that uses zero-copy. The caller counts what it moves there.
char *epf_link_peer_pointer(const epf_step *step, int peer);
void epf_link_count(const epf_step *step, int peer, epf_traffic traffic);

#endif
