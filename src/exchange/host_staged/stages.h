// Every stage's items, and what is done for one.
#ifndef EPF_EXCHANGE_HOST_STAGED_STAGES_H
#define EPF_EXCHANGE_HOST_STAGED_STAGES_H

#include "exchange/host_staged/round_stages.h"

// ---- After each shipment ----

EPF_STAGE bool epf_is_absent(const epf_scene *scene, int rank) {
    const epf_world *world = scene->world;
    return epf_is_far(scene->map, rank)
               ? epf_head_from(scene, rank)->step != scene->clock.step
               : epf_stage_load(epf_attendance(world, world->segment, rank)) < scene->clock.step;
}

// Ranks that never began the step hold up all others, so if there are any, they alone are named.
EPF_STAGE void epf_name_silent(const epf_scene *scene) {
    int named = -1;
    for (int by_absence = scene->job->checks_heads; by_absence >= 0 && named < 0; by_absence--)
        for (int rank = 0; rank < scene->world->ranks; rank++)
            if (by_absence ? epf_is_absent(scene, rank) : scene->job->alarm->silent[rank])
                epf_mark_silent(scene, named = rank);
    epf_stage_report(scene, EPF_FAULT_TIMEOUT, named);
}

EPF_STAGE void epf_check_stamps(const epf_scene *scene) {
    const epf_job *job = scene->job;
    for (int slot = 0; job->outward >= 0 && slot < scene->map->slots; slot++)
        if (((const epf_stamp *)epf_box_from_home(scene, job->outward, slot))->step !=
            scene->clock.step)
            epf_lose(scene, epf_source_in(scene->map, slot));
    for (int node = 0; job->homeward >= 0 && node < scene->world->nodes; node++)
        if (((const epf_stamp *)epf_homeward_box(&job->way, job->homeward, node))->step !=
            scene->clock.step)
            epf_lose(scene, epf_relay_of(scene->map, scene->world->rank, node));
}

// The host knows only the most that a one-sided letter holds; its head tells what went.
EPF_STAGE void epf_count_puts(const epf_scene *scene, epf_traffic *traffic) {
    const epf_job *job = scene->job;
    for (int rank = 0; !scene->broken && rank < scene->world->ranks; rank++) {
        if (!epf_is_far(scene->map, rank))
            continue;
        uint64_t bytes = job->post.out_heads[rank].body_bytes;
        traffic->network_bytes += sizeof(epf_head) + bytes;
        if (job->payload.data_bytes)
            traffic->network_rows += (bytes - job->prefix_bytes) / job->record_bytes;
    }
}

EPF_STAGE void epf_check(const epf_scene *scene) {
    const epf_job *job = scene->job;
    uint64_t cause = epf_stage_load(&job->alarm->cause);
    if (scene->broken)
        epf_raise_alarm(scene);
    else if (cause == EPF_ALARM_ABORTED)
        epf_stage_report(scene, EPF_FAULT_ABORTED, scene->world->rank);
    else if (cause == EPF_ALARM_SILENCE)
        epf_name_silent(scene);
    else if (scene->live)
        epf_check_stamps(scene);
    if (!scene->step->counts_traffic)
        return;
    epf_traffic *traffic = &scene->state->traffic;
    if (job->post.second_set) {
        epf_count_puts(scene, traffic);
        return;
    }
    traffic->network_rows += job->shipped_rows;
    traffic->network_bytes += job->shipped_bytes;
    // A fast send half has counted what it wrote for far ranks.
    if (scene->step->kind >= EPF_STEP_BULK_DISPATCH) {
        traffic->dispatch_rows += job->shipped_rows;
        traffic->bytes += job->shipped_bytes;
    }
}

// ---- The table ----

EPF_STAGE int epf_stage_groups(const epf_scene *scene) {
    switch (scene->job->stage) {
    case EPF_STAGE_WRITE_HEADS:
        return scene->world->ranks;
    case EPF_STAGE_CHECK:
    case EPF_STAGE_JUDGE:
    case EPF_STAGE_WRITE_LABELS:
    case EPF_STAGE_CLEAR_SIZES:
    case EPF_STAGE_STAMP:
        return 1;
    case EPF_STAGE_WITHDRAW:
    case EPF_STAGE_ZERO:
        return !scene->live;
    case EPF_STAGE_COUNT:
    case EPF_STAGE_WRITE_TICKETS:
    case EPF_STAGE_PACK_ROWS:
    case EPF_STAGE_SEND_OUT:
    case EPF_STAGE_SUM_AT_HOME:
        return scene->live;
    case EPF_STAGE_FAN_OUT:
    case EPF_STAGE_SUM_NODE:
        return scene->live ? scene->map->slots : 0;
    default:
        return scene->live ? scene->world->ranks : 0;
    }
}

EPF_STAGE epf_items epf_stage_items(const epf_scene *scene, int group) {
    const epf_job *job = scene->job;
    switch (job->stage) {
    case EPF_STAGE_WRITE_HEADS:
    case EPF_STAGE_READ_HEADS:
        return epf_head_items(scene, group);
    case EPF_STAGE_CHECK:
    case EPF_STAGE_JUDGE:
        return epf_items_of(0, 1);
    case EPF_STAGE_WRITE_LABELS:
        return epf_items_of(0, scene->route->tokens + 1);
    case EPF_STAGE_READ_REPLIES:
        return epf_items_of(0, job->round ? 1 : scene->world->most_local_experts);
    case EPF_STAGE_CLEAR_SIZES:
        return epf_items_of(0, (int64_t)scene->world->nodes * EPF_BATCH_ROUNDS);
    case EPF_STAGE_COUNT:
        return epf_own_tokens(scene, job->rounds);
    case EPF_STAGE_WITHDRAW:
        return epf_items_of(0, epf_max(scene->world->ranks, scene->world->local_experts));
    case EPF_STAGE_STAMP:
        return epf_items_of(0, scene->world->nodes + scene->map->slots);
    case EPF_STAGE_PACK_ROWS:
        return epf_items_of(0, epf_scene_is_routed(scene) ? scene->route->tokens : 0);
    case EPF_STAGE_UNPACK_ROWS:
    case EPF_STAGE_UNPACK_SUMS:
        return epf_record_items(scene, group);
    case EPF_STAGE_FAN_OUT:
        return group == epf_own_slot(scene->map) ? epf_items_of(0, 0)
                                                 : epf_ticket_items(scene, group);
    case EPF_STAGE_TAKE:
        return epf_take_items(scene, group);
    case EPF_STAGE_PACK_SUMS:
        return epf_owed_items(scene, group);
    case EPF_STAGE_SUM_FOR_RELAY:
        return epf_relayed_items(scene, group);
    case EPF_STAGE_SUM_NODE:
        return epf_ticket_items(scene, group);
    case EPF_STAGE_ZERO:
        return epf_items_of(0, scene->route->tokens);
    default:
        return epf_own_tokens(scene, 1);
    }
}

EPF_STAGE void epf_stage_note(const epf_scene *scene, int group, int64_t item) {
    switch (scene->job->stage) {
    case EPF_STAGE_WRITE_HEADS:
        epf_write_heads(scene, group, (int)item);
        break;
    case EPF_STAGE_READ_HEADS:
        epf_read_heads(scene, group, (int)item);
        break;
    case EPF_STAGE_CHECK:
        epf_check(scene);
        break;
    case EPF_STAGE_JUDGE:
        epf_judge(scene);
        break;
    case EPF_STAGE_WRITE_LABELS:
        epf_write_labels(scene, item);
        break;
    case EPF_STAGE_READ_REPLIES:
        epf_read_replies(scene, group, (int)item);
        break;
    case EPF_STAGE_CLEAR_SIZES:
        scene->job->way.sizes[item] = 0;
        break;
    case EPF_STAGE_COUNT:
        epf_count_tickets(scene, item);
        break;
    case EPF_STAGE_STAMP:
        epf_write_stamp(scene, (int)item);
        break;
    case EPF_STAGE_WITHDRAW:
        epf_withdraw_counts(scene, item);
        break;
    default:
        epf_write_tickets(scene, item);
    }
}

EPF_STAGE void epf_stage_move(const epf_scene *scene, int group, int64_t item, epf_move *move) {
    move->from_input = false;
    move->count = 0;
    move->final = 0;
    switch (scene->job->stage) {
    case EPF_STAGE_PACK_ROWS:
        epf_pack_row(scene, item, move);
        break;
    case EPF_STAGE_UNPACK_ROWS:
        epf_unpack_row(scene, group, item, move);
        break;
    case EPF_STAGE_SEND_OUT:
        epf_send_out(scene, item, move);
        break;
    case EPF_STAGE_FAN_OUT:
        epf_fan_out(scene, group, item, move);
        break;
    default:
        epf_take(scene, group, item, move);
    }
}

EPF_STAGE void epf_stage_total(const epf_scene *scene, int group, int64_t item, epf_total *total) {
    total->to = NULL;
    total->copies = false;
    total->count = 0;
    switch (scene->job->stage) {
    case EPF_STAGE_PACK_SUMS:
        epf_pack_sum(scene, group, item, total);
        break;
    case EPF_STAGE_UNPACK_SUMS:
        epf_unpack_sum(scene, group, item, total);
        break;
    case EPF_STAGE_SUM_FOR_RELAY:
        epf_sum_for_relay(scene, group, item, total);
        break;
    case EPF_STAGE_SUM_NODE:
        epf_sum_node(scene, group, item, total);
        break;
    case EPF_STAGE_SUM_AT_HOME:
        epf_sum_at_home(scene, item, total);
        break;
    default:
        total->to = epf_row(scene->job->sum.output, item);
    }
}

#endif
