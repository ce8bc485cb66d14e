#include "command.h"

#include "core/common.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char command[4096];

const char *bench_path(void) {
    static const char relative[] = "/../epflow-bench";
    static char path[1024];
    ssize_t length = readlink("/proc/self/exe", path, sizeof path - sizeof relative);
    CHECK(length > 0 && (size_t)length < sizeof path - sizeof relative);
    memcpy(memrchr(path, '/', (size_t)length), relative, sizeof relative);
    return path;
}

bench_run run_bench(const char *name, const char *arguments) {
    static char output[1 << 17];
    snprintf(command, sizeof command, "'%s' %s --backend %s %s 2>&1", bench_path(), name,
             test_backend == EPF_BACKEND_CUDA ? "cuda" : "cpu", arguments);
    FILE *pipe = popen(command, "r");
    CHECK(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    int status = pclose(pipe);
    CHECK_THAT(WIFEXITED(status), "%s crashed: %s", command, output);

    bench_run run = {.status = WEXITSTATUS(status)};
    for (char *line = strtok(output, "\n"); line; line = strtok(NULL, "\n")) {
        CHECK(run.lines < (int)EPF_COUNT_OF(run.line));
        run.line[run.lines++] = line;
    }
    CHECK_THAT(run.lines > 0, "%s printed nothing", command);
    return run;
}

bench_run run_exchange(const char *arguments) {
    return run_bench("exchange", arguments);
}

static bench_run run_with_json(const char *format, va_list values) {
    char arguments[1024] = "--json ";
    size_t used = strlen(arguments);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized)
    vsnprintf(arguments + used, sizeof arguments - used, format, values);
    return run_exchange(arguments);
}

double field(const char *object, const char *name) {
    char key[64];
    snprintf(key, sizeof key, "\"%s\": ", name);
    const char *at = strstr(object, key);
    char *end = NULL;
    double value = at ? strtod(at + strlen(key), &end) : 0;
    CHECK_THAT(at && end != at + strlen(key), "no number %s in %s", name, object);
    return value;
}

void check_link(const char *object, const char *time) {
    double floor_us = field(object, "sent_bytes") / (field(object, "link_gb_per_s") * 1e3);
    CHECK_THAT(strstr(object, "\"link\": \"pcie\"") && field(object, time) > floor_us &&
                   fabs(field(object, "link_floor_us") / floor_us - 1) < 0.01,
               "%s printed %s", command, object);
}

bench_run measure(int results, const char *format, ...) {
    va_list values;
    va_start(values, format);
    bench_run run = run_with_json(format, values);
    va_end(values);
    CHECK_THAT(run.status == 0 && run.lines == results, "%s printed %d lines, the last: %s",
               command, run.lines, run.line[run.lines - 1]);
    for (int at = 0; at < results; at++) {
        const char *object = run.line[at];
        CHECK_THAT(strstr(object, "\"checked\": true") && field(object, "dispatch_us") > 0 &&
                       field(object, "combine_us") > 0 && field(object, "window_bytes") > 0 &&
                       field(object, "link_rows") == field(object, "min_link_rows"),
                   "%s printed %s", command, object);
    }
    return run;
}

void check_refusal(const char *words, const char *format, ...) {
    va_list values;
    va_start(values, format);
    bench_run run = run_with_json(format, values);
    va_end(values);
    CHECK_THAT(run.status == 1 && strstr(run.line[0], words), "%s ended with %d and printed: %s",
               command, run.status, run.line[0]);
}
