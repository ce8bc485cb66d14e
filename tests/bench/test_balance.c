// `epflow-bench balance`, and through it the solvers' targets on recorded loads.
#include "command.h"

#include "core/common.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define TINY_LAYER "--timed-steps 1 --hidden 32 --intermediate 32 --weights bf16"
#define RECORDED "loads/deepseek-v3_%s.json"

__attribute__((format(printf, 1, 2))) static const char *balance(const char *format, ...) {
    char arguments[2048] = "--json ";
    size_t used = strlen(arguments);
    va_list values;
    va_start(values, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized)
    vsnprintf(arguments + used, sizeof arguments - used, format, values);
    va_end(values);
    bench_run run = run_bench("balance", arguments);
    CHECK_THAT(run.status == 0 && run.lines == 1 && strstr(run.line[0], "\"checked\": true"),
               "%s gave: %s", arguments, run.line[run.lines - 1]);
    return run.line[0];
}

static void check_at_most(const char *object, const char *name, double factor, const char *other) {
    CHECK_THAT(field(object, name) <= factor * (other ? field(object, other) : 1),
               "%s is above %g x %s: %s", name, factor, other ? other : "1", object);
}

static void check_decode(const char *object) {
    check_at_most(object, "optimal_experts", 1, "busiest_experts");
    check_at_most(object, "busiest_experts", 1.02, "optimal_experts");
    check_at_most(object, "fixed_experts", 1.05, "searched_fixed_experts");
    check_at_most(object, "fixed_worse_plans", 0, NULL);
    check_at_most(object, "fixed_experts", 1, "round_robin_experts");
}

static void check_prefill(const char *object) {
    check_at_most(object, "optimal_split_imbalance", 1, "split_imbalance");
    check_at_most(object, "split_imbalance", 1.01, "optimal_split_imbalance");
    check_at_most(object, "imbalance", 1.02, NULL);
}

static void random_loads(void) {
    check_decode(balance("--ranks 7 --slots 300 --tokens 30 --steps 50"));
    check_prefill(balance("--regime ht --ranks 64 --slots 320 --tokens 256"));

    // Without replicas there is nothing to choose.
    const char *object = balance("--slots 256 --steps 5");
    CHECK(field(object, "busiest_experts") == field(object, "round_robin_experts"));
    object = balance("--regime ht --slots 256 --tokens 64 --spare-slots 0");
    CHECK(field(object, "imbalance") == field(object, "round_robin_imbalance"));
    CHECK(field(object, "copies") == 0);
}

static void layers_are_timed_under_each_rule(void) {
    const char *object =
        balance("--ranks 4 --slots 264 --tokens 4 --steps 1 --every 4 " TINY_LAYER);
    CHECK(field(object, "layer_us") > 0 && field(object, "fixed_layer_us") > 0 &&
          field(object, "round_robin_layer_us") > 0 && field(object, "unbalanced_layer_us") > 0);
    object = balance("--regime ht --ranks 16 --slots 256 --tokens 16 --every 4 " TINY_LAYER);
    CHECK(field(object, "copies") > 0 && field(object, "split_layer_us") > 0 &&
          field(object, "layer_us") > 0);
}

// The command compares each answer with the CPU's.
static void kernels(void) {
    const char *object = balance(
        "--backend cuda --ranks 3 --slots 300 --tokens 9 --steps 2 --every 4 --timed-steps 0");
    CHECK(field(object, "solve_us") > 0 && strstr(object, "fixed_route_us"));
    object = balance("--backend cuda --regime ht --ranks 3 --tokens 9 --every 4 --timed-steps 0");
    CHECK(field(object, "split_us") > 0 && strstr(object, "route_us"));
}

static void refusals(void) {
    static const char *const refused[][2] = {
        {"--regime ht --objective decode", "needs --regime ll"},
        {"--backend cuda --ranks 33 --timed-steps 1", "at most 32 ranks"},
        {"--slots 255", "255"},
        {"--loads /dev/null", "cannot read '/dev/null'"},
        {"--regime ht --ranks 1024 --tokens 1000000", "rows a step"}};
    for (size_t at = 0; at < EPF_COUNT_OF(refused); at++) {
        bench_run run = run_bench("balance", refused[at][0]);
        CHECK_THAT(run.status == 1 && strstr(run.line[0], refused[at][1]), "%s gave: %s",
                   refused[at][0], run.line[0]);
    }
}

static const char *recorded(const char *workload) {
    char name[128];
    snprintf(name, sizeof name, RECORDED, workload);
    return test_data_path(name);
}

static void recorded_decode(void) {
    static const int shapes[][3] = {
        {8, 288, 32}, {8, 384, 64}, {8, 384, 256}, {32, 384, 32}, {32, 384, 256}};
    for (size_t at = 0; at < EPF_COUNT_OF(shapes); at++)
        check_decode(balance("--ranks %d --slots %d --tokens %d --every 6 --steps 100 --loads '%s'",
                             shapes[at][0], shapes[at][1], shapes[at][2],
                             recorded("decode_in1000out1000")));
}

static void recorded_prefill(void) {
    static const char *const shifts[][2] = {{"prefill_in512", "prefill_in2048"},
                                            {"decode_in1000out1000", "prefill_in1024"}};
    for (size_t at = 0; at < EPF_COUNT_OF(shifts); at++) {
        char planned[1024];
        snprintf(planned, sizeof planned, "%s", recorded(shifts[at][0]));
        for (int ranks = 32; ranks <= 64; ranks *= 2)
            check_prefill(balance("--regime ht --ranks %d --slots %d --every 6 --planned-from '%s' "
                                  "--loads '%s'",
                                  ranks, 256 + ranks, planned, recorded(shifts[at][1])));
    }
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(random_loads),    CASE(layers_are_timed_under_each_rule),
                                      CASE(kernels),         CASE(refusals),
                                      CASE(recorded_decode), CASE(recorded_prefill)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
