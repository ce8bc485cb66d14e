// The network's local work on the CPU: stages are plain loops, around the back end's own routing
// and row code.
#define EPF_STAGE static inline __attribute__((unused))

#include "comm/system.h"
#include "exchange/cpu/rows.h"
#include "exchange/host_staged/stages.h"

#include <stdlib.h>

// A message of about this size is still in a cache when the transport or its reader comes to it.
#define MESSAGE_BYTES (256 << 10)

static epf_turn turn_of(const epf_scene *scene) {
    return (epf_turn){
        .step = scene->step, .world = scene->world, .route = scene->route, .clock = scene->clock};
}

EPF_STAGE void epf_stage_report(const epf_scene *scene, epf_fault_kind kind, int rank) {
    epf_turn turn = turn_of(scene);
    epf_report(&turn, kind, rank, 0, 0);
}

EPF_STAGE int32_t epf_stage_count(int32_t *counter) {
    return (*counter)++;
}

EPF_STAGE uint64_t epf_stage_add(uint64_t *counter, uint64_t amount) {
    *counter += amount;
    return *counter - amount;
}

EPF_STAGE uint64_t epf_stage_load(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

EPF_STAGE void epf_stage_store(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

EPF_STAGE void epf_stage_set(uint32_t *flag) {
    __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
}

static epf_parcel parcel_at(epf_spot spot, bool streamed) {
    return (epf_parcel){spot.row, spot.scales, spot.scale_stride, streamed};
}

static void move_row(const epf_scene *scene, int group, int64_t item, bool streams) {
    const epf_payload *payload = &scene->job->payload;
    epf_move move;
    epf_stage_move(scene, group, item, &move);
    if (!move.count || !payload->wire_bytes)
        return;
    epf_parcel from = move.from_input && payload->quantization
                          ? epf_quantize_token(payload, (int32_t)item, scene->job->scratch)
                          : parcel_at(move.from, false);
    for (int at = 0; at < move.count; at++)
        epf_copy_parcel(payload, parcel_at(move.to[at], streams && move.final >> at & 1), from);
}

static void sum_rows(const epf_scene *scene, int group, int64_t item) {
    const epf_sum *sum = &scene->job->sum;
    epf_total total;
    epf_weighted_row rows[EPF_COUNT_OF(total.rows)];
    epf_stage_total(scene, group, item, &total);
    if (!total.to)
        return;
    if (total.copies) {
        memcpy(total.to, total.rows[0].row, (size_t)sum->row_bytes);
        return;
    }
    for (int at = 0; at < total.count; at++)
        rows[at] = (epf_weighted_row){total.rows[at].row, total.rows[at].weight};
    epf_cpu_row_kernels()->sum(sum->dtype, rows, total.count, total.to, 0, sum->hidden);
}

static epf_status run(const epf_step *step, const epf_job *job, int64_t about, epf_stream stream) {
    (void)about;
    (void)stream;
    epf_scene scene = epf_set_scene(step, job);
    epf_turn turn = turn_of(&scene);
    bool streams = step->kind == EPF_STEP_BULK_DISPATCH && job->stage >= EPF_STAGE_PACK_ROWS &&
                   epf_streams_output(&turn, &job->payload);
    for (int group = 0, groups = epf_stage_groups(&scene); group < groups; group++) {
        epf_items items = epf_stage_items(&scene, group);
        for (int64_t item = items.begin; item < items.end; item++) {
            if (job->stage >= EPF_STAGE_PACK_SUMS)
                sum_rows(&scene, group, item);
            else if (job->stage >= EPF_STAGE_PACK_ROWS)
                move_row(&scene, group, item, streams);
            else
                epf_stage_note(&scene, group, item);
        }
    }
    if (streams)
        epf_end_streaming();
    return EPF_OK;
}

static epf_status choose(const epf_step *step, const epf_routing *routing, epf_stream stream) {
    (void)stream;
    epf_clock clock = epf_clock_advance(epf_state_of(step->world.segment)->clocks[0], step->kind);
    epf_choose(
        &(epf_turn){.step = step, .world = &step->world, .route = &step->route, .clock = clock},
        routing);
    return EPF_OK;
}

static epf_status open_step(const epf_step *step, const epf_routing *routing,
                            const epf_offer *offer, epf_stream stream) {
    (void)stream;
    epf_turn turn;
    bool ready = epf_turn_open(&turn, step);
    for (int nth = 0; ready && nth < step->world.ranks; nth++) {
        int peer = epf_nth_peer(&step->world, nth);
        if (routing)
            epf_post_counts(&turn, peer, routing);
        else
            epf_turn_post(&turn, peer, 0, offer);
    }
    epf_state_of(step->world.segment)->opened = ready && epf_turn_agree(&turn);
    return EPF_OK;
}

static bool has_met(const epf_turn *turn, int source, int64_t round) {
    const uint64_t *flag = epf_round_flag(turn->world, turn->world->segment, 0, source);
    return epf_link_is_far(turn->step, source) ||
           epf_round_reached(epf_link_poll(flag), turn->clock.step, round);
}

static epf_status meet(const epf_step *step, const epf_job *job, epf_stream stream) {
    (void)stream;
    const epf_world *world = &step->world;
    epf_scene scene = epf_set_scene(step, job);
    epf_turn turn = turn_of(&scene);
    if (!scene.live)
        return EPF_OK;
    const int32_t *node = job->map.seated + job->map.first_seats[job->map.node];
    for (int at = 0; at < job->map.node_size; at++)
        epf_link_signal(step, node[at], epf_round_flag(world, world->segment, 0, world->rank),
                        epf_round_word(scene.clock.step, job->round));
    epf_await(&turn, has_met, job->round);
    return EPF_OK;
}

static epf_status reply(const epf_step *step, const epf_job *job, epf_stream stream) {
    (void)stream;
    const epf_world *world = &step->world;
    epf_scene scene = epf_set_scene(step, job);
    epf_turn turn = turn_of(&scene);
    bool fits = scene.live && epf_place(&turn);
    for (int source = 0; scene.live && source < world->ranks; source++) {
        epf_stamp *stamp = (epf_stamp *)epf_labels_to(world, job, source);
        stamp->overflowed = !fits;
        stamp->first_arrival = step->route.source_starts[source];
        memcpy(stamp + 1, epf_counts_of(world, world->segment, scene.clock.step, source),
               (size_t)world->local_experts * sizeof(int32_t));
    }
    return EPF_OK;
}

static epf_status take_labels(const epf_step *step, const epf_job *job, const epf_receipt *receipt,
                              epf_stream stream) {
    (void)stream;
    const int32_t *starts = step->route.source_starts;
    epf_scene scene = epf_set_scene(step, job);
    epf_turn turn = turn_of(&scene);
    for (int source = 0; scene.live && source < step->world.ranks; source++)
        epf_take_labels(&turn, source,
                        epf_labels_from(&step->world, job, source) + job->prefix_bytes,
                        epf_labels_in_round(job, starts[source + 1] - starts[source]), receipt);
    return EPF_OK;
}

static epf_status end_routing(const epf_step *step, const epf_job *job, const epf_receipt *receipt,
                              epf_stream stream) {
    (void)stream;
    epf_scene scene = epf_set_scene(step, job);
    epf_turn turn = turn_of(&scene);
    epf_end_routing(&turn, scene.live, receipt, job->statistics_count);
    return EPF_OK;
}

static epf_status zero_gaps(const epf_step *step, const epf_job *job, epf_stream stream) {
    (void)stream;
    epf_scene scene = epf_set_scene(step, job);
    epf_turn turn = turn_of(&scene);
    if (scene.live)
        epf_zero_gaps(&turn, &job->payload);
    return EPF_OK;
}

static epf_status share(size_t bytes, void **memory) {
    size_t rounded = (size_t)epf_round_up((int64_t)bytes, EPF_LINE);
    *memory = aligned_alloc(EPF_LINE, rounded);
    if (!*memory)
        return epf_system_failure("allocating a group's network");
    memset(*memory, 0, rounded);
    return EPF_OK;
}

static epf_status fetch(void *to, const void *from, size_t bytes, epf_stream stream) {
    (void)stream;
    memcpy(to, from, bytes);
    return EPF_OK;
}

static bool is_capturing(epf_stream stream) {
    (void)stream;
    return false;
}

const epf_network_backend epf_cpu_network = {
    .run = run,
    .choose = choose,
    .open = open_step,
    .meet = meet,
    .reply = reply,
    .take_labels = take_labels,
    .end_routing = end_routing,
    .zero_gaps = zero_gaps,
    .share = share,
    .unshare = free,
    .fetch = fetch,
    .is_capturing = is_capturing,
    .message_bytes = MESSAGE_BYTES,
    .reads_inboxes = true,
};
