// The exchange's suite on the emulator, with the GPU-initiated kernels between nodes.
#include "delayed_link.h"
#include "exchange/harness.h"

static void strong_signals(int worker) {
    (void)worker;
    use_delayed_link(true);
}

static void weak_signals(int worker) {
    (void)worker;
    use_delayed_link(false);
}

const test_way ways[] = {
    {"strong", EPF_BACKEND_CUDA, .shares_sms = true, .effort = 10, .deadline = 5,
     .open_bootstrap = epf_bootstrap_open_local, .close_bootstrap = epf_bootstrap_close_local,
     .transport = EPF_TRANSPORT_NCCL_GIN, .set_up = strong_signals, .gpu_initiated = true},
    {"weak", EPF_BACKEND_CUDA, .shares_sms = true, .effort = 10, .deadline = 5,
     .open_bootstrap = epf_bootstrap_open_local, .close_bootstrap = epf_bootstrap_close_local,
     .transport = EPF_TRANSPORT_NVSHMEM, .set_up = weak_signals, .low_latency_only = true,
     .gpu_initiated = true},
};

const size_t way_count = EPF_COUNT_OF(ways);
