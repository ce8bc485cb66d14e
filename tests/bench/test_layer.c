// `epflow-bench layer`.
#include "command.h"

#include "core/common.h"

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

static void refuses_bad_options(void) {
    static const char *const forms[][2] = {{SHAPE "--weights fp8 --hidden 200", "multiples of 128"},
                                           {SHAPE "--topk 11", "--topk is 11"},
                                           {SHAPE "--tokens 4,0", "at least 1"}};
    for (size_t form = 0; form < EPF_COUNT_OF(forms); form++) {
        bench_run run = run_bench("layer", forms[form][0]);
        CHECK_THAT(run.status == 1 && strstr(run.line[0], forms[form][1]), "%s gave: %s",
                   forms[form][0], run.line[0]);
    }
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(every_format_and_mode), CASE(refuses_bad_options)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
