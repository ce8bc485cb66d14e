// Runs `epflow-bench` on the test's back end, as a user would, and reads what it prints.
#ifndef EPF_TESTS_BENCH_COMMAND_H
#define EPF_TESTS_BENCH_COMMAND_H

#include "check.h"

typedef struct bench_run {
    int status, lines;
    char *line[128]; // output and messages together, valid until the next run
} bench_run;

// In the folder above this program's, so that a build can be copied to another machine.
const char *bench_path(void);

bench_run run_bench(const char *name, const char *arguments);
bench_run run_exchange(const char *arguments);

// Runs `exchange` with --json. Fails the test unless it prints `results` objects, each of which was
// checked, has times, and sent the fewest rows.
__attribute__((format(printf, 2, 3))) bench_run measure(int results, const char *format, ...);

// Fails the test unless `exchange` fails with `words` in its message.
__attribute__((format(printf, 2, 3))) void check_refusal(const char *words, const char *format,
                                                         ...);

// Fails the test unless the object's link floor is that of its `sent_bytes`, and is below `time`.
void check_link(const char *object, const char *time);

// A number of a JSON object. Fails the test if there is none.
double field(const char *object, const char *name);

#endif
