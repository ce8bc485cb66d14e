// The stages that write letters and read them. Reading puts into this rank's segment just what a
// peer that shared memory would have, so the back end's own code does the rest of the step.
#ifndef EPF_EXCHANGE_HOST_STAGED_LETTER_STAGES_H
#define EPF_EXCHANGE_HOST_STAGED_LETTER_STAGES_H

#include "exchange/host_staged/scene.h"

EPF_STAGE char *epf_outbox(const epf_scene *scene, int rank) {
    return scene->job->post.outboxes + rank * scene->job->post.box_bytes;
}

EPF_STAGE int64_t epf_incoming_set(const epf_scene *scene) {
    return (int64_t)(scene->clock.step & 1) * scene->job->post.second_set;
}

EPF_STAGE char *epf_inbox(const epf_scene *scene, int source) {
    const epf_post *post = &scene->job->post;
    return post->inboxes + epf_incoming_set(scene) + source * post->box_bytes;
}

EPF_STAGE const epf_head *epf_head_from(const epf_scene *scene, int source) {
    return (const epf_head *)((char *)scene->job->post.in_heads + epf_incoming_set(scene)) + source;
}

// Whether the source's body has come, and has this step's form.
EPF_STAGE bool epf_has_body(const epf_scene *scene, int source) {
    const epf_head *head = epf_head_from(scene, source);
    return head->step == scene->clock.step && !head->refused &&
           head->signature == epf_signature(scene->step->signature, scene->clock);
}

// ---- Heads. An item is a line of counts and one of statistics; the first is the head too. ----

#define EPF_LINE_WORDS (EPF_LINE / 4)

// The latest step that a rank of this node has begun. It guards no data: it only tells, after a
// time-out, whether a silent far rank was merely waiting for that one. Rounds use channel 0 alone.
EPF_STAGE uint64_t *epf_attendance(const epf_world *world, char *segment, int rank) {
    return epf_round_flag(world, segment, 1, rank);
}

EPF_STAGE epf_items epf_head_items(const epf_scene *scene, int rank) {
    int words = scene->step->routes
                    ? (int)epf_max(scene->world->most_local_experts, scene->job->statistics_count)
                    : 1;
    return epf_items_of(0, epf_is_far(scene->map, rank)
                               ? epf_div_up(words, EPF_LINE_WORDS)
                               : scene->job->stage == EPF_STAGE_WRITE_HEADS);
}

// The item's share of `count` words. A NULL `from` stands for zeros.
EPF_STAGE void epf_copy_line(int32_t *to, const int32_t *from, int item, int count) {
    for (int at = item * EPF_LINE_WORDS; at < (item + 1) * EPF_LINE_WORDS && at < count; at++)
        to[at] = from ? from[at] : 0;
}

EPF_STAGE uint64_t epf_own_detail(const epf_scene *scene) {
    if (scene->step->routes)
        return (uint64_t)scene->route->tokens;
    return epf_scene_is_routed(scene) ? epf_handle_detail(scene->route->header->step)
                                      : EPF_NO_ROUTING;
}

EPF_STAGE void epf_write_head(const epf_scene *scene, int rank, const int32_t *tallies) {
    const epf_job *job = scene->job;
    epf_head *head = &job->post.out_heads[rank];
    // A put that was given up may still be reading the head. It must find it whole, or void.
    if (scene->broken && job->post.second_set) {
        head->step = 0;
        return;
    }
    bool speaks = !scene->broken && !job->refuses;
    bool fast = scene->step->kind == EPF_STEP_FAST_DISPATCH;
    int32_t tokens = 0;
    if (speaks && fast && epf_scene_is_routed(scene))
        tokens = scene->route->send_counts[rank];
    else if (speaks && scene->step->routes)
        tokens = tallies[scene->world->experts + rank];
    head->step = scene->broken ? 0 : scene->clock.step;
    head->signature = epf_signature(scene->step->signature, scene->clock);
    head->detail = speaks ? epf_own_detail(scene) : 0;
    head->body_bytes = (uint64_t)job->prefix_bytes + (uint64_t)tokens * (uint64_t)job->record_bytes;
    head->padded_bytes = job->padded_bytes;
    head->tokens = scene->step->routes ? tokens : 0;
    head->refused = job->refuses;
}

EPF_STAGE void epf_write_heads(const epf_scene *scene, int rank, int item) {
    const epf_world *world = scene->world;
    const int32_t *tallies = (const int32_t *)(world->segment + world->at.tallies);
    if (!epf_is_far(scene->map, rank)) {
        epf_stage_store(epf_attendance(world, epf_peer(world, rank), world->rank),
                        scene->clock.step);
        return;
    }
    if (item == 0)
        epf_write_head(scene, rank, tallies);
    if (item == 0 && scene->broken)
        epf_raise_alarm(scene);
    if (!scene->step->routes || scene->broken)
        return;
    int32_t *prefix = (int32_t *)epf_outbox(scene, rank);
    int first = epf_first_expert(world, rank);
    // A fast step's choices are counted as its rows are packed.
    epf_copy_line(prefix, scene->step->kind == EPF_STEP_FAST_DISPATCH ? NULL : tallies + first,
                  item, epf_first_expert(world, rank + 1) - first);
    epf_copy_line(prefix + world->most_local_experts, scene->job->statistics, item,
                  scene->job->statistics_count);
}

EPF_STAGE void epf_read_head(const epf_scene *scene, int source) {
    const epf_world *world = scene->world;
    const epf_head *head = epf_head_from(scene, source);
    uint64_t number = scene->clock.step;
    // A padded body went to a rank that will not receive it, so the two are out of step for good.
    bool stranded = head->refused && scene->job->padded_bytes;
    if (head->step != number || stranded) {
        epf_lose(scene, source);
    } else if (head->refused) {
        epf_progress_of(world, world->segment, source)->refused = number;
    } else {
        epf_summary *summary = epf_summary_of(world, world->segment, number, source);
        summary->signature = epf_tagged(number, head->signature);
        summary->detail = epf_tagged(number, head->detail);
        summary->arrival = epf_arrival_word(number, head->tokens);
    }
}

EPF_STAGE void epf_read_heads(const epf_scene *scene, int source, int item) {
    const epf_world *world = scene->world;
    if (item == 0)
        epf_read_head(scene, source);
    if (!scene->step->routes || !epf_has_body(scene, source))
        return;
    const int32_t *prefix = (const int32_t *)epf_inbox(scene, source);
    epf_copy_line(epf_counts_of(world, world->segment, scene->clock.step, source), prefix, item,
                  world->local_experts);
    epf_copy_line(epf_statistics_of(world, world->segment, scene->clock.step, source),
                  prefix + world->most_local_experts, item, scene->job->statistics_count);
}

// ---- Records ----

EPF_STAGE char *epf_record(const epf_job *job, char *message, int64_t number) {
    return message + job->prefix_bytes + number * job->record_bytes;
}

EPF_STAGE epf_items epf_record_items(const epf_scene *scene, int source) {
    const epf_job *job = scene->job;
    if (!epf_is_far(scene->map, source) || !epf_has_body(scene, source))
        return epf_items_of(0, 0);
    int64_t bytes = (int64_t)epf_head_from(scene, source)->body_bytes - job->prefix_bytes;
    return epf_items_of(0, bytes / job->record_bytes);
}

EPF_STAGE void epf_pack_row(const epf_scene *scene, int64_t token, epf_move *move) {
    const epf_job *job = scene->job;
    const epf_choice *choices = epf_scene_choices(scene, token);
    epf_move_token(&job->payload, token, move);
    for (int k = 0; k < scene->route->topk; k++) {
        int rank = epf_destination(scene, &choices[k]);
        if (rank < 0 || !epf_is_far(scene->map, rank))
            continue;
        char *box = epf_outbox(scene, rank);
        if (scene->step->routes)
            epf_stage_count((int32_t *)box + choices[k].expert -
                            epf_first_expert(scene->world, rank));
        if (!choices[k].leads)
            continue;
        char *record = epf_record(job, box, choices[k].position);
        if (scene->step->routes)
            epf_write_label(scene, token, &choices[k], rank, record);
        epf_move_to(move, epf_on_wire(&job->payload, record + job->tag_bytes), false);
    }
}

EPF_STAGE void epf_unpack_row(const epf_scene *scene, int source, int64_t position,
                              epf_move *move) {
    const epf_world *world = scene->world;
    const epf_job *job = scene->job;
    int parity = epf_clock_parity(scene->clock);
    int64_t slot = (int64_t)source * world->max_tokens + position;
    int64_t label_bytes = epf_label_bytes(scene->route->topk);
    char *record = epf_record(job, epf_inbox(scene, source), position);
    char *label = world->segment + epf_labels_offset(world, parity) + slot * label_bytes;
    for (int64_t word = 0; scene->step->routes && word < label_bytes / 4; word++)
        ((int32_t *)label)[word] = ((const int32_t *)record)[word];
    uint64_t *flags = (uint64_t *)(world->segment + world->at.dispatch_flags);
    int32_t first_place = parity * epf_dispatch_places(world);
    flags[first_place + slot] = scene->clock.step;
    if (job->leaves_rows)
        return;
    char *rows = world->segment + epf_dispatch_rows_offset(world, parity);
    move->from = epf_on_wire(&job->payload, record + job->tag_bytes);
    epf_move_to(move, epf_on_wire(&job->payload, rows + slot * job->payload.wire_bytes), false);
}

EPF_STAGE epf_items epf_owed_items(const epf_scene *scene, int home) {
    if (!epf_is_far(scene->map, home) || !epf_scene_is_routed(scene))
        return epf_items_of(0, 0);
    const int32_t *starts = scene->route->source_starts;
    int64_t rows = epf_owed_rows(scene);
    return epf_items_of(starts[home] * rows, starts[home + 1] * rows);
}

// Records stand in any order, since each says where it belongs.
EPF_STAGE void epf_pack_sum(const epf_scene *scene, int home, int64_t owed, epf_total *total) {
    const epf_job *job = scene->job;
    int place = epf_total_owed(scene, owed, total);
    if (place < 0)
        return;
    const epf_arrival *arrival = &scene->route->arrivals[owed / epf_owed_rows(scene)];
    char *record = epf_outbox(scene, home) + epf_stage_add(&job->post.out_heads[home].body_bytes,
                                                           (uint64_t)job->record_bytes);
    epf_tag tag = {arrival->token, place, arrival->ordinal};
    *(epf_tag *)record = tag;
    total->to = record + job->tag_bytes;
}

EPF_STAGE void epf_unpack_sum(const epf_scene *scene, int source, int64_t number,
                              epf_total *total) {
    const epf_world *world = scene->world;
    const epf_job *job = scene->job;
    int parity = epf_clock_parity(scene->clock);
    char *record = epf_record(job, epf_inbox(scene, source), number);
    epf_tag tag = *(const epf_tag *)record;
    uint64_t *flags = (uint64_t *)(world->segment + world->at.combine_flags);
    int32_t first_place = parity * epf_combine_places(world);
    flags[first_place + (int64_t)tag.token * world->rows_per_token + tag.ordinal] =
        scene->clock.step;
    epf_total_copy(total, record + job->tag_bytes);
    total->to = world->segment + epf_combine_rows_offset(world, parity) +
                ((int64_t)tag.token * job->sum.places + tag.place) * job->sum.wire_bytes;
}

#endif
