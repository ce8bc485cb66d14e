// A group, as the exchange's API layer sees it.
#ifndef EPF_GROUP_GROUP_H
#define EPF_GROUP_GROUP_H

#include "device/device.h"
#include "group/comm.h"

#include <epflow/group.h>
#include <epflow/handle.h>

EPF_BEGIN_C

#define EPF_DEFAULT_HT_SMS 16
// Rows hold at most this many bytes, so that offsets within one fit 32 bits.
#define EPF_MAX_ROW_BYTES (INT64_C(1) << 28)

typedef struct epf_calls epf_calls;
typedef struct epf_exchange_backend epf_exchange_backend;
typedef struct epf_network epf_network;
typedef struct epf_arena epf_arena;
typedef struct epf_peer_memory epf_peer_memory;
typedef struct epf_recovery epf_recovery;

struct epf_group {
    epf_group_config config;
    epf_device device;
    epf_comm comm;
    epf_monitor *monitor;
    const epf_exchange_backend *backend;
    uint64_t id;     // random, and the same on every rank
    int32_t process; // that made it
    int32_t node;
    int32_t device_sms; // the fewest SMs of any rank's GPU; 1 on the CPU
    bool shares_gpu;    // some two ranks are on one GPU; the same on every rank
    epf_peer_memory *memory;
    epf_network *network; // NULL if all ranks share memory
    epf_transport network_transport;
    bool has_link; // kernels drive the network
    int64_t network_bytes;
    char *dummy_buffer; // takes what is written for the ranks of other nodes
    epf_arena *arena;
    epf_recovery *recovery;
    epf_calls *calls;
    bool uses_pdl; // the benchmark clears it where ranks share a stream
    // Switches for tests and the benchmark, copied into each step.
    bool counts_traffic;
    bool plain_copies;
    bool pads_messages; // as under graph capture
};

// Constant in a build without a GPU runtime, which therefore links none of what it guards.
#define EPF_HAS_LINK(group) (EPF_WITH_CUDA && (group)->has_link)

// The handle's `sms` for a layer's exchange, beside which the layer itself runs nothing. A block
// waits for the same block of its peers, so two groups' exchanges on two streams would deadlock if
// each could fill the GPU of another rank. The SMs that are left over also serve NCCL's kernels.
static inline int32_t epf_layer_exchange_sms(const epf_group *group, epf_regime regime) {
    if (regime == EPF_LOW_LATENCY || group->config.sms || group->shares_gpu)
        return 0;
    int32_t spare = group->comm.ranks > 1 ? EPF_DEFAULT_HT_SMS : 0;
    return (int32_t)epf_max(group->device_sms - spare, EPF_DEFAULT_HT_SMS);
}

epf_status epf_read_hidden(int64_t hidden, epf_dtype dtype);

// Like epf_group_check, but leaves the faults about ids for that to find: a CPU call that dropped
// an id has still succeeded.
epf_status epf_group_take_failure(epf_group *group);

// Whether a sticky fault has been reported, and no reset or mask has cleared it. Safe from any
// thread.
bool epf_group_is_broken(const epf_group *group);

// A late peer may access zero-copy buffers after this rank has given up on the step. So a broken
// group's arena does not hand them out again. `start` counts from the start of the arena.
void epf_arena_note_exposed(epf_group *group, int64_t start, int64_t bytes);
// For when all steps are known to have ended.
void epf_arena_forget_exposed(epf_group *group);

// Waits for `stream` on the host, asking the config's `interrupted` meanwhile.
epf_status epf_group_wait_for_stream(epf_group *group, epf_stream stream);

// For tests and the benchmark; the group must be idle.

// Gives the traffic counted since the last such call.
epf_status epf_group_take_traffic(epf_group *group, epf_traffic *traffic);
// A reset after which steps are numbered from `step` on, to bring a wrap-around near.
epf_status epf_group_reset_to(epf_group *group, const epf_bootstrap *bootstrap, uint64_t step);

EPF_END_C
#endif
