// The local rendezvous: the ranks of one host, each connected to rank 0, the root, by a Unix
// socket. Every call but the first and the last is collective, and a failure in one reaches all
// ranks and ends its use.
#ifndef EPF_COMM_RENDEZVOUS_H
#define EPF_COMM_RENDEZVOUS_H

#include "comm/system.h"

typedef struct epf_rendezvous epf_rendezvous;

// Takes what the rank needs to join. `*result` is to be closed even if this fails.
epf_status epf_rendezvous_create(const char *name, int rank, int ranks, int64_t timeout_ns,
                                 epf_rendezvous **result);

// Without `patient`, the root must have created its side already. The name is free again once this
// returns on any rank.
epf_status epf_rendezvous_join(epf_rendezvous *self, bool patient);

epf_status epf_rendezvous_gather(epf_rendezvous *self, const void *mine, void *all, size_t bytes);

// Gives each rank that passes `all` a copy of every rank's descriptor; rank 0 must pass it. The
// caller fills `all` with -1 first, and closes what it holds afterwards, also after a failure.
epf_status epf_rendezvous_gather_descriptors(epf_rendezvous *self, int mine, int *all);

void epf_rendezvous_close(epf_rendezvous *self);

#endif
