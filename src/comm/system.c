#include "comm/system.h"

#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define DEFAULT_SECONDS 100.0
#define LONGEST_SECONDS 1e9

int64_t epf_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * EPF_NS_PER_SECOND + now.tv_nsec;
}

void epf_sleep_ns(int64_t ns) {
    nanosleep(&(struct timespec){ns / EPF_NS_PER_SECOND, ns % EPF_NS_PER_SECOND}, NULL);
}

void epf_cond_init(pthread_cond_t *cond) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

void epf_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, int64_t ns) {
    pthread_cond_timedwait(cond, lock,
                           &(struct timespec){ns / EPF_NS_PER_SECOND, ns % EPF_NS_PER_SECOND});
}

epf_status epf_read_timeout(const char *name, double seconds, int64_t *ns) {
    EPF_REQUIRE(seconds >= 0, "%s is %g; it must be positive, or 0 for the default of %g", name,
                seconds, DEFAULT_SECONDS);
    seconds = seconds == 0 ? DEFAULT_SECONDS : fmin(seconds, LONGEST_SECONDS);
    *ns = (int64_t)ceil(seconds * EPF_NS_PER_SECOND);
    return EPF_OK;
}

epf_status epf_random_id(uint64_t *id) {
    while (getrandom(id, sizeof *id, 0) != sizeof *id)
        if (errno != EINTR)
            return epf_system_failure("drawing a random id");
    return EPF_OK;
}

epf_status epf_identify_host(epf_host *host) {
    memset(host, 0, sizeof *host);
    (void)gethostname(host->name, sizeof host->name - 1);
    // Containers of one host have names of their own, but the same boot id.
    int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (file < 0 && errno != ENOENT && errno != EACCES && errno != EPERM)
        return epf_system_failure("reading the host's boot id");
    if (file < 0 || read(file, host->boot, sizeof host->boot) <= 0)
        memcpy(host->boot, host->name, sizeof host->boot);
    epf_close(&file);
    struct stat network;
    if (stat("/proc/self/ns/net", &network) == 0)
        host->network = network.st_ino;
    return EPF_OK;
}

void epf_set_system_message(const char *what, int error) {
    char text[128];
    bool limit = error == EMFILE || error == ETOOMANYREFS;
    epf_set_message("%s failed: %s%s", what, strerror_r(error, text, sizeof text),
                    limit ? "; raise the limit with ulimit -n" : "");
}

void epf_close(int *descriptor) {
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

bool epf_is_same_host(const epf_host *one, const epf_host *other) {
    return memcmp(one->boot, other->boot, sizeof one->boot) == 0 && one->network == other->network;
}
