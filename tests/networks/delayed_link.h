// A network for the emulator, on which the exchange's GPU-initiated kernels run in CI. Its ranks
// are threads, and it delays and reorders all that net.cuh allows.
#ifndef EPF_TESTS_NETWORKS_DELAYED_LINK_H
#define EPF_TESTS_NETWORKS_DELAYED_LINK_H

#include "support/delayed.h"

EPF_BEGIN_C

// What kernels find in the segment.
typedef struct delayed_net {
    delayed *transfers;
    bool strong_signals;
} delayed_net;

// From now on it stands in for the transports with a link. With strong signals it is like NCCL's
// GIN. Without them it is like NVSHMEM: for low latency alone, and in memory of its own.
void use_delayed_link(bool strong_signals);

// While it is not -1, that rank fails to attach its segment, which it marks and does not give back.
extern int rank_without_link;
extern char *abandoned_segment;
#define ABANDONED_MARK "abandoned"
// While it is set, no rank opens the transport.
extern bool link_is_down;

EPF_END_C
#endif
