// What a step's work tells the host, and the host tells a wait, without synchronising a stream.
#ifndef EPF_GROUP_FAULT_H
#define EPF_GROUP_FAULT_H

#include "core/common.h"

typedef enum epf_fault_kind {
    // Sticky ones, which break the group until a reset, come first.
    EPF_FAULT_TIMEOUT,         // the ranks are in `silent`
    EPF_FAULT_ABORTED,         //
    EPF_FAULT_OTHER_CALL,      // rank; first: its signature; second: ours
    EPF_FAULT_OTHER_COPIES,    //
    EPF_FAULT_OTHER_HANDLE,    // rank; first: its handle's step; second: ours
    EPF_FAULT_PEER_REFUSED,    // rank
    EPF_FAULT_PEER_UNROUTED,   // rank: its handle holds no routing
    EPF_FAULT_UNROUTED,        // our handle holds no routing
    EPF_FAULT_CAPACITY,        // first: the capacity needed; second: the one given
    EPF_FAULT_PEER_CAPACITY,   // rank
    EPF_FAULT_EXPERT_ID,       // first: the id; second: its token
    EPF_FAULT_TOO_MANY_CHOSEN, // second: the token whose row of the map has more than K set
    EPF_FAULT_KINDS
} epf_fault_kind;

EPF_INLINE bool epf_fault_is_sticky(epf_fault_kind kind) {
    return kind <= EPF_FAULT_OTHER_HANDLE;
}

typedef struct epf_fault {
    // Non-zero: the step that failed. The work fills a record only while this is zero, and releases
    // it last; the host acquires it, and clears it after reading the rest, unless it is sticky.
    uint64_t step;
    int64_t rank;
    int64_t first;
    int64_t second;
} epf_fault;

// What a rank's waits have found of one peer, in the rank's own segment. Its work writes it,
// relaxed, and any rank's host may read it: a time that grows shows who is waiting for whom.
typedef struct epf_peer_health {
    uint64_t waited_ns;
    uint64_t counted_until; // CUDA: waits overlap, and each moment counts once
    uint32_t silent;        // as the monitor's
    // The host sets it while no work runs. Such a peer's address leads to a dummy buffer, its
    // progress is always ahead, and nothing of it is awaited.
    uint32_t masked;
} epf_peer_health;

// In host memory that the device maps. A kernel reads it only once a wait has lasted a while.
typedef struct epf_monitor {
    // Any host thread writes these two and waits read them, relaxed: they guard no other data.
    uint64_t timeout_ns;
    uint64_t aborted;
    epf_fault faults[EPF_FAULT_KINDS];
    // Set by a wait that times out, before it releases that fault.
    uint8_t silent[EPF_MAX_RANKS];
    // Measure's results. The host reads them once the step has completed.
    int32_t measured_tokens;
    int32_t measured_counts[EPF_MAX_EXPERTS];
} epf_monitor;

#endif
