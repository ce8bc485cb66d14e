// A group on the CPU, where a call's work is done when it returns.
#include "group/parts.h"

#include <stdlib.h>
#include <string.h>

static epf_status enter(const epf_group *group, int *previous_device) {
    *previous_device = group->config.device;
    return EPF_OK;
}

static void leave(const epf_group *group, int previous_device) {
    (void)group;
    (void)previous_device;
}

static epf_status open_host(epf_group *group) {
    group->device_sms = 1;
    group->monitor = group->comm.monitor = calloc(1, sizeof *group->monitor);
    return group->monitor ? EPF_OK : epf_system_failure("allocating a group");
}

static void close_host(epf_group *group) {
    free(group->monitor);
}

static epf_status drain(void) {
    return EPF_OK;
}

static epf_status copy(void *to, const void *from, size_t bytes) {
    if (from)
        memcpy(to, from, bytes);
    else
        memset(to, 0, bytes);
    return EPF_OK;
}

static epf_status wait_for_stream(epf_group *group, epf_stream stream) {
    (void)group;
    (void)stream;
    return EPF_OK;
}

const epf_platform epf_host_platform = {
    .exchange = &epf_cpu_exchange,
    .network = &epf_cpu_network,
    .memory = &epf_host_memory,
    .enter = enter,
    .leave = leave,
    .open = open_host,
    .close = close_host,
    .drain = drain,
    .copy = copy,
    .wait_for_stream = wait_for_stream,
};
