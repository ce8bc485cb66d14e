#include "bench/link.h"

#include "bench/bench.h"
#include "bench/copy_kernel.h"
#include "bench/laps.h"
#include "comm/segment.h"
#include "support/device.h"

#include <stdio.h>
#include <unistd.h>

#define LAPS 7
// Larger than the L2 cache, and long enough for a launch to be lost in it.
#define RATE_BYTES ((size_t)1 << 27)

void require_link(epf_backend backend, int64_t ranks) {
    if (backend != EPF_BACKEND_CUDA)
        bench_fail("--link pcie needs --backend cuda: the link is a GPU's, to host memory");
    if (ranks < 2)
        bench_fail("--link pcie needs --ranks 2 or more: a single rank sends nothing");
}

epf_group *create_local_group(const epf_group_config *config, int rank, int ranks, bool link) {
    char name[64];
    snprintf(name, sizeof name, "epflow-bench-%d", (int)getpid());
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    epf_group *group = NULL;
    bench_require(epf_bootstrap_open_local(name, rank, ranks, 0, &bootstrap));
    if (EPF_IS_GPU(config->backend))
        epf_gpu_put_segments_on_host(link && rank > 0);
    bench_require(epf_group_create(config, &bootstrap, &group));
    epf_bootstrap_close_local(&bootstrap);
    return group;
}

#if EPF_WITH_CUDA
static void write_to_host(const void *range, int stream) {
    bench_require(launch_copy_kernel(*(const copy_range *)range, (copy_range){0},
                                     lasting_stream(EPF_BACKEND_CUDA, stream)));
}

double measure_link_rate(void) {
    epf_backend backend = EPF_BACKEND_CUDA;
    void *from = device_alloc(backend, RATE_BYTES);
    device_fill(backend, from, 0x5a, RATE_BYTES, lasting_stream(backend, 0));
    epf_segment *segment = NULL;
    epf_gpu_put_segments_on_host(true);
    bench_require(epf_segment_create(&epf_gpu_memory, RATE_BYTES, &segment));
    epf_gpu_put_segments_on_host(false);
    bench_require(epf_segment_enable_access(segment));

    copy_range range = {segment->base, from, RATE_BYTES};
    double time = median_lap_us(&(lap_timer){backend, 1, write_to_host, .context = &range}, LAPS);
    epf_segment_release(segment);
    device_free(backend, from);
    return (double)RATE_BYTES / time;
}
#else
double measure_link_rate(void) {
    bench_fail("built without CUDA");
}
#endif

void report_link(uint64_t sent_bytes, double link_rate) {
    report_text("link", "pcie");
    report_number("link_gb_per_s", link_rate * 1e-3);
    report_number("link_floor_us", (double)sent_bytes / link_rate);
}
