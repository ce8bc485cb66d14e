// net.cuh for the emulator, whose kernels can call the host.
#include "delayed_link.h"

#include "exchange/gpu/waits.cuh"
#include "exchange/gpu_initiated/net.cuh"

static bool add(net_peer peer, transfer what) {
    what.peer = peer.index;
    what.channel = peer.channel;
    if (load_relaxed(&epf_own_state(peer.comm)->broken))
        return false;
    delayed_add(((delayed_net *)peer.net)->transfers, what, NULL);
    return true;
}

void net_put(net_peer peer, int64_t to, int64_t from, int64_t bytes, int64_t word,
             uint64_t amount) {
    bool adds = !((delayed_net *)peer.net)->strong_signals;
    add(peer,
        {.adds = adds, .from = from, .to = to, .bytes = bytes, .word = word, .amount = amount});
}

bool net_signal(net_peer peer, int64_t word, uint64_t amount) {
    bool strong = ((delayed_net *)peer.net)->strong_signals;
    return add(peer, {.adds = true, .strong = strong, .word = word, .amount = amount});
}

void net_flush(net_peer peer) {
    delayed *transfers = ((delayed_net *)peer.net)->transfers;
    uint64_t latest = delayed_latest(transfers);
    spin_state wait = {};
    while (!delayed_are_complete(transfers, latest, peer.index, peer.channel))
        if (!keep_waiting(&wait, peer.comm, 1, peer.rank))
            return;
}

void net_acquire(uint64_t *) {}
