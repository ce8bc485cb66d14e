// A rebalancer on the CPU.
#include "balance/migrate/platform.h"
#include "core/dtype.h"

#include <stdlib.h>

static epf_status end_step(const epf_live_device *device, const epf_mail *mail, epf_stream stream) {
    (void)device, (void)stream;
    epf_mail_end_step(mail, 0, 1);
    return EPF_OK;
}

static epf_status enter(const epf_live_device *device, epf_live_visit *visit) {
    (void)device, (void)visit;
    return EPF_OK;
}

static void leave(const epf_live_device *device, const epf_live_visit *visit) {
    (void)device, (void)visit;
}

static epf_status open_host(epf_live_device *device, size_t box_bytes) {
    device->box = device->mail.box = calloc(1, box_bytes);
    device->mail.desk = calloc(1, sizeof(epf_desk));
    return device->box && device->mail.desk ? EPF_OK : epf_system_failure("allocating a mailbox");
}

static void close_host(epf_live_device *device) {
    free(device->box);
    free(device->mail.desk);
}

static epf_status wait_for_stream(epf_stream stream, const char *call) {
    (void)stream, (void)call;
    return EPF_OK;
}

static epf_status copy(const epf_live_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memcpy(to, from, bytes);
    return EPF_OK;
}

// Inlined for each dtype, so that the loop is vectorised.
static inline __attribute__((always_inline)) void add_as(void *to, const void *from, size_t bytes,
                                                         epf_dtype dtype) {
    for (int64_t at = 0; at < (int64_t)bytes / epf_dtype_bytes(dtype); at++)
        epf_store_float(to, dtype, at,
                        epf_load_float(to, dtype, at) + epf_load_float(from, dtype, at));
}

static epf_status add(const epf_live_device *device, void *to, const void *from, size_t bytes,
                      epf_dtype dtype) {
    (void)device;
    if (dtype == EPF_FLOAT32)
        add_as(to, from, bytes, EPF_FLOAT32);
    else if (dtype == EPF_BFLOAT16)
        add_as(to, from, bytes, EPF_BFLOAT16);
    else
        add_as(to, from, bytes, EPF_FLOAT16);
    return EPF_OK;
}

const epf_live_platform epf_live_host = {
    .memory = &epf_host_memory,
    .end_step = end_step,
    .enter = enter,
    .leave = leave,
    .open = open_host,
    .close = close_host,
    .wait = wait_for_stream,
    .copy = copy,
    .upload = copy,
    .add = add,
};
