// The network's local work on a GPU. A thread takes an item of a stage that writes words. In one
// that moves or sums rows, a warp's first lane says what the item is, and the whole warp does it.
#define EPF_STAGE static __device__ __attribute__((unused))

#include "exchange/gpu/pieces.cuh"
#include "exchange/gpu/sums.cuh"
#include "exchange/host_staged/stages.h"

#include <string.h>

constexpr int LOADS = 8;
constexpr int SUM_VECTORS = 4;
// Large enough to hide a round's launches, and small enough for rounds to overlap.
constexpr int64_t MESSAGE_BYTES = 8 << 20;

EPF_STAGE void epf_stage_report(const epf_scene *scene, epf_fault_kind kind, int rank) {
    report_fault(scene->world, scene->clock.step, kind, rank, 0, 0);
}

EPF_STAGE int32_t epf_stage_count(int32_t *counter) {
    return atomicAdd(counter, 1);
}

EPF_STAGE uint64_t epf_stage_add(uint64_t *counter, uint64_t amount) {
    return atomicAdd((unsigned long long *)counter, (unsigned long long)amount);
}

EPF_STAGE uint64_t epf_stage_load(const uint64_t *word) {
    return load_acquire(word);
}

EPF_STAGE void epf_stage_store(uint64_t *word, uint64_t value) {
    store_relaxed(word, value);
}

EPF_STAGE void epf_stage_set(uint32_t *flag) {
    *(volatile uint32_t *)flag = 1;
}

// Workers are dealt to the groups, so that each finds the items of only a few.
template <typename Work>
EPF_DEVICE void for_own_items(const epf_scene *scene, int worker, int workers, Work work) {
    int groups = epf_stage_groups(scene);
    int sharers = max(workers / max(groups, 1), 1);
    FOR_EVERY (share, worker, groups * sharers, workers) {
        epf_items items = epf_stage_items(scene, share % groups);
        FOR_EVERY (item, items.begin + share / groups, items.end, sharers)
            work(share % groups, item);
    }
}

EPF_KERNEL write_words(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job) {
    epf_scene scene = epf_set_scene(&step, &job);
    for_own_items(&scene, grid_thread(), grid_threads(),
                  [&](int group, int64_t item) { epf_stage_note(&scene, group, item); });
}

EPF_COLD void plan_move(const epf_scene *scene, int group, int64_t item, epf_move *move) {
    epf_stage_move(scene, group, item, move);
}

EPF_DEVICE place place_at(epf_spot spot) {
    return {spot.row, spot.scales, spot.scale_stride};
}

template <epf_dtype FORM, bool ALIGNED>
EPF_KERNEL move_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job) {
    __shared__ epf_move moves[WARPS];
    epf_move *move = &moves[warp_id()];
    const epf_payload *payload = &job.payload;
    epf_scene scene = epf_set_scene(&step, &job);
    int parts = parts_of_row<FORM, LOADS>(payload);
    for_own_items(&scene, grid_warp(), grid_warps(), [&](int group, int64_t item) {
        warp_sync();
        if (lane_id() == 0)
            plan_move(&scene, group, item, move);
        warp_sync();
        FOR_EVERY (part, 0, move->count ? parts : 0, 1) {
            auto loaded = load_piece<FORM, ALIGNED, LOADS>(payload, place_at(move->from), part);
            auto encoded = encode_piece<FORM, LOADS>(payload, &loaded, part);
            FOR_EVERY (at, 0, move->count, 1)
                store_piece<FORM, ALIGNED, LOADS>(payload, &encoded, part, place_at(move->to[at]));
        }
    });
}

EPF_COLD void plan_total(const epf_scene *scene, int group, int64_t item, epf_total *total) {
    epf_stage_total(scene, group, item, total);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL sum_rows(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job) {
    __shared__ epf_total totals[WARPS];
    epf_total *plan = &totals[warp_id()];
    int row_bytes = job.sum.row_bytes, parts = parts_of_sum(&job.sum, SUM_VECTORS);
    epf_scene scene = epf_set_scene(&step, &job);
    for_own_items(&scene, grid_warp(), grid_warps(), [&](int group, int64_t item) {
        warp_sync();
        if (lane_id() == 0)
            plan_total(&scene, group, item, plan);
        warp_sync();
        FOR_EVERY (part, 0, plan->to ? parts : 0, 1) {
            int offset = (part * SUM_VECTORS * WARP + lane_id()) * VECTOR;
            part_total<DTYPE, SUM_VECTORS> total;
            // A sum that starts at -0 changes no bit of its one row.
            start_total(&total, plan->copies ? -0.0f : 0.0f);
            FOR_EVERY (at, 0, plan->count, 1) {
                uint4 loaded[SUM_VECTORS];
                load_part<ALIGNED, SUM_VECTORS>(loaded, plan->rows[at].row, offset, row_bytes);
                add_to_total(&total, plan->rows[at].weight, loaded);
            }
            store_total<ALIGNED>(&total, plan->to, offset, row_bytes);
        }
    });
}

// The writes and reads that the flag speaks of belong to kernels that have completed.
EPF_KERNEL meet_node(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job) {
    const epf_world *world = &step.world;
    epf_scene scene = epf_set_scene(&step, &job);
    const int32_t *node = job.map.seated + job.map.first_seats[job.map.node];
    uint64_t number = scene.clock.step;
    if (!scene.live)
        return;
    release_fence();
    FOR_THREADS (at, job.map.node_size)
        store_relaxed(epf_round_flag(world, epf_peer(world, node[at]), 0, world->rank),
                      epf_round_word(number, job.round));
    __syncthreads();
    patience wait = {};
    FOR_THREADS (at, job.map.node_size) {
        const uint64_t *flag = epf_round_flag(world, world->segment, 0, node[at]);
        while (!epf_round_reached(load_acquire(flag), number, job.round))
            if (!keep_waiting(&wait, world, number, node[at]))
                return;
    }
}

// ---- Prepare. Each kernel works the tables out again from the counts. ----

// Every thread calls it. False if the rows do not fit.
EPF_DEVICE bool fill_tables(const epf_scene *scene, arrival_tables tables) {
    bool fits = true;
    if (warp_id() == 0) {
        FOR_LANES (source, scene->world->ranks)
            tables.source_starts[source] =
                epf_arrival_tokens(epf_scene_summary(scene, source)->arrival);
        lengths_to_starts(tables.source_starts, scene->world->ranks);
        fits = place_experts(scene->step, scene->clock.step, tables);
    }
    return __syncthreads_and(fits);
}

EPF_KERNEL write_replies(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job) {
    const epf_world *world = &step.world;
    arrival_tables tables = shared_tables(world);
    epf_scene scene = epf_set_scene(&step, &job);
    if (!scene.live)
        return;
    bool fits = fill_tables(&scene, tables);
    FOR_EVERY (source, warp_id(), world->ranks, WARPS) {
        epf_stamp *stamp = (epf_stamp *)epf_labels_to(world, &job, source);
        FOR_LANES (expert, world->local_experts)
            ((int32_t *)(stamp + 1))[expert] = first_row_from(world, tables, source, expert);
        if (lane_id() == 0) {
            stamp->first_arrival = tables.source_starts[source];
            stamp->overflowed = !fits;
        }
    }
}

EPF_KERNEL record_labels(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job,
                         EPF_ARGUMENT epf_receipt receipt) {
    const epf_world *world = &step.world;
    arrival_tables tables = shared_tables(world);
    epf_scene scene = epf_set_scene(&step, &job);
    int topk = step.route.topk;
    if (!scene.live)
        return;
    fill_tables(&scene, tables);
    int sharers = max(grid_warps() / world->ranks, 1);
    FOR_EVERY (share, grid_warp(), world->ranks * sharers, grid_warps()) {
        int source = share % world->ranks, first = tables.source_starts[source];
        int64_t labels = epf_labels_in_round(&job, tables.source_starts[source + 1] - first);
        char *message = epf_labels_from(world, &job, source);
        FOR_EVERY (term, (int64_t)(share / world->ranks) * WARP + lane_id(), labels * topk,
                   sharers * WARP) {
            const char *record = epf_record(&job, message, term / topk);
            epf_label label = *(const epf_label *)record;
            epf_label_entry entry = load_entry(record, (int)(term % topk));
            int arrival = first + label.position;
            record_term(&step.route, &receipt, arrival, (int)(term % topk), source, label,
                        entry.expert, term_of(&step, tables, source, arrival, entry));
        }
    }
}

EPF_KERNEL record_routing(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job,
                          EPF_ARGUMENT epf_receipt receipt) {
    arrival_tables tables = shared_tables(&step.world);
    epf_scene scene = epf_set_scene(&step, &job);
    uint64_t number = scene.clock.step;
    if (scene.live)
        fill_tables(&scene, tables);
    else if (warp_id() == 0)
        clear_tables(&step);
    __syncthreads();
    if (needs_grid_record(&step.route, &receipt))
        record_in_grid(&step, &receipt, job.statistics_count, scene.live ? number : 0, WARPS);
    if (is_last_block() && warp_id() == 0)
        record_experts(&step, &receipt, tables);
    if (is_last_block() && warp_id() == 1)
        record_sources(&step, &receipt, tables, scene.live, number, epf_most_tokens_of(&scene));
}

template <bool ALIGNED>
EPF_KERNEL clear_gaps(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_job job) {
    if (epf_set_scene(&step, &job).live)
        zero_gaps<ALIGNED>(&step.world, &job.payload, step.route.expert_starts,
                           step.route.expert_counts, WARPS);
}

// ---- The table ----

static const struct {
    const void *moves[4][2], *sums[3][2], *gaps[2];
    const void *words, *meeting, *replies, *labels, *routing;
} kernels = {{EPF_PAYLOAD_FORMS(move_rows)},
             {EPF_FLOAT_FORMS(sum_rows)},
             {(const void *)clear_gaps<false>, (const void *)clear_gaps<true>},
             (const void *)write_words,
             (const void *)meet_node,
             (const void *)write_replies,
             (const void *)record_labels,
             (const void *)record_routing};
const epf_kernel_list epf_network_kernels = {(const void *const *)&kernels,
                                             sizeof kernels / sizeof(const void *)};

static epf_status run(const epf_step *step, const epf_job *job, int64_t items, epf_stream stream) {
    const void *arguments[] = {step, job};
    if (job->stage < EPF_STAGE_PACK_ROWS)
        return epf_launch(kernels.words, step, epf_div_up(items, THREADS), 0, arguments, stream);
    bool reads_input = job->stage == EPF_STAGE_PACK_ROWS || job->stage == EPF_STAGE_SEND_OUT;
    int form = reads_input ? epf_payload_form_index(&job->payload) : epf_form_index(EPF_BYTE);
    const void *kernel = job->stage < EPF_STAGE_PACK_SUMS
                             ? kernels.moves[form][job->payload.aligned]
                             : kernels.sums[epf_form_index(job->sum.dtype)][job->sum.aligned];
    return epf_launch(kernel, step, items, 0, arguments, stream);
}

static epf_status choose(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    return step->kind == EPF_STEP_MEASURE ? epf_cuda_count_choices(step, routing, stream)
                                          : epf_cuda_number_choices(step, routing, stream);
}

static epf_status meet_ranks(const epf_step *step, const epf_job *job, epf_stream stream) {
    const void *arguments[] = {step, job};
    return epf_launch(kernels.meeting, step, 1, 0, arguments, stream);
}

static epf_status launch_with_tables(const void *kernel, int blocks, const epf_step *step,
                                     const epf_job *job, const epf_receipt *receipt,
                                     epf_stream stream) {
    const void *arguments[] = {step, job, receipt};
    return epf_launch(kernel, step, blocks, arrival_tables_bytes(&step->world), arguments, stream);
}

static epf_status reply(const epf_step *step, const epf_job *job, epf_stream stream) {
    return launch_with_tables(kernels.replies, 1, step, job, NULL, stream);
}

static epf_status take_labels(const epf_step *step, const epf_job *job, const epf_receipt *receipt,
                              epf_stream stream) {
    return launch_with_tables(kernels.labels, step->blocks, step, job, receipt, stream);
}

static epf_status end_routing(const epf_step *step, const epf_job *job, const epf_receipt *receipt,
                              epf_stream stream) {
    return launch_with_tables(kernels.routing, step->blocks, step, job, receipt, stream);
}

static epf_status zero_step_gaps(const epf_step *step, const epf_job *job, epf_stream stream) {
    const void *arguments[] = {step, job};
    return has_gaps(step) ? epf_launch(kernels.gaps[job->payload.aligned], step, step->blocks, 0,
                                       arguments, stream)
                          : EPF_OK;
}

// With unified addressing, which every supported GPU has, the device uses the host's address.
static epf_status share(size_t bytes, void **memory) {
    EPF_CUDA_TRY(cudaHostAlloc(memory, bytes, cudaHostAllocMapped));
    memset(*memory, 0, bytes);
    return EPF_OK;
}

static void unshare_memory(void *memory) {
    if (cudaFreeHost(memory) != cudaSuccess)
        (void)cudaGetLastError();
}

static epf_status fetch(void *to, const void *from, size_t bytes, epf_stream stream) {
    return epf_cuda_status(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, (cudaStream_t)stream),
        "fetching the sizes of messages");
}

static bool is_capturing(epf_stream stream) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    return cudaStreamIsCapturing((cudaStream_t)stream, &capture) == cudaSuccess &&
           capture != cudaStreamCaptureStatusNone;
}

const epf_network_backend epf_cuda_network = {
    run,         choose,       epf_cuda_open_step, meet_ranks, reply,
    take_labels, end_routing,  zero_step_gaps,     share,      unshare_memory,
    fetch,       is_capturing, MESSAGE_BYTES};
