// Segments in host memory: files with no name, which live as long as some process maps them.
#include "comm/segment.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

static epf_status import(epf_segment *segment, int descriptor) {
    void *base = mmap(NULL, segment->name.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED)
        return epf_system_failure("mapping shared memory");
    segment->base = base;
    (void)madvise(base, segment->name.bytes, MADV_HUGEPAGE);
    return EPF_OK;
}

// Pages come when first touched, so the kernel would accept any size, and kill the process later.
static epf_status require_room(uint64_t bytes) {
    struct sysinfo host;
    if (sysinfo(&host) != 0)
        return EPF_OK;
    uint64_t total = ((uint64_t)host.totalram + host.totalswap) * host.mem_unit;
    if (bytes <= total)
        return EPF_OK;
    return EPF_FAIL(EPF_ERROR_MEMORY,
                    "the windows and arena take %" PRIu64 " bytes, but this host has %" PRIu64,
                    bytes, total);
}

static epf_status create(epf_segment *segment) {
    EPF_TRY(require_room(segment->name.bytes));
    segment->descriptor = memfd_create("epflow", MFD_CLOEXEC);
    if (segment->descriptor < 0 || ftruncate(segment->descriptor, (off_t)segment->name.bytes) != 0)
        return epf_system_failure("creating shared memory");
    return import(segment, segment->descriptor);
}

static epf_status share(epf_segment *segment, int *descriptor) {
    *descriptor = segment->descriptor;
    segment->descriptor = -1;
    return EPF_OK;
}

// From a length of zero, mremap makes a second mapping of the same pages.
static epf_status remap(epf_segment *segment, const epf_segment *shown, const epf_segment *fresh) {
    (void)shown;
    if (mremap(fresh->base, 0, segment->name.bytes, MREMAP_MAYMOVE | MREMAP_FIXED, segment->base) ==
        MAP_FAILED)
        return epf_system_failure("mapping fresh shared memory over the old");
    epf_close(&segment->descriptor);
    return EPF_OK;
}

static void destroy(epf_segment *segment) {
    if (segment->base)
        munmap(segment->base, segment->name.bytes);
    epf_close(&segment->descriptor);
}

const epf_memory_kind epf_host_memory = {
    .create = create, .share = share, .import = import, .remap = remap, .destroy = destroy};
