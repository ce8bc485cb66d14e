// The stages of a bulk step's rounds. A round of rows takes the same range of every source's
// tokens; a round of labels, the same range of each source's tokens for each rank.
#ifndef EPF_EXCHANGE_HOST_STAGED_ROUND_STAGES_H
#define EPF_EXCHANGE_HOST_STAGED_ROUND_STAGES_H

#include "exchange/host_staged/letter_stages.h"

EPF_STAGE const epf_summary *epf_scene_summary(const epf_scene *scene, int rank) {
    return epf_summary_of(scene->world, scene->world->segment, scene->clock.step, rank);
}

EPF_STAGE int32_t epf_most_tokens_of(const epf_scene *scene) {
    int64_t most = scene->live && !scene->step->routes ? scene->route->header->most_tokens : 0;
    for (int rank = 0; scene->live && scene->step->routes && rank < scene->world->ranks; rank++)
        most = epf_max(most, (int64_t)(epf_scene_summary(scene, rank)->detail & EPF_UNTAGGED));
    return (int32_t)most;
}

EPF_STAGE void epf_judge(const epf_scene *scene) {
    scene->job->verdict->goes_on = scene->live;
    scene->job->verdict->most_tokens = epf_most_tokens_of(scene);
}

EPF_STAGE void epf_count_near(const epf_scene *scene, int rank, int64_t bytes, bool is_dispatched,
                              bool is_read) {
    if (!scene->step->counts_traffic || rank == scene->world->rank)
        return;
    epf_traffic *traffic = &scene->state->traffic;
    epf_stage_add(&traffic->bytes, (uint64_t)bytes);
    epf_stage_add(&traffic->dispatch_rows, is_dispatched);
    epf_stage_add(&traffic->remote_read_bytes, is_read ? (uint64_t)bytes : 0);
}

// ---- Labels. The item after the last token writes the stamps. ----

EPF_STAGE void epf_write_labels(const epf_scene *scene, int64_t token) {
    const epf_world *world = scene->world;
    const epf_job *job = scene->job;
    if (token == scene->route->tokens) {
        for (int rank = 0; rank < world->ranks; rank++)
            if (scene->live || epf_is_far(scene->map, rank))
                ((epf_stamp *)epf_labels_to(world, job, rank))->step =
                    scene->live ? scene->clock.step : 0;
        return;
    }
    const epf_choice *choices = epf_scene_choices(scene, token);
    for (int k = 0; scene->live && k < scene->route->topk; k++) {
        int64_t number = choices[k].position - (int64_t)job->round * job->way.tokens;
        if (!choices[k].leads || number < 0 || number >= job->way.tokens)
            continue;
        int rank = epf_destination(scene, &choices[k]);
        epf_write_label(scene, token, &choices[k], rank,
                        epf_record(job, epf_labels_to(world, job, rank), number));
    }
}

// An item is one of the source's experts; the first also reads the stamp.
EPF_STAGE void epf_read_replies(const epf_scene *scene, int source, int item) {
    const epf_world *world = scene->world;
    const epf_stamp *stamp = (const epf_stamp *)epf_labels_from(world, scene->job, source);
    if (item == 0 && stamp->step != scene->clock.step)
        epf_lose(scene, source);
    if (scene->job->round > 0)
        return;
    int expert = epf_first_expert(world, source) + item;
    if (expert < epf_first_expert(world, source + 1))
        scene->route->remote_rows[expert] = ((const int32_t *)(stamp + 1))[item];
    if (item > 0)
        return;
    scene->route->remote_arrivals[source] = stamp->first_arrival;
    if (!stamp->overflowed)
        return;
    scene->state->opened = false;
    if (!((const epf_stamp *)epf_labels_from(world, scene->job, world->rank))->overflowed)
        epf_stage_report(scene, EPF_FAULT_PEER_CAPACITY, source);
}

// ---- Tickets ----

EPF_STAGE int64_t epf_first_token(const epf_job *job) {
    return (int64_t)job->round * job->way.tokens;
}

EPF_STAGE epf_items epf_own_tokens(const epf_scene *scene, int rounds) {
    int64_t first = epf_first_token(scene->job);
    return epf_items_of(
        first, epf_min(first + (int64_t)rounds * scene->job->way.tokens, scene->route->tokens));
}

EPF_STAGE int32_t *epf_size_of(const epf_job *job, int box, int64_t round) {
    return job->way.sizes + (int64_t)box * EPF_BATCH_ROUNDS + round % EPF_BATCH_ROUNDS;
}

// Each choice's ticket's number in its round, or -1 if it has none. The handle's scratch holds it.
EPF_STAGE int32_t *epf_ticket_numbers(const epf_scene *scene, int64_t token) {
    return scene->route->listed_ids + token * scene->route->topk;
}

EPF_STAGE int epf_node_of_choice(const epf_scene *scene, const epf_choice *choice) {
    int rank = epf_destination(scene, choice);
    return rank < 0 ? -1 : scene->map->node_of[rank];
}

EPF_STAGE void epf_count_tickets(const epf_scene *scene, int64_t token) {
    const epf_job *job = scene->job;
    const epf_choice *choices = epf_scene_choices(scene, token);
    int32_t *numbers = epf_ticket_numbers(scene, token);
    int32_t nodes[EPF_MAX_TOPK];
    for (int k = 0; k < scene->route->topk; k++) {
        nodes[k] = epf_node_of_choice(scene, &choices[k]);
        bool has_ticket = nodes[k] >= 0;
        for (int earlier = 0; !job->sum.invariant && earlier < k; earlier++)
            has_ticket &= nodes[earlier] != nodes[k];
        numbers[k] =
            has_ticket ? epf_stage_count(epf_size_of(job, nodes[k], token / job->way.tokens)) : -1;
    }
}

EPF_STAGE epf_stop epf_stop_of(const epf_scene *scene, const epf_choice *choice, int place) {
    int rank = epf_destination(scene, choice);
    int32_t arrival = scene->route->remote_arrivals[rank] + choice->position;
    epf_stop stop = {(int16_t)rank, (int16_t)place, arrival,
                     epf_scene_by_arrival(scene)
                         ? arrival
                         : scene->route->remote_rows[choice->expert] + choice->index};
    return stop;
}

// The ticket of column `k`, which is the token's first on its node.
EPF_STAGE void epf_write_ticket(const epf_scene *scene, int64_t token, int k, char *place) {
    const epf_choice *choices = epf_scene_choices(scene, token);
    epf_ticket *ticket = (epf_ticket *)place;
    epf_stop *stops = (epf_stop *)(ticket + 1);
    int node = epf_node_of_choice(scene, &choices[k]), count = 0;
    if (scene->job->sum.invariant)
        stops[count++] = epf_stop_of(scene, &choices[k], k);
    for (; !scene->job->sum.invariant && k < scene->route->topk; k++) {
        if (!choices[k].leads || epf_node_of_choice(scene, &choices[k]) != node)
            continue;
        int at = count++;
        for (; at > 0 && stops[at - 1].place > choices[k].ordinal; at--)
            stops[at] = stops[at - 1];
        stops[at] = epf_stop_of(scene, &choices[k], choices[k].ordinal);
    }
    ticket->token = (int32_t)token;
    ticket->stops = count;
}

// A rank is its own relay, so for its own node both ends share one box.

EPF_STAGE char *epf_box_to_relay(const epf_scene *scene, int round, int node) {
    const epf_node_map *map = scene->map;
    return epf_outward_box(&scene->job->way, round,
                           node == map->node ? scene->world->nodes + epf_own_slot(map) : node);
}

EPF_STAGE char *epf_box_from_home(const epf_scene *scene, int round, int slot) {
    return epf_outward_box(&scene->job->way, round, scene->world->nodes + slot);
}

EPF_STAGE char *epf_box_to_home(const epf_scene *scene, int round, int slot) {
    const epf_node_map *map = scene->map;
    return epf_homeward_box(&scene->job->way, round,
                            slot == epf_own_slot(map) ? map->node : scene->world->nodes + slot);
}

EPF_STAGE void epf_write_tickets(const epf_scene *scene, int64_t token) {
    const epf_job *job = scene->job;
    const int32_t *numbers = epf_ticket_numbers(scene, token);
    for (int k = 0; k < scene->route->topk; k++) {
        if (numbers[k] < 0)
            continue;
        int node = epf_node_of_choice(scene, &epf_scene_choices(scene, token)[k]);
        epf_write_ticket(scene, token, k,
                         epf_record(job, epf_box_to_relay(scene, job->round, node), numbers[k]));
    }
}

// An item is a node or a slot.
EPF_STAGE void epf_write_stamp(const epf_scene *scene, int box) {
    const epf_job *job = scene->job;
    int slot = box - scene->world->nodes;
    int round = slot < 0 ? job->outward : job->homeward;
    if (round < 0)
        return;
    epf_stamp *stamp = (epf_stamp *)(slot < 0 ? epf_box_to_relay(scene, round, box)
                                              : epf_box_to_home(scene, round, slot));
    stamp->step = scene->live ? scene->clock.step : 0;
    stamp->records = scene->live && slot < 0 ? *epf_size_of(job, box, round) : 0;
}

EPF_STAGE epf_items epf_ticket_items(const epf_scene *scene, int slot) {
    return epf_items_of(
        0, ((const epf_stamp *)epf_box_from_home(scene, scene->job->round, slot))->records);
}

EPF_STAGE int32_t epf_first_arrival(const epf_route *route, int source, int64_t token) {
    int32_t low = route->source_starts[source], high = route->source_starts[source + 1];
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (route->arrivals[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// The round's arrivals from `source`, with `each` items for one.
EPF_STAGE epf_items epf_round_arrivals(const epf_scene *scene, int source, int64_t each) {
    int64_t first = epf_first_token(scene->job);
    return epf_items_of(epf_first_arrival(scene->route, source, first) * each,
                        epf_first_arrival(scene->route, source, first + scene->job->way.tokens) *
                            each);
}

EPF_STAGE int epf_relay_here(const epf_scene *scene, int source) {
    return epf_relay_of(scene->map, source, scene->map->node);
}

// ---- Dispatch. A node buffer holds [source][token]. ----

EPF_STAGE epf_spot epf_in_node_buffer(const epf_scene *scene, int rank, int source, int64_t token) {
    const epf_job *job = scene->job;
    int64_t slot = (int64_t)source * job->way.tokens + token - epf_first_token(job);
    return epf_on_wire(&job->payload,
                       epf_node_buffer(scene->world, job, rank) + slot * job->payload.wire_bytes);
}

EPF_STAGE epf_spot epf_in_output(const epf_payload *payload, int32_t row) {
    return epf_in_arrays(payload, payload->output, &payload->output_scales, row);
}

EPF_STAGE void epf_move_to_output(const epf_scene *scene, int64_t arrival, epf_move *move) {
    const epf_payload *payload = &scene->job->payload;
    if (epf_scene_by_arrival(scene)) {
        epf_move_to(move, epf_in_output(payload, (int32_t)arrival), true);
        return;
    }
    const epf_term *terms = epf_scene_terms(scene, arrival);
    for (int k = 0; k < scene->route->topk; k++)
        if (terms[k].row >= 0)
            epf_move_to(move, epf_in_output(payload, terms[k].row), true);
}

EPF_STAGE void epf_move_to_stop(const epf_scene *scene, int source, int64_t token, epf_stop stop,
                                epf_move *move) {
    const epf_payload *payload = &scene->job->payload;
    const epf_offer *offer = &epf_scene_summary(scene, stop.rank)->offer;
    epf_count_near(scene, stop.rank,
                   payload->data_bytes + payload->scale_count * payload->scale_bytes,
                   payload->data_bytes > 0, false);
    if (stop.rank == scene->world->rank) {
        epf_move_to_output(scene, stop.arrival, move);
    } else if (offer->rows) {
        char *segment = epf_peer(scene->world, stop.rank);
        epf_rows rows = {segment + offer->rows, offer->row_stride};
        epf_scales scales = epf_offered_scales(offer, segment);
        epf_move_to(move, epf_in_arrays(payload, rows, &scales, stop.row), true);
    } else {
        epf_move_to(move, epf_in_node_buffer(scene, stop.rank, source, token), false);
    }
}

// An own token goes to its ranks on this node, and with a ticket to each of its other nodes.
EPF_STAGE void epf_send_out(const epf_scene *scene, int64_t token, epf_move *move) {
    const epf_job *job = scene->job;
    const epf_choice *choices = epf_scene_choices(scene, token);
    const int32_t *numbers = epf_ticket_numbers(scene, token);
    epf_move_token(&job->payload, token, move);
    for (int k = 0; k < scene->route->topk; k++) {
        int node = choices[k].leads ? epf_node_of_choice(scene, &choices[k]) : -1;
        if (node == scene->map->node) {
            epf_move_to_stop(scene, scene->world->rank, token, epf_stop_of(scene, &choices[k], 0),
                             move);
        } else if (numbers[k] >= 0) {
            char *record = epf_record(job, epf_box_to_relay(scene, job->round, node), numbers[k]);
            epf_write_ticket(scene, token, k, record);
            epf_move_to(move, epf_on_wire(&job->payload, record + job->tag_bytes), false);
        }
    }
}

EPF_STAGE void epf_fan_out(const epf_scene *scene, int slot, int64_t number, epf_move *move) {
    const epf_job *job = scene->job;
    char *record = epf_record(job, epf_box_from_home(scene, job->round, slot), number);
    const epf_ticket *ticket = (const epf_ticket *)record;
    move->from = epf_on_wire(&job->payload, record + job->tag_bytes);
    for (int at = 0; at < ticket->stops; at++)
        epf_move_to_stop(scene, epf_source_in(scene->map, slot), ticket->token,
                         ((const epf_stop *)(ticket + 1))[at], move);
}

EPF_STAGE epf_items epf_take_items(const epf_scene *scene, int source) {
    bool complete = epf_relay_here(scene, source) == scene->world->rank ||
                    (scene->job->payload.offer.rows && epf_scene_by_arrival(scene));
    return complete ? epf_items_of(0, 0) : epf_round_arrivals(scene, source, 1);
}

// With an offer, the relay has written the row of the arrival's first local choice.
EPF_STAGE void epf_take(const epf_scene *scene, int source, int64_t arrival, epf_move *move) {
    epf_move_to_output(scene, arrival, move);
    if (scene->job->payload.offer.rows) {
        move->from = move->to[0];
        move->to[0] = move->to[--move->count];
    } else {
        move->from = epf_in_node_buffer(scene, scene->world->rank, source,
                                        scene->route->arrivals[arrival].token);
    }
}

// The rows that a prepare has promised did not come.
EPF_STAGE void epf_withdraw_counts(const epf_scene *scene, int64_t item) {
    const epf_payload *payload = &scene->job->payload;
    if (payload->expert_counts && item < scene->world->local_experts)
        payload->expert_counts[item] = 0;
    if (payload->source_counts && item < scene->world->ranks)
        payload->source_counts[item] = 0;
}

// ---- Combine. A relay's node buffer holds [slot][token][place]. ----

EPF_STAGE char *epf_at_relay(const epf_scene *scene, int relay, int slot, int64_t token,
                             int place) {
    const epf_job *job = scene->job;
    int64_t nth = (int64_t)slot * job->way.tokens + token - epf_first_token(job);
    return epf_node_buffer(scene->world, job, relay) +
           (nth * job->sum.places + place) * job->sum.wire_bytes;
}

EPF_STAGE epf_items epf_relayed_items(const epf_scene *scene, int home) {
    const epf_sum *sum = &scene->job->sum;
    bool read_in_place =
        sum->verbatim && (sum->offer.rows || epf_relay_here(scene, home) == scene->world->rank);
    return read_in_place ? epf_items_of(0, 0)
                         : epf_round_arrivals(scene, home, epf_owed_rows(scene));
}

EPF_STAGE void epf_sum_for_relay(const epf_scene *scene, int home, int64_t owed, epf_total *total) {
    int place = epf_total_owed(scene, owed, total);
    if (place < 0)
        return;
    int relay = epf_relay_here(scene, home);
    total->to = epf_at_relay(scene, relay, epf_slot_of(scene->map, home),
                             scene->route->arrivals[owed / epf_owed_rows(scene)].token, place);
    epf_count_near(scene, relay, scene->job->sum.row_bytes, false, false);
}

EPF_STAGE const char *epf_row_of_stop(const epf_scene *scene, int slot, int64_t token,
                                      epf_stop stop) {
    const epf_sum *sum = &scene->job->sum;
    const epf_offer *offer = &epf_scene_summary(scene, stop.rank)->offer;
    if (sum->verbatim && stop.rank == scene->world->rank)
        return epf_row(sum->input, stop.row);
    if (!offer->rows)
        return epf_at_relay(scene, scene->world->rank, slot, token, stop.place);
    epf_count_near(scene, stop.rank, sum->row_bytes, false, true);
    return epf_peer(scene->world, stop.rank) + offer->rows + stop.row * offer->row_stride;
}

EPF_STAGE char *epf_homeward_row(const epf_job *job, char *box, int64_t number) {
    return box + job->prefix_bytes + number * job->sum.wire_bytes;
}

EPF_STAGE void epf_sum_node(const epf_scene *scene, int slot, int64_t number, epf_total *total) {
    const epf_job *job = scene->job;
    const epf_ticket *ticket =
        (const epf_ticket *)epf_record(job, epf_box_from_home(scene, job->round, slot), number);
    const epf_stop *stops = (const epf_stop *)(ticket + 1);
    total->to = epf_homeward_row(job, epf_box_to_home(scene, job->round, slot), number);
    // The sum of a node of one is its rank's, which has not been made yet.
    if (scene->map->node_size == 1 && !job->sum.verbatim) {
        epf_total_arrival(scene, stops[0].arrival, total);
        return;
    }
    for (int at = 0; at < ticket->stops; at++)
        epf_total_add(total, epf_row_of_stop(scene, slot, ticket->token, stops[at]), 1.0f);
    total->copies = ticket->stops == 1;
}

EPF_STAGE const char *epf_row_from_node(const epf_scene *scene, int node, int32_t number) {
    const epf_job *job = scene->job;
    return epf_homeward_row(job, epf_homeward_box(&job->way, job->round, node), number);
}

// The nodes' rows, in the order of the nodes.
EPF_STAGE void epf_total_nodes(const epf_scene *scene, int64_t token, epf_total *total) {
    const int32_t *numbers = epf_ticket_numbers(scene, token);
    for (int k = 0; k < scene->route->topk; k++) {
        if (numbers[k] < 0)
            continue;
        int node = epf_node_of_choice(scene, &epf_scene_choices(scene, token)[k]);
        const char *row = epf_row_from_node(scene, node, numbers[k]);
        // Boxes lie in that order too.
        int at = total->count++;
        for (; at > 0 && total->rows[at - 1].row > row; at--)
            total->rows[at] = total->rows[at - 1];
        total->rows[at].row = row;
        total->rows[at].weight = 1.0f;
    }
}

EPF_STAGE void epf_sum_at_home(const epf_scene *scene, int64_t token, epf_total *total) {
    const epf_sum *sum = &scene->job->sum;
    const epf_choice *choices = epf_scene_choices(scene, token);
    const int32_t *numbers = epf_ticket_numbers(scene, token);
    if (!sum->invariant)
        epf_total_nodes(scene, token, total);
    for (int k = 0; k < scene->route->topk; k++) {
        float weight =
            sum->weights ? sum->weights[token * sum->weights_stride + k] : choices[k].weight;
        if (sum->invariant && numbers[k] >= 0)
            epf_total_add(
                total, epf_row_from_node(scene, epf_node_of_choice(scene, &choices[k]), numbers[k]),
                sum->weighted ? weight : 1.0f);
        else if (sum->identity.data && choices[k].expert >= scene->world->experts)
            epf_total_add(total, epf_row(sum->identity, token), weight);
    }
    for (int at = 0; at < 2; at++)
        if (sum->addends[at].data)
            epf_total_add(total, epf_row(sum->addends[at], token), 1.0f);
    total->to = epf_row(sum->output, token);
}

#endif
