// A trial's life: its arrays, its calls and its verdict.
#include "trial.h"

#include "group/group.h"
#include "support/random.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

int64_t trial_draw(test_trial *trial, int64_t low, int64_t high) {
    return random_between(&trial->form_random, low, high);
}

test_array *trial_dense(test_trial *trial, const char *name, array_role role, epf_dtype dtype,
                        int64_t rows, int64_t columns) {
    array_form form = {name, role, dtype, rows, columns, .padding = 0};
    if (trial->shape.spacing == SPACING_UNALIGNED)
        form.offset = trial_draw(trial, 0, 3);
    return array_add(&trial->arrays, form);
}

test_array *trial_matrix(test_trial *trial, const char *name, array_role role, epf_dtype dtype,
                         int64_t rows, int64_t columns) {
    const test_shape *shape = &trial->shape;
    array_form form = {name, role, dtype, rows, columns, .padding = 0};
    if (shape->spacing != SPACING_DENSE) {
        bool unaligned = shape->spacing == SPACING_UNALIGNED && trial_draw(trial, 0, 2) == 0;
        int64_t unit = unaligned ? 1 : 16 / bytes_of(dtype);
        form.padding = unit * trial_draw(trial, 0, 3);
        form.offset = unit * trial_draw(trial, 0, 3);
    }
    form.in_arena = shape->placement == PLACE_MIXED ? trial_draw(trial, 0, 2) > 0
                                                    : shape->placement == PLACE_ARENA;
    return array_add(&trial->arrays, form);
}

test_array *trial_token_rows(test_trial *trial, const char *name, row_content content, int column,
                             epf_dtype dtype, int64_t columns) {
    test_array *rows = trial_matrix(trial, name, ARRAY_INPUT, dtype, trial->tokens, columns);
    for (int32_t token = 0; token < trial->tokens; token++)
        make_row(&trial->shape, content, (reference_origin){me.rank, token, column}, dtype, columns,
                 array_image(rows, token));
    return rows;
}

test_array *trial_received_rows(test_trial *trial, const char *name, row_content content,
                                epf_dtype dtype) {
    test_array *rows =
        trial_matrix(trial, name, ARRAY_INPUT, dtype, trial->rows, trial->shape.hidden);
    for (int64_t row = 0; row < trial->rows; row++)
        if (trial->origins[row].source >= 0)
            make_row(&trial->shape, content, trial->origins[row], dtype, trial->shape.hidden,
                     array_image(rows, row));
    return rows;
}

const void *row_from_source(void *source, int rank, int64_t row, reference_origin origin,
                            void *scratch) {
    const row_source *from = source;
    (void)row;
    if (from->shape->last_rank_masked && rank == me.ranks - 1)
        return memset(scratch, 0, (size_t)(from->shape->hidden * bytes_of(from->dtype)));
    if (from->content == CONTENT_INPUT)
        origin.column = 0;
    make_row(from->shape, from->content, origin, from->dtype, from->shape->hidden, scratch);
    return scratch;
}

static void stage(test_trial *trial) {
    announce(trial->team, &trial->shape);
    trial->arrays.next = 0;
    trial->form_random =
        sequence_of(trial->shape.form_seed, CONTENT_FORM, (reference_origin){me.rank, 0, 0});
    trial->tokens = tokens_of(&trial->shape, me.rank);
    stage_routing(trial);
    stage_dispatch(trial);
    trial->first_sum_array = trial->arrays.next;
    stage_combine(trial);
    if (trial->shape.backward)
        stage_backward(trial);
    array_set_upload(&trial->arrays, ARRAY_INPUT);
}

test_trial *trial_new(test_team *team, const test_shape *shape) {
    test_trial *trial = reference_alloc(1, sizeof *trial);
    trial->team = team;
    trial->shape = *shape;
    trial->arrays.group = team->group;
    stage(trial);
    return trial;
}

void trial_redraw(test_trial *trial) {
    free_routing(trial);
    trial->shape.seed = trial->shape.row_seed = random_bits(&me.random) >> 32;
    stage(trial);
}

void trial_verify(const test_trial *trial, array_role role) {
    announce(trial->team, &trial->shape);
    array_set_verify(&trial->arrays, role);
}

void trial_free(test_trial *trial) {
    free_routing(trial);
    array_set_free(&trial->arrays);
    free(trial);
}

static void want_anything_in(test_trial *trial, int first, int end) {
    for (test_array *array = trial->arrays.arrays + first; array < trial->arrays.arrays + end;
         array++)
        if (array->form.role != ARRAY_INPUT)
            array_want_anything(array);
}

void trial_want_failed_dispatch(test_trial *trial) {
    want_anything_in(trial, trial->first_receipt_array, trial->first_sum_array);
    array_want_zeros(trial->expert_counts);
    array_want_zeros(trial->source_counts);
}

void trial_want_failed_combine(test_trial *trial) {
    want_anything_in(trial, trial->first_sum_array, trial->arrays.count);
    array_want_zeros(trial->output);
}

// ---- Calls ----

// Without sizes on the host, ranks must be within max_tokens, or else have equally many.
static bool can_be_padded(const test_trial *trial) {
    bool within = true, equal = true;
    for (int rank = 0; rank < me.ranks; rank++) {
        within &= tokens_of(&trial->shape, rank) <= trial->team->config.max_tokens;
        equal &= tokens_of(&trial->shape, rank) == trial->tokens;
    }
    return within || equal;
}

static epf_group *group_for(const test_trial *trial) {
    // In low latency, some ranks may replay a graph while the others call.
    bool calls = trial->shape.regime == EPF_LOW_LATENCY && trial->shape.seed & me.rank & 1;
    trial->team->group->pads_messages = me.way->pads && !calls && can_be_padded(trial);
    trial->team->group->plain_copies = trial->shape.plain_copies;
    return trial->team->group;
}

static void end_half(test_trial *trial, epf_status status) {
    team_note(trial->team, status);
    if (me.way->lockstep)
        barrier();
}

void trial_dispatch_send(test_trial *trial) {
    end_half(trial,
             epf_dispatch_send(group_for(trial), &trial->handle, &trial->dispatch, me.stream));
}

void trial_combine_send(test_trial *trial) {
    end_half(trial, epf_combine_send(group_for(trial), &trial->handle, &trial->combine, me.stream));
}

void trial_receive(test_trial *trial) {
    end_half(trial, epf_receive(group_for(trial), &trial->handle, me.stream));
}

static bool in_halves(const test_trial *trial) {
    return trial->shape.regime == EPF_LOW_LATENCY && (trial->shape.halves || me.way->lockstep);
}

static void measure(test_trial *trial) {
    const reference_exchange *reference = &trial->reference;
    const epf_group_info *info = &trial->team->info;
    epf_handle handle = trial->handle;
    handle.capacity = 0;
    handle.memory = NULL;
    handle.memory_bytes = 0;
    int32_t *counts = reference_alloc(info->local_experts, sizeof *counts);
    epf_sizes sizes = {.size = sizeof sizes, .expert_counts = counts};
    team_note(trial->team,
              epf_measure(group_for(trial), &handle, &trial->routing, &sizes, me.stream));
    const int64_t got[] = {sizes.padded, sizes.packed, sizes.by_token};
    for (int layout = EPF_LAYOUT_PADDED; layout <= EPF_LAYOUT_BY_TOKEN; layout++) {
        int64_t wanted = reference_least_capacity(reference, me.rank, (epf_layout)layout);
        EXPECT_THAT(got[layout] == wanted, "layout %d measures %" PRId64 ", not %" PRId64, layout,
                    got[layout], wanted);
    }
    EXPECT(memcmp(counts, reference->expert_counts + info->first_expert,
                  (size_t)info->local_experts * sizeof *counts) == 0);
    free(counts);
}

void trial_dispatch(test_trial *trial) {
    const test_shape *shape = &trial->shape;
    if (shape->measures)
        measure(trial);
    if (shape->prepares && !shape->cached)
        team_note(trial->team,
                  epf_prepare(group_for(trial), &trial->handle, &trial->routing,
                              shape->receipt == RECEIPT_NONE ? NULL : &trial->receipt, me.stream));
    if (in_halves(trial)) {
        trial_dispatch_send(trial);
        trial_receive(trial);
    } else {
        team_note(trial->team,
                  epf_dispatch(group_for(trial), &trial->handle, &trial->dispatch, me.stream));
    }
}

void trial_combine(test_trial *trial) {
    if (in_halves(trial)) {
        trial_combine_send(trial);
        trial_receive(trial);
    } else {
        team_note(trial->team,
                  epf_combine(group_for(trial), &trial->handle, &trial->combine, me.stream));
    }
    if (trial->shape.returns_weights)
        team_note(trial->team, epf_return_weights(group_for(trial), &trial->handle,
                                                  array_data(trial->row_weights),
                                                  array_data(trial->returned_weights), me.stream));
}

void trial_backward(test_trial *trial) {
    if (!trial->shape.backward)
        return;
    team_note(trial->team, epf_combine_backward(group_for(trial), &trial->handle,
                                                &trial->combine_backward, me.stream));
    team_note(trial->team, epf_dispatch_backward(group_for(trial), &trial->handle,
                                                 &trial->dispatch_backward, me.stream));
}

void trial_calls(test_trial *trial) {
    trial_dispatch(trial);
    trial_combine(trial);
    trial_backward(trial);
}

void trial_conclude(test_trial *trial) {
    announce(trial->team, &trial->shape);
    EXPECT_SETTLED(trial->team, trial->drops_ids ? EPF_ERROR_EXPERT_ID : EPF_OK, NULL);
    trial_verify(trial, ARRAY_INPUT);
}

void trial_run(test_trial *trial) {
    barrier();
    trial_calls(trial);
    trial_conclude(trial);
}

void try_shape(test_team *team, const test_shape *shape) {
    test_trial *trial = trial_new(team, shape);
    trial_run(trial);
    trial_free(trial);
}
