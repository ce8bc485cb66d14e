#include "bench/read_rate.h"

#include "bench/bench.h"
#include "bench/laps.h"
#include "device/gpu.h"
#include "support/device.h"

#define LAPS 5
// Far larger than any cache.
#define GPU_BYTES ((size_t)1 << 32)
#define CPU_BYTES ((size_t)1 << 29)
// A core reads faster from several places at once, since prefetching stops at the end of a page.
#define CPU_RUNS 4

typedef struct reading {
    epf_backend backend;
    uint64_t *memory;
    size_t words; // of each stream
} reading;

static void read_share(const void *context, int stream) {
    const reading *self = context;
    uint64_t *own = self->memory + stream * self->words, bits = 0;
    if (EPF_IS_GPU(self->backend)) {
        bench_require(launch_read_kernel(own, GPU_BYTES, lasting_stream(self->backend, 0)));
        return;
    }
    size_t run = self->words / CPU_RUNS;
    for (size_t at = 0; at < run; at++)
        for (int nth = 0; nth < CPU_RUNS; nth++)
            bits |= own[nth * run + at];
    *own = bits;
}

double measure_read_rate(epf_backend backend, int threads) {
    size_t bytes = EPF_IS_GPU(backend) ? GPU_BYTES : CPU_BYTES;
    int streams = EPF_IS_GPU(backend) ? 1 : threads;
    reading self = {backend, device_alloc(backend, bytes), bytes / sizeof(uint64_t) / streams};
    device_fill(backend, self.memory, 0x5a, bytes, lasting_stream(backend, 0));
    double time = median_lap_us(&(lap_timer){backend, streams, read_share, .context = &self}, LAPS);
    device_free(backend, self.memory);
    return (double)bytes / time;
}
