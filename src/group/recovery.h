// What a group keeps in order to name the ranks that it has lost, and to go on without them.
#ifndef EPF_GROUP_RECOVERY_H
#define EPF_GROUP_RECOVERY_H

#include "group/parts.h"

// Who is to blame for a time-out.
typedef struct epf_blame {
    bool known;
    bool named[EPF_MAX_RANKS];
    bool unresponsive[EPF_MAX_RANKS]; // those of them that showed no sign of life
} epf_blame;

struct epf_recovery {
    // Each rank's epoch word, in host memory that the ranks share; across nodes, those of each
    // node. NULL if the group cannot mask.
    epf_segment *epochs;
    uint64_t epoch; // that this rank has answered
    // Once the group has moved: its first segment, whose address now shows the present one.
    epf_segment *first_segment;
    epf_segment *dummy_buffer; // takes what is sent to masked ranks
    bool inconsistent;         // a mask or rejoin has failed, so ranks may hold different memory
    bool masked[EPF_MAX_RANKS];
    epf_blame blame;
};

// ---- membership.c ----

// Collective, once the group has its memory. It is to be destroyed even after a failure.
epf_status epf_recovery_create(epf_bootstrap_session *session, epf_group *group,
                               const int32_t *nodes);
void epf_recovery_destroy(epf_recovery *recovery);

// Fails if the other ranks have given up on this one.
epf_status epf_require_member(const epf_group *group);
// Fails if the group has lost ranks, and so cannot be reset over a bootstrap of all.
epf_status epf_require_unmasked(const epf_group *group);
// Tells a rank of this node that it has been masked.
void epf_evict(epf_group *group, int rank);
// Tells the others that this rank has entered the next epoch.
epf_status epf_enter_epoch(epf_group *group);
// Sets `absent` alike on all ranks that answered. It does not wait for those that are `dead`.
epf_status epf_agree_on_members(epf_group *group, const bool *dead, int64_t timeout_ns,
                                bool *absent);

// ---- blame.c ----

// After a time-out. The first call takes a fraction of a second.
const epf_blame *epf_find_blame(const epf_group *group);

#endif
