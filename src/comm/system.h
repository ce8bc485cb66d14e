// What connecting to other ranks needs of the operating system: time, identities and errors.
#ifndef EPF_COMM_SYSTEM_H
#define EPF_COMM_SYSTEM_H

#include "core/status.h"

#include <errno.h>
#include <pthread.h>

EPF_BEGIN_C

#define EPF_NS_PER_SECOND INT64_C(1000000000)
#define EPF_NS_PER_MS INT64_C(1000000)

int64_t epf_now_ns(void);
void epf_sleep_ns(int64_t ns);
// A condition variable whose timed waits end at a time of epf_now_ns.
void epf_cond_init(pthread_cond_t *cond);
void epf_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, int64_t ns);

// From a caller's seconds, where 0 is the default and infinity some thirty years.
epf_status epf_read_timeout(const char *name, double seconds, int64_t *ns);

epf_status epf_random_id(uint64_t *id);

// Equal for ranks that can reach each other's abstract sockets.
typedef struct epf_host {
    char boot[40];
    uint64_t network;
    char name[64]; // for messages only
} epf_host;

epf_status epf_identify_host(epf_host *host);
bool epf_is_same_host(const epf_host *one, const epf_host *other);

void epf_set_system_message(const char *what, int error);

// Fails with `errno`, which `what` gave. Inline, so that static analysis sees it fail.
static inline epf_status epf_system_failure(const char *what) {
    int error = errno;
    epf_set_system_message(what, error);
    return error == ENOMEM ? EPF_ERROR_MEMORY : EPF_ERROR_SYSTEM;
}

// Closes `*descriptor` unless it is -1, and makes it so.
void epf_close(int *descriptor);

EPF_END_C
#endif
