// `epflow-bench layer`.
#include "command.h"

#include "core/common.h"

#include <math.h>
#include <string.h>

#define SHAPE                                                                                      \
    "--json --hidden 256 --intermediate 128 --experts 10 --topk 3 --sets 2 --milliseconds 1 "

static void every_format_and_mode(void) {
    static const char *const forms[] = {
        SHAPE "--tokens 1,300", SHAPE "--tokens 1,300 --weights fp8 --ranks 3",
        SHAPE "--tokens 1,9 --weights mxfp4 --ranks 2 --mode ht --reduce invariant"};
    for (size_t form = 0; form < EPF_COUNT_OF(forms); form++) {
        bench_run run = run_bench("layer", forms[form]);
        CHECK_THAT(run.status == 0 && run.lines == 2, "%s gave: %s", forms[form],
                   run.line[run.lines - 1]);
        for (int at = 0; at < run.lines; at++) {
            const char *object = run.line[at];
            CHECK_THAT(strstr(object, "\"checked\": true") && field(object, "layer_us") > 0 &&
                           field(object, "experts_us") > 0 && field(object, "floor_us") > 0,
                       "%s gave: %s", forms[form], object);
        }
        CHECK(field(run.line[0], "touched_experts") <= 3 * field(run.line[0], "ranks"));
    }
}

static bench_run run_layer(int results, const char *arguments) {
    bench_run run = run_bench("layer", arguments);
    CHECK_THAT(run.status == 0 && run.lines == results, "%s gave: %s", arguments,
               run.line[run.lines - 1]);
    for (int at = 0; at < results; at++)
        CHECK_THAT(strstr(run.line[at], "\"checked\": true") && field(run.line[at], "layer_us") > 0,
                   "%s gave: %s", arguments, run.line[at]);
    return run;
}

static void replay_in_every_format(void) {
    static const char *const forms[] = {
        SHAPE "--way replay --tokens 1,130 --ranks 3",
        SHAPE "--way replay --tokens 1,130 --ranks 8 --weights fp8",
        SHAPE "--way replay --tokens 1,300 --ranks 2 --weights mxfp4 --mode ll --reduce invariant",
        SHAPE "--way replay --tokens 1,9 --ranks 1"};
    for (size_t form = 0; form < EPF_COUNT_OF(forms); form++) {
        bench_run run = run_layer(2, forms[form]);
        CHECK(strstr(run.line[1], "\"timed\": \"rank 0, peers' rows and flags in place\""));
        CHECK(field(run.line[1], "rewind_us") > 0 && field(run.line[1], "experts_us") > 0);
        CHECK(field(run.line[1], "touched_experts") ==
              epf_run_start(10, (int)field(run.line[1], "ranks"), 1));
    }
}

// Invariant outputs have the same bits however the ranks run, and so the same error.
static void replay_gives_the_output_of_concurrent_ranks(void) {
#define INVARIANT SHAPE "--tokens 20 --ranks 3 --weights fp8 --reduce invariant "
    double error = field(run_layer(1, INVARIANT "--way concurrent").line[0], "error");
    CHECK(error > 0 && field(run_layer(1, INVARIANT "--way replay").line[0], "error") == error);
}

// Every token chooses all experts, so rank 0 sends each of 3 peers 100 FP8 rows and 100 BF16 sums.
#define ALL_EXPERTS SHAPE "--ranks 4 --experts 8 --topk 8 --tokens 100 --weights fp8 "

static void check_figures_of_rank_0(const char *object) {
    double row_bytes = 3 * 100 * (256 + 2 * 4 + 256 * 2), metadata_bytes = 3 * 100 * (12 + 8 * 12);
    double flag_bytes = field(object, "sent_bytes") - row_bytes - metadata_bytes;
    CHECK_THAT(flag_bytes > 0 && flag_bytes < 3 * 256 * 8, "%s", object);
    CHECK(field(object, "touched_experts") == 2);
    double reading = 2 * 3 * (256 * 128 + 2 * 4) / (field(object, "read_gb_per_s") * 1e3);
    double products = test_backend == EPF_BACKEND_CUDA ? 800.0 * 6 * 256 * 128 / 1261e6 : 0;
    CHECK(fabs(field(object, "floor_us") / fmax(reading, products) - 1) < 0.01);
}

static void replay_reports_rank_0(void) {
    check_figures_of_rank_0(run_layer(1, ALL_EXPERTS "--way replay").line[0]);
}

static void check_layer_refusal(const char *words, const char *arguments) {
    bench_run run = run_bench("layer", arguments);
    CHECK_THAT(run.status == 1 && strstr(run.line[0], words), "%s gave: %s", arguments,
               run.line[0]);
}

static void link_on_a_gpu_only(void) {
    if (test_backend != EPF_BACKEND_CUDA) {
        check_layer_refusal("--link pcie needs --backend cuda", ALL_EXPERTS "--link pcie");
        return;
    }
    const char *object = run_layer(1, ALL_EXPERTS "--link pcie").line[0];
    check_figures_of_rank_0(object);
    check_link(object, "layer_us");
}

static void refuses_bad_options(void) {
    check_layer_refusal("multiples of 128", SHAPE "--weights fp8 --hidden 200");
    check_layer_refusal("--topk is 11", SHAPE "--topk 11");
    check_layer_refusal("at least 1", SHAPE "--tokens 4,0");
    check_layer_refusal("--way replay needs --mode ll", SHAPE "--way replay --tokens 1,300");
    // These are refused before a GPU is asked for.
    check_layer_refusal("--ranks 2 or more", SHAPE "--backend cuda --link pcie");
    check_layer_refusal("--link pcie needs --mode ll",
                        ALL_EXPERTS "--backend cuda --link pcie --mode ht");
    check_layer_refusal("needs --way replay",
                        ALL_EXPERTS "--backend cuda --link pcie --way concurrent");
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(every_format_and_mode),
        CASE(replay_in_every_format),
        CASE(replay_gives_the_output_of_concurrent_ranks),
        CASE(replay_reports_rank_0),
        CASE(link_on_a_gpu_only),
        CASE(refuses_bad_options),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
