// All that the kernels ask of a network. A plug-in defines these, and links them with the kernels,
// which are compiled once for all networks.
//
// Places are offsets in a segment. The caller has made a release_fence after writing what a put
// reads. Nothing is ordered but what is said here: a put may read its source at any time until it
// lands, and puts and signals may overtake each other. A broken rank's may be dropped, but no
// signal then follows a put that was.
#ifndef EPF_EXCHANGE_GPU_INITIATED_NET_CUH
#define EPF_EXCHANGE_GPU_INITIATED_NET_CUH

#include "group/comm.h"

struct net_peer {
    const epf_comm *comm;
    void *net;
    int rank, index; // in the group, and in the transport
    int channel;
};

// Where signals are weak, it also adds `amount` to `word`, after its own bytes have landed.
__device__ void net_put(net_peer peer, int64_t to, int64_t from, int64_t bytes, int64_t word,
                        uint64_t amount);

// Adds to a word. A strong signal does so after the puts to that peer and channel have landed which
// this thread has made, or has seen made through a barrier, an atomic or the end of a kernel.
// False if it was dropped.
__device__ bool net_signal(net_peer peer, int64_t word, uint64_t amount);

// Returns once those puts have read their sources, or the group has broken. Where signals are weak,
// they and such signals have then landed too. Strong signals usually have, but need not.
__device__ void net_flush(net_peer peer);

// Makes the puts visible that a signal follows, for a word of ours in which it has been seen.
__device__ void net_acquire(uint64_t *word);

#endif
