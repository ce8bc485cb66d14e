// The link between ranks that map each other's segments: plain stores, and a futex to sleep on.
#include "exchange/cpu/link.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void epf_link_count(const epf_step *step, int peer, epf_traffic traffic) {
    if (!step->counts_traffic || peer == step->comm.rank)
        return;
    epf_traffic *total = &epf_own_state(&step->comm)->traffic;
    total->dispatch_rows += traffic.dispatch_rows;
    total->bytes += traffic.bytes;
    total->remote_read_bytes += traffic.remote_read_bytes;
}

char *epf_link_peer_pointer(const epf_step *step, int peer) {
    return epf_mapped_segments(&step->comm)[peer];
}

void *epf_link_send_buffer(const epf_step *step, int peer, void *place, int64_t bytes) {
    epf_link_count(step, peer, (epf_traffic){.bytes = (uint64_t)bytes});
    return epf_link_peer_pointer(step, peer) + ((char *)place - step->comm.segment);
}

void epf_link_write(const epf_step *step, int peer, void *place, const void *data, int64_t bytes) {
    if (bytes > 0)
        memcpy(epf_link_send_buffer(step, peer, place, bytes), data, (size_t)bytes);
}

// Either the sleeper's last poll sees the flag, or this sees the sleeper: both store and then load,
// sequentially consistent. The futex is not private, since ranks may be processes.
void epf_link_signal(const epf_step *step, int peer, uint64_t *flag, uint64_t word) {
    uint64_t *theirs = epf_link_send_buffer(step, peer, flag, sizeof *flag);
    __atomic_store_n(theirs, word, __ATOMIC_SEQ_CST);

    epf_state *state = epf_state_of(epf_link_peer_pointer(step, peer));
    uint32_t for_us = (uint32_t)step->comm.rank + 1;
    if (__atomic_load_n(&state->sleeping, __ATOMIC_SEQ_CST) != for_us ||
        !__atomic_compare_exchange_n(&state->sleeping, &for_us, 0, false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST))
        return;
    __atomic_fetch_add(&state->doorbell, 1, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, &state->doorbell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void epf_link_sleep(const epf_step *step, int peer, int64_t nanoseconds,
                    bool (*ready)(const void *context, int peer), const void *context) {
    const int64_t second = 1000000000;
    epf_state *state = epf_own_state(&step->comm);
    uint32_t rings = __atomic_load_n(&state->doorbell, __ATOMIC_SEQ_CST);
    __atomic_store_n(&state->sleeping, (uint32_t)peer + 1, __ATOMIC_SEQ_CST);
    if (!ready(context, peer)) {
        struct timespec limit = {.tv_sec = nanoseconds / second, .tv_nsec = nanoseconds % second};
        syscall(SYS_futex, &state->doorbell, FUTEX_WAIT, rings, &limit, NULL, 0);
    }
    __atomic_store_n(&state->sleeping, 0, __ATOMIC_SEQ_CST);
}
