// What the benchmark's commands share: options in, results out.
#ifndef EPF_BENCH_BENCH_H
#define EPF_BENCH_BENCH_H

#include <epflow/core.h>

// Exactly one of `number`, `choice`, `text` and `flag` is set, and holds the default.
typedef struct bench_option {
    const char *name; // without the dashes
    const char *help;
    int64_t *number;
    int64_t low, high;
    int *choice;
    const char *choices; // "a|b|c"; `*choice` is the position
    const char **text;
    bool *flag;
} bench_option;

// Reads `--name value` and `--name=value`, and `--json` and `--help` for every command. Ends the
// program on anything else. `argv[0]` is the command's name.
void bench_parse(int argc, char **argv, const bench_option *options, size_t count);

// Reads the option's whole numbers from 0 to `high`, with commas between, and gives their count.
int bench_parse_list(const char *name, const char *text, int64_t high, int64_t *numbers, int room);

// One result is a run of fields, then report_end: a table row, or with --json an object.
void report_text(const char *name, const char *value);
void report_count(const char *name, int64_t value);
void report_number(const char *name, double value);
void report_truth(const char *name, bool value);
void report_end(void);

__attribute__((format(printf, 1, 2))) _Noreturn void bench_fail(const char *format, ...);

// Ends the program with the library's message unless `status` is EPF_OK.
void bench_require(epf_status status);

typedef epf_status (*local_call)(const void *args, epf_stream stream);

// The median microseconds of a call on `tokens` tokens, made back to back; on CUDA, in a graph.
double time_local_call(epf_backend backend, local_call call, const void *args, int64_t tokens,
                       epf_stream stream);

int bench_plan(int argc, char **argv);

// Set by --json.
extern bool report_as_json;

int bench_gate(int argc, char **argv);
int bench_balance(int argc, char **argv);
int bench_copies(int argc, char **argv);
int bench_convert(int argc, char **argv);
int bench_exchange(int argc, char **argv);
int bench_layer(int argc, char **argv);
int bench_live(int argc, char **argv);

#endif
