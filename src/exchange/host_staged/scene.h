// What a stage sees, and what it gives. One thread works on an item, and items run in any order or
// at once; a stage ends before the next begins, so nothing here needs a fence.
//
// The file that runs stages defines EPF_STAGE, their qualifiers, and the functions declared here.
#ifndef EPF_EXCHANGE_HOST_STAGED_SCENE_H
#define EPF_EXCHANGE_HOST_STAGED_SCENE_H

#include "exchange/host_staged/job.h"

typedef struct epf_scene {
    const epf_step *step;
    const epf_world *world;
    const epf_route *route;
    const epf_job *job;
    const epf_node_map *map;
    epf_state *state;
    epf_clock clock;
    bool broken;
    bool live; // not broken, and in a bulk step that has opened, not failed
} epf_scene;

// A stage's items come in groups: one for each rank or slot, or just one.
typedef struct epf_items {
    int64_t begin, end;
} epf_items;

// A row and its scales.
typedef struct epf_spot {
    char *row, *scales;
    int64_t scale_stride;
} epf_spot;

typedef struct epf_move {
    epf_spot from;
    bool from_input; // so it is quantised, if the payload asks for that
    int32_t count;
    epf_spot to[EPF_MAX_TOPK];
    uint32_t final; // a bit for each place in an output array
} epf_move;

typedef struct epf_addend {
    const char *row;
    float weight;
} epf_addend;

typedef struct epf_total {
    char *to;    // NULL: nothing to do
    bool copies; // its one row, bit for bit
    int32_t count;
    epf_addend rows[EPF_MAX_TOPK + 2];
} epf_total;

EPF_STAGE void epf_stage_report(const epf_scene *scene, epf_fault_kind kind, int rank);
// Atomic. They give the value before.
EPF_STAGE int32_t epf_stage_count(int32_t *counter);
EPF_STAGE uint64_t epf_stage_add(uint64_t *counter, uint64_t amount);
// For words that others use meanwhile: the load acquires, and the others are relaxed.
EPF_STAGE uint64_t epf_stage_load(const uint64_t *word);
EPF_STAGE void epf_stage_store(uint64_t *word, uint64_t value);
EPF_STAGE void epf_stage_set(uint32_t *flag);

EPF_STAGE epf_scene epf_set_scene(const epf_step *step, const epf_job *job) {
    epf_state *state = epf_state_of(step->world.segment);
    bool broken = state->broken != 0;
    bool needs_opening = step->kind >= EPF_STEP_MEASURE && !job->ahead;
    epf_scene scene = {step,
                       &step->world,
                       &step->route,
                       job,
                       &job->map,
                       state,
                       job->ahead ? epf_clock_advance(*job->clock, step->kind) : *job->clock,
                       broken,
                       !broken && (!needs_opening || state->opened)};
    return scene;
}

EPF_STAGE epf_items epf_items_of(int64_t begin, int64_t end) {
    epf_items items = {begin, end};
    return items;
}

// A broken rank's steps must not wait for the transport either.
EPF_STAGE void epf_raise_alarm(const epf_scene *scene) {
    epf_stage_store(&scene->job->alarm->cause, EPF_ALARM_ABORTED);
}

EPF_STAGE void epf_mark_silent(const epf_scene *scene, int rank) {
    scene->world->watch->silent[rank] = 1;
    epf_stage_set(&epf_vigil_of(scene->world, rank)->silent);
}

// A peer that the transport gave up on, or that has failed and sends nothing of worth.
EPF_STAGE void epf_lose(const epf_scene *scene, int rank) {
    epf_mark_silent(scene, rank);
    epf_stage_report(scene, EPF_FAULT_TIMEOUT, rank);
}

EPF_STAGE bool epf_scene_is_routed(const epf_scene *scene) {
    return scene->step->routes ||
           epf_route_is_filled(scene->route, *scene->route->header, scene->state->first_step);
}

EPF_STAGE bool epf_scene_by_arrival(const epf_scene *scene) {
    return scene->step->by_arrival || scene->route->layout == EPF_LAYOUT_BY_TOKEN;
}

EPF_STAGE const epf_choice *epf_scene_choices(const epf_scene *scene, int64_t token) {
    return scene->route->choices + token * scene->route->topk;
}

EPF_STAGE const epf_term *epf_scene_terms(const epf_scene *scene, int64_t arrival) {
    return scene->route->terms + arrival * scene->route->topk;
}

// -1 for a choice that is not sent.
EPF_STAGE int epf_destination(const epf_scene *scene, const epf_choice *choice) {
    return choice->expert >= 0 && choice->expert < scene->world->experts
               ? epf_rank_of(scene->world, choice->expert)
               : -1;
}

EPF_STAGE void epf_write_label(const epf_scene *scene, int64_t token, const epf_choice *lead,
                               int rank, char *place) {
    epf_fill_label(scene->world, epf_scene_choices(scene, token), scene->route->topk,
                   (int32_t)token, lead, rank, (epf_label *)place);
}

// ---- Moves ----

EPF_STAGE epf_spot epf_on_wire(const epf_payload *payload, char *row) {
    epf_spot spot = {row, row + payload->scales_offset, payload->scale_bytes};
    return spot;
}

EPF_STAGE epf_spot epf_in_arrays(const epf_payload *payload, epf_rows rows,
                                 const epf_scales *scales, int32_t row) {
    epf_spot spot = {payload->data_bytes ? epf_row(rows, row) : NULL,
                     scales->data ? epf_scale_row(scales, row) : NULL, scales->column_stride};
    return spot;
}

EPF_STAGE void epf_move_token(const epf_payload *payload, int64_t token, epf_move *move) {
    move->from = epf_in_arrays(payload, payload->input, &payload->input_scales, (int32_t)token);
    move->from_input = true;
}

EPF_STAGE void epf_move_to(epf_move *move, epf_spot spot, bool final) {
    move->final |= (uint32_t) final << move->count;
    move->to[move->count++] = spot;
}

// ---- Sums ----

EPF_STAGE void epf_total_add(epf_total *total, const char *row, float weight) {
    total->rows[total->count].row = row;
    total->rows[total->count++].weight = weight;
}

EPF_STAGE void epf_total_copy(epf_total *total, const char *row) {
    total->copies = true;
    epf_total_add(total, row, 1.0f);
}

// The one row that this rank makes for an arrival, as epf_sum describes it.
EPF_STAGE void epf_total_arrival(const epf_scene *scene, int64_t arrival, epf_total *total) {
    const epf_sum *sum = &scene->job->sum;
    const epf_term *terms = epf_scene_terms(scene, arrival);
    bool by_arrival = epf_scene_by_arrival(scene);
    float weight = 0.0f;
    for (int k = 0; k < scene->route->topk; k++) {
        if (terms[k].row >= 0 && by_arrival)
            weight += terms[k].weight;
        else if (terms[k].row >= 0)
            epf_total_add(total, epf_row(sum->input, terms[k].row),
                          sum->weighted ? terms[k].weight : 1.0f);
    }
    if (by_arrival)
        epf_total_add(total, epf_row(sum->input, arrival), sum->weighted ? weight : 1.0f);
    total->copies = sum->verbatim;
}

// The rows that an arrival can owe its home.
EPF_STAGE int epf_owed_rows(const epf_scene *scene) {
    return scene->job->sum.invariant ? scene->route->topk : 1;
}

// Lists one of them, numbered across arrivals, and gives its place at home; -1 if it is not owed.
EPF_STAGE int epf_total_owed(const epf_scene *scene, int64_t owed, epf_total *total) {
    const epf_sum *sum = &scene->job->sum;
    if (!sum->invariant) {
        epf_total_arrival(scene, owed, total);
        return scene->route->arrivals[owed].ordinal;
    }
    int32_t row = scene->route->terms[owed].row;
    if (row < 0)
        return -1;
    epf_total_copy(total, epf_row(sum->input, row));
    return (int)(owed % scene->route->topk);
}

#endif
