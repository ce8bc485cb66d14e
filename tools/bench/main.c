// epflow-bench: checks an operation against its reference, then times it.
#include "bench/bench.h"

#include <stdio.h>
#include <string.h>

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *help;
} commands[] = {
    {"gate", bench_gate, "top-k gating"},
    {"convert", bench_convert, "conversions between top-k lists and dense maps"},
    {"plan", bench_plan, "the load-balancing planner"},
    {"balance", bench_balance, "rules that balance a single step"},
    {"copies", bench_copies, "the choice of a step's copies of experts"},
    {"exchange", bench_exchange, "dispatch and combine"},
    {"layer", bench_layer, "a whole layer, from logits to output"},
    {"live", bench_live, "steps with and without live rebalancing"},
    {NULL, NULL, NULL},
};

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    for (const struct command *command = commands; command->name; command++)
        if (strcmp(name, command->name) == 0)
            return command->run(argc - 1, argv + 1);

    bool asked = strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0;
    FILE *out = asked ? stdout : stderr;
    fprintf(out, "usage: epflow-bench COMMAND [--help] [options]\n");
    for (const struct command *command = commands; command->name; command++)
        fprintf(out, "  %-10s %s\n", command->name, command->help);
    return asked ? 0 : 2;
}
