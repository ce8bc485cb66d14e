// Seeded random groups and shapes, against the reference.
#include "trial.h"

#include "core/dtype.h"
#include "group/group.h"

#include <inttypes.h>

static void random_shapes(void) {
    for (int64_t groups = repetitions(4); groups > 0 && worth_going_on(); groups--) {
        test_team team;
        team_open(&team, draw_config());
        for (int round = 0; round < 10 && worth_going_on(); round++) {
            int64_t elements = one_in(8) ? 1200000 / me.ranks : 30000;
            test_shape shape = draw_shape(&team, me.regime, elements);
            try_shape(&team, &shape);
        }
        team_close(&team);
    }
}

// Every layout with every format and every reduction, so that no pairing is left to chance.
static void every_format(void) {
    static const epf_dtype dtypes[] = {EPF_BFLOAT16, EPF_FLOAT16, EPF_FLOAT32, EPF_BYTE};
    test_team team;
    epf_group_config config = usual_config();
    config.hidden = 1024;
    team_open(&team, config);
    int64_t skip = me.effort < 1 ? 7 : 1;
    for (int64_t at = 0; at < INT64_C(3) * 4 * 4 * 2 && worth_going_on(); at += skip) {
        test_shape shape = plain_shape(9, 4, at / 48 ? 139 : 640);
        int variant = (int)(at / 12 % 4);
        shape.layout = (epf_layout)(at % 3);
        shape.dtype = dtypes[at / 3 % 4];
        shape.sum_dtype = shape.dtype == EPF_BYTE ? EPF_BFLOAT16 : shape.dtype;
        if (shape.dtype != EPF_BYTE) {
            shape.quantization = (epf_quantization)variant;
        } else if (variant) {
            shape.scale_dtype = dtypes[variant];
            shape.scale_count = 5;
        }
        shape.reduction = variant & 1 && shape.layout != EPF_LAYOUT_BY_TOKEN;
        shape.unweighted = variant & 2;
        shape.alignment = 4;
        shape.identity = true;
        shape.wild = one_in(2);
        shape.column_major = one_in(2);
        shape.plain_copies = one_in(2);
        shape.placement = one_in(2) ? PLACE_ARENA : PLACE_ORDINARY;
        try_shape(&team, &shape);
    }
    team_close(&team);
}

// A routing is stored once, and rows of other formats follow it.
static void cached_handles(void) {
    test_team team;
    team_open(&team, usual_config());
    for (int64_t rounds = repetitions(8); rounds > 0 && worth_going_on(); rounds--) {
        test_shape shape = draw_shape(&team, me.regime, 20000);
        test_trial *first = trial_new(&team, &shape);
        trial_run(first);
        shape.cached = true;
        shape.measures = false;
        for (int reuse = 0; reuse < 2; reuse++) {
            draw_rows(&team, &shape);
            test_trial *later = trial_new(&team, &shape);
            later->handle = first->handle;
            trial_run(later);
            trial_free(later);
        }
        trial_free(first);
    }
    team_close(&team);
}

// A token crosses to a rank once, however many of its experts are there; and so does its sum.
static void fewest_link_rows(void) {
    test_team team;
    epf_group_config config = usual_config();
    config.hidden = 2048;
    team_open(&team, config);
    team.group->counts_traffic = true;
    for (int at = 0; at < 9 && worth_going_on(); at++) {
        test_shape shape = plain_shape(16, 8, 4096);
        shape.layout = (epf_layout)(at % 3);
        shape.placement = (row_placement)(at / 3);
        shape.unweighted = one_in(2);
        test_trial *trial = trial_new(&team, &shape);
        int64_t least_rows = trial->reference.link_rows;
        int64_t least_bytes = least_rows * shape.hidden * epf_dtype_bytes(shape.dtype);
        barrier();
        trial_dispatch(trial);
        epf_traffic there = team_take_traffic(&team);
        trial_combine(trial);
        epf_traffic back = team_take_traffic(&team);
        int64_t rows = sum_over_ranks((int64_t)there.dispatch_rows);
        EXPECT_THAT(rows == least_rows, "%" PRId64 " rows crossed, not %" PRId64, rows, least_rows);
        for (int leg = 0; leg < 2; leg++) {
            int64_t bytes = sum_over_ranks((int64_t)(leg ? back : there).bytes);
            EXPECT_THAT(bytes >= least_bytes && bytes < least_bytes + least_bytes / 10,
                        "%s moved %" PRId64 " bytes, for rows of %" PRId64,
                        leg ? "combine" : "dispatch", bytes, least_bytes);
        }
        // GPUs read a token's only row on a rank in place, if that lies in the arena.
        int64_t read = sum_over_ranks((int64_t)back.remote_read_bytes);
        if (shape.layout != EPF_LAYOUT_BY_TOKEN && shape.placement != PLACE_MIXED)
            EXPECT((read > 0) ==
                   (me.way->backend == EPF_BACKEND_CUDA && me.regime == EPF_HIGH_THROUGHPUT &&
                    shape.placement == PLACE_ARENA));
        trial_conclude(trial);
        trial_free(trial);
    }
    team_close(&team);
}

const exchange_case random_cases[] = {
    EXCHANGE_CASE(every_format, EACH_REGIME, 3),
    EXCHANGE_CASE(random_shapes, EACH_REGIME, 1, 2, 3, 4, 5, 8),
    EXCHANGE_CASE(cached_handles, EACH_REGIME, 3),
    EXCHANGE_CASE(fewest_link_rows, EACH_REGIME | PEER_MEMORY, 3),
    {0},
};
