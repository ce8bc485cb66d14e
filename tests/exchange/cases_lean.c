// The options of low latency: rows in place, one launch, and FP8 combine. The random cases draw the
// last two as well.
#include "trial.h"

#include "group/group.h"

#include <epflow/recovery.h>
#include <inttypes.h>

static test_shape in_place(test_shape shape) {
    shape.in_place = true;
    shape.sum_dtype = shape.sum_dtype ? shape.sum_dtype : shape.dtype;
    return shape;
}

static test_shape with_results(test_shape shape) {
    shape.results_in_place = shape.unweighted = true;
    shape.layout = EPF_LAYOUT_BY_TOKEN;
    shape.reduction = EPF_REDUCE_AT_EXPERTS;
    shape.fp8_combine = shape.late_weights = false;
    return in_place(shape);
}

static test_trial *small_in_place(test_team *team, bool results) {
    test_shape shape = in_place(plain_shape(8, 4, 256));
    shape.layout = (epf_layout)draw(EPF_LAYOUT_PADDED, EPF_LAYOUT_BY_TOKEN);
    shape = results ? with_results(shape) : shape;
    return trial_new(team, &shape);
}

static void run_experts(const test_trial *trial) {
    trial_verify_in_place(trial);
    if (trial->shape.results_in_place)
        trial_write_in_place(trial);
}

static void run_in_place(test_trial *trial) {
    barrier();
    trial_dispatch(trial);
    run_experts(trial);
    trial_combine(trial);
    trial_backward(trial);
    trial_conclude(trial);
}

static void end_trial(test_trial *trial) {
    trial_conclude(trial);
    trial_free(trial);
}

// A second dispatch by the same routing finds its rows in the other window.
static void random_in_place(void) {
    for (int64_t groups = repetitions(2); groups > 0 && worth_going_on(); groups--) {
        test_team team;
        team_open(&team, draw_config());
        for (int round = 0; round < 5 && worth_going_on(); round++) {
            test_shape shape = in_place(draw_shape(&team, EPF_LOW_LATENCY, 20000));
            bool results = !me.way->transport && one_in(2);
            shape = results ? with_results(shape) : shape;
            test_trial *first = trial_new(&team, &shape);
            run_in_place(first);
            shape.cached = true;
            shape.measures = false;
            draw_rows(&team, &shape);
            shape = results ? with_results(shape) : in_place(shape);
            test_trial *later = trial_new(&team, &shape);
            later->handle = first->handle;
            run_in_place(later);
            trial_free(later);
            trial_free(first);
        }
        team_close(&team);
    }
}

// One graph serves both windows.
static void in_place_graph(void) {
    test_team team;
    team_open(&team, usual_config());
    test_shape shape = in_place(plain_shape(5, 4, 256));
    shape.quantization = EPF_QUANTIZE_FP8;
    shape.fp8_combine = true;
    shape.capacity = ample_capacity(&team, &shape);
    test_trial *trial = trial_new(&team, &shape);
    recording graph = record(trial, 1);
    for (int round = 0; round < 3 && worth_going_on(); round++) {
        trial_redraw(trial);
        barrier();
        replay(&graph);
        trial_verify_in_place(trial);
        trial_conclude(trial);
    }
    forget(&graph);
    trial_free(trial);
    team_close(&team);
}

// Two micro-batches are under way at all times. One rank reads its rows late, while its peers go as
// far as the rules let them.
static void rows_outlast_fast_peers(void) {
    test_team team;
    test_trial *trials[6];
    const int count = EPF_COUNT_OF(trials);
    team_open(&team, usual_config());
    for (int at = 0; at < count; at++)
        trials[at] = small_in_place(&team, !me.way->transport && at % 3 > 0);
    barrier();
    trial_dispatch(trials[0]);
    for (int at = 0; at < count; at++) {
        if (at + 1 < count)
            trial_dispatch_send(trials[at + 1]);
        if (me.rank == at % me.ranks)
            pause_for(2e-3);
        run_experts(trials[at]);
        trial_combine(trials[at]);
        if (at + 1 < count)
            trial_receive(trials[at + 1]);
    }
    for (int at = 0; at < count; at++)
        end_trial(trials[at]);
    team_close(&team);
}

static void overwritten_rows_are_refused(void) {
    test_team team;
    test_trial *trials[3];
    team_open(&team, usual_config());
    for (int at = 0; at < 3; at++)
        trials[at] = small_in_place(&team, false);
    barrier();
    for (int at = 0; at < 3; at++)
        trial_dispatch(trials[at]);
    EXPECT_RETURNS(epf_combine(team.group, &trials[0]->handle, &trials[0]->combine, me.stream),
                   EPF_ERROR_ARGUMENT, "overwritten");
    array_want_anything(trials[0]->output);

    trial_combine_send(trials[1]);
    EXPECT_RETURNS(epf_dispatch(team.group, &trials[0]->handle, &trials[0]->dispatch, me.stream),
                   EPF_ERROR_ARGUMENT, "combine is still open");
    trial_receive(trials[1]);
    trial_verify_in_place(trials[2]);
    trial_combine(trials[2]);
    for (int at = 0; at < 3; at++)
        end_trial(trials[at]);
    team_close(&team);
}

static epf_status combine_with(test_trial *trial, epf_combine_args args) {
    return epf_combine(trial->team->group, &trial->handle, &args, me.stream);
}

static void results_in_place_have_rules(void) {
    test_team team;
    team_open(&team, usual_config());
    test_trial *trial = small_in_place(&team, true), *other = small_in_place(&team, false);
    epf_combine_args args = trial->combine;
    barrier();
    trial_dispatch(trial);
    run_experts(trial);
    if (team.info.transport != EPF_TRANSPORT_PEER_MEMORY) {
        EXPECT_RETURNS(combine_with(trial, args), EPF_ERROR_ARGUMENT, "on one node");
        array_want_anything(trial->output);
    } else {
        args.unweighted = false;
        EXPECT_RETURNS(combine_with(trial, args), EPF_ERROR_ARGUMENT, "unweighted");
        args.unweighted = true, args.input = trial->results->data;
        EXPECT_RETURNS(combine_with(trial, args), EPF_ERROR_ARGUMENT, "input is set");
        trial_combine(trial);
        EXPECT_RETURNS(combine_with(trial, trial->combine), EPF_ERROR_ARGUMENT,
                       "not been combined");
    }
    trial_conclude(trial);

    // A rank that refuses a combine has not waited for its peers' experts.
    trial_dispatch(other);
    EXPECT_OK(epf_prepare(team.group, &trial->handle, &trial->routing, NULL, me.stream));
    args = other->combine;
    args.hidden = 0;
    EXPECT_RETURNS(combine_with(other, args), EPF_ERROR_ARGUMENT, "hidden");
    EXPECT_RETURNS(epf_dispatch(team.group, &other->handle, &other->dispatch, me.stream),
                   EPF_ERROR_ARGUMENT, "combine was refused");
    EXPECT_SETTLED(&team, EPF_OK, NULL);
    trial_free(other);
    trial_free(trial);
    trial = small_in_place(&team, false);
    run_in_place(trial);
    trial_free(trial);
    team_close(&team);
}

static void results_in_place_without_a_masked_rank(void) {
    test_team team;
    team_open(&team, usual_config());
    test_shape shape = with_results(plain_shape(8, 4, 256));
    shape.tokens[2] = 0;
    shape.last_rank_masked = true;
    shape.receipt = RECEIPT_NONE;
    quiesce();
    if (me.rank < 2)
        EXPECT_OK(epf_group_mask(team.group, (const bool[]){false, false, true}));
    barrier();
    for (int round = 0; round < 2 && me.rank < 2; round++) {
        shape.halves = round;
        test_trial *trial = trial_new(&team, &shape);
        trial_dispatch(trial);
        run_experts(trial);
        trial_combine(trial);
        end_trial(trial);
    }
    team_close(&team);
}

// expected_races.txt names this function.
static void options_must_agree(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int in_combine = 0; in_combine < 2 && worth_going_on(); in_combine++) {
        test_shape shape = plain_shape(6, 4, 128);
        shape.sum_dtype = shape.dtype;
        shape.in_place = me.rank == 0 && !in_combine;
        shape.fp8_combine = me.rank == 0 && in_combine;
        test_trial *trial = trial_new(&team, &shape);
        barrier();
        trial_calls(trial);
        EXPECT_SETTLED(&team, EPF_ERROR_MISMATCH, NULL);
        if (!in_combine)
            trial_want_failed_dispatch(trial);
        trial_want_failed_combine(trial);
        trial_verify(trial, ARRAY_INPUT);
        team_reset(&team);
        trial_free(trial);
    }
    team_close(&team);
}

// Every instance of the kernels. With one SM a block lists more scales than it can gather, and with
// one token the halves of one launch have blocks of their own.
static void fp8_combine_in_every_form(void) {
    static const epf_dtype dtypes[] = {EPF_BFLOAT16, EPF_FLOAT16, EPF_FLOAT32};
    test_team team;
    epf_group_config config = usual_config();
    config.hidden = 2304;
    team_open(&team, config);
    for (int at = 0; at < 3 * 4 && worth_going_on(); at++) {
        int form = at / 3;
        test_shape shape = plain_shape(form == 3 ? 1 : form == 1 ? 18 : 9, 8, form ? 2304 : 139);
        shape.dtype = shape.sum_dtype = dtypes[at % 3];
        shape.quantization = EPF_QUANTIZE_FP8;
        shape.layout = form == 1 ? EPF_LAYOUT_PACKED : (epf_layout)draw(0, EPF_LAYOUT_BY_TOKEN);
        shape.reduction = form == 1 ? EPF_REDUCE_INVARIANT : EPF_REDUCE_AT_EXPERTS;
        shape.sms = form == 1;
        shape.one_launch = form >= 2;
        shape.fp8_combine = shape.identity = true;
        shape.addends = (unsigned)draw(0, 3);
        shape.topk_order = one_in(3);
        shape.wild = one_in(2);
        try_shape(&team, &shape);
    }
    team_close(&team);
}

static void fp8_combine_halves_the_bytes(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.hidden = 2048;
    team_open(&team, config);
    team.group->counts_traffic = true;
    test_shape shape = plain_shape(16, 8, 4096);
    shape.fp8_combine = true;
    test_trial *trial = trial_new(&team, &shape);
    int64_t least = trial->reference.link_rows * (4096 + 32 * 4);
    barrier();
    trial_dispatch(trial);
    team_take_traffic(&team);
    trial_combine(trial);
    int64_t bytes = sum_over_ranks((int64_t)team_take_traffic(&team).bytes);
    EXPECT_THAT(bytes >= least && bytes < least + least / 50,
                "combine moved %" PRId64 " bytes, for rows of %" PRId64, bytes, least);
    end_trial(trial);
    team_close(&team);
}

const exchange_case lean_cases[] = {
    EXCHANGE_CASE(random_in_place, LOW_LATENCY, 1, 3, 4),
    EXCHANGE_CASE(in_place_graph, LOW_LATENCY, 3),
    EXCHANGE_CASE(rows_outlast_fast_peers, LOW_LATENCY | WHOLE_CALLS, 3),
    EXCHANGE_CASE(overwritten_rows_are_refused, LOW_LATENCY | WHOLE_CALLS, 2),
    EXCHANGE_CASE(results_in_place_have_rules, LOW_LATENCY | WHOLE_CALLS, 2),
    EXCHANGE_CASE(results_in_place_without_a_masked_rank, LOW_LATENCY | WHOLE_CALLS | PEER_MEMORY,
                  3),
    EXCHANGE_CASE(options_must_agree, LOW_LATENCY | WHOLE_CALLS, 2),
    EXCHANGE_CASE(fp8_combine_in_every_form, LOW_LATENCY, 3),
    EXCHANGE_CASE(fp8_combine_halves_the_bytes, LOW_LATENCY | PEER_MEMORY, 3),
    {0},
};
