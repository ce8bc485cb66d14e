// The ways to run ranks. A new transport is one more entry, with its own `open_bootstrap` and
// `configure`.
#include "harness.h"

#include "support/loopback.h"

#include <stdio.h>
#include <stdlib.h>

#define LOCAL_BOOTSTRAP                                                                            \
    .open_bootstrap = epf_bootstrap_open_local, .close_bootstrap = epf_bootstrap_close_local

// Padded messages are sent unasked, so a refusal or a disagreement costs a deadline and a reset.
#define DISAGREEMENTS                                                                              \
    " bad_arguments regime_left_out calls_out_of_order one_rank_refuses ranks_disagree "           \
    "overwritten_rows_are_refused results_in_place_have_rules options_must_agree "

static void cpu_loopback(int worker) {
    (void)worker;
    use_loopback(EPF_BACKEND_CPU);
}

static void cuda_loopback(int worker) {
    (void)worker;
    use_loopback(EPF_BACKEND_CUDA);
}

static void own_nccl_host(int worker) {
    skip_without(EPF_TRANSPORT_NCCL);
    claim_nccl_host(worker);
}

static void gin_on_own_host(int worker) {
    skip_without(EPF_TRANSPORT_NCCL_GIN);
    claim_nccl_host(worker);
    use_test_rma_plugin();
}

// The workers share a GPU, so NVSHMEM's puts become copies, and it needs no network card.
static void local_nvshmem(int worker) {
    (void)worker;
    skip_without(EPF_TRANSPORT_NVSHMEM);
    setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 1);
    setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 1);
    setenv("NVSHMEM_DISABLE_NCCL", "1", 1);
}

const test_way ways[] = {
    {"threads", EPF_BACKEND_CPU, .effort = 100, .deadline = 20, LOCAL_BOOTSTRAP},
    {"lockstep", EPF_BACKEND_CPU, .lockstep = true, .effort = 20, .deadline = 20, LOCAL_BOOTSTRAP},
    {"processes", EPF_BACKEND_CPU, .processes = 4, .effort = 30, .deadline = 20, LOCAL_BOOTSTRAP},
    {"loopback", EPF_BACKEND_CPU, .effort = 50, .deadline = 20, LOCAL_BOOTSTRAP,
     .transport = EPF_TRANSPORT_MPI, .set_up = cpu_loopback},
    {"padded", EPF_BACKEND_CPU, .effort = 20, .deadline = 20, LOCAL_BOOTSTRAP,
     .transport = EPF_TRANSPORT_MPI, .set_up = cpu_loopback, .pads = true,
     .leaves_out = DISAGREEMENTS},

    {"lockstep", EPF_BACKEND_CUDA, .lockstep = true, .effort = 100, .deadline = 1, LOCAL_BOOTSTRAP},
    {"concurrent", EPF_BACKEND_CUDA, .shares_sms = true, .effort = 100, .deadline = 1,
     LOCAL_BOOTSTRAP},
    // Processes take turns on a GPU, so every wait costs a time slice of milliseconds.
    {"processes", EPF_BACKEND_CUDA, .processes = 3, .shares_sms = true, .effort = 10, .deadline = 3,
     LOCAL_BOOTSTRAP},
    // The loopback copies on the host, which a graph cannot hold.
    {"loopback", EPF_BACKEND_CUDA, .shares_sms = true, .effort = 20, .deadline = 1, LOCAL_BOOTSTRAP,
     .transport = EPF_TRANSPORT_NCCL, .set_up = cuda_loopback,
     .leaves_out = " graph_replay one_deadline_for_all_layers in_place_graph "},
    {"nccl", EPF_BACKEND_CUDA, .processes = 4, .shares_sms = true, .effort = 5, .deadline = 5,
     LOCAL_BOOTSTRAP, .transport = EPF_TRANSPORT_NCCL, .set_up = own_nccl_host},
    {"nccl_gin", EPF_BACKEND_CUDA, .processes = 4, .shares_sms = true, .effort = 5, .deadline = 5,
     LOCAL_BOOTSTRAP, .transport = EPF_TRANSPORT_NCCL_GIN, .set_up = gin_on_own_host,
     .gpu_initiated = true},
    {"nccl_gin_threads", EPF_BACKEND_CUDA, .shares_sms = true, .effort = 10, .deadline = 5,
     LOCAL_BOOTSTRAP, .transport = EPF_TRANSPORT_NCCL_GIN, .set_up = gin_on_own_host,
     .gpu_initiated = true},
    {"nvshmem", EPF_BACKEND_CUDA, .processes = 4, .shares_sms = true, .effort = 5, .deadline = 5,
     LOCAL_BOOTSTRAP, .transport = EPF_TRANSPORT_NVSHMEM, .set_up = local_nvshmem,
     .low_latency_only = true, .gpu_initiated = true, .keeps_peers = true},
};

const size_t way_count = EPF_COUNT_OF(ways);
