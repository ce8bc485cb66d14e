// The single-block kernels: opening a high-throughput step (exchanging and comparing summaries,
// like DeepEP's notify), measuring, and refusing.
#include "exchange/gpu/ht/open.cuh"
#include "exchange/gpu/launch.h"

EPF_KERNEL open_step(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing,
                     EPF_ARGUMENT epf_zero_copy zero_copy) {
    grid_dependency_wait();
    ht_open(mapped_link<true>{&step}, &step, &routing, &zero_copy, [](epf_step_counter) {});
}

EPF_KERNEL report_sizes(EPF_ARGUMENT epf_step step) {
    const epf_comm *comm = &step.comm;
    uint64_t step_id = counter_cell(&step, step.counter_cell)->step;
    int sources = epf_own_state(comm)->opened ? comm->ranks : 0;
    // The thread after the last expert's sums the tokens.
    for (int expert = threadIdx.x; expert <= comm->local_experts; expert += THREADS) {
        bool tokens = expert == comm->local_experts;
        int64_t total = 0;
        for (int source = 0; source < sources; source++)
            total += tokens ? epf_summary_tokens(epf_summary_of(comm, step_id, source)->flag)
                            : epf_counts_of(comm, step_id, source)[expert];
        *(tokens ? &comm->monitor->measured_tokens : &comm->monitor->measured_counts[expert]) =
            (int32_t)epf_min(total, INT32_MAX);
    }
}

EPF_KERNEL refuse_step(EPF_ARGUMENT epf_step step) {
    const epf_comm *comm = &step.comm;
    uint64_t step_id = begin_refusal(&step);
    if (!step_id)
        return;
    mapped_link<false> link = {&step};
    epf_progress *progress = epf_progress_of(comm, comm->rank);
    FOR_THREADS (rank, comm->ranks) {
        link.signal(rank, &progress->refused, step_id);
        if (step.finished_lag)
            link.signal(rank, &progress->finished, step_id);
    }
}

static const void *const kernels[] = {(const void *)open_step, (const void *)report_sizes,
                                      (const void *)refuse_step};
const epf_kernel_list epf_ht_open_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_open_step(const epf_step *step, const epf_routing *routing,
                              const epf_zero_copy *zero_copy, epf_stream stream) {
    static const epf_routing no_routing = {};
    static const epf_zero_copy no_zero_copy = {};
    const void *arguments[] = {step, routing ? routing : &no_routing,
                               zero_copy ? zero_copy : &no_zero_copy};
    return epf_launch_pdl((const void *)open_step, step, 1,
                          mapped_link<true>::shared_bytes(&step->comm), arguments, stream);
}

epf_status epf_cuda_report_sizes(const epf_step *step, epf_stream stream) {
    const void *arguments[] = {step};
    return epf_launch((const void *)report_sizes, step, 1, 0, arguments, stream);
}

epf_status epf_cuda_measure(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    EPF_TRY(epf_cuda_count_choices(step, routing, stream));
    EPF_TRY(epf_cuda_open_step(step, routing, NULL, stream));
    return epf_cuda_report_sizes(step, stream);
}

epf_status epf_cuda_refuse(const epf_step *step, epf_stream stream) {
    const void *arguments[] = {step};
    return epf_launch((const void *)refuse_step, step, 1, 0, arguments, stream);
}
