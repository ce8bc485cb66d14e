// The shortest whole program: two processes dispatch their tokens to four experts on the CPU, and
// combine the results. Expert e multiplies its rows by e + 1.
#include <epflow/epflow.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

// clang-format off
enum { RANKS = 2, EXPERTS = 4, LOCAL = EXPERTS / RANKS, TOKENS = 3, TOPK = 2, HIDDEN = 8 };

static void check(epf_status status) {
    if (status != EPF_OK) {
        fprintf(stderr, "%s: %s\n", epf_status_name(status), epf_last_error());
        exit(1);
    }
}

int main(void) {
    char job[32];
    snprintf(job, sizeof job, "round-trip-%d", (int)getpid());
    int rank = fork() == 0;
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    check(epf_bootstrap_open_local(job, rank, RANKS, 0, &bootstrap));
    epf_group_config config = {.size = sizeof config, .experts = EXPERTS, .max_topk = TOPK,
                               .dtype = EPF_FLOAT32, .hidden = HIDDEN, .max_tokens = TOKENS};
    epf_group *group;
    check(epf_group_create(&config, &bootstrap, &group));

    epf_handle handle = {.size = sizeof handle, .layout = EPF_LAYOUT_PACKED, .tokens = TOKENS};
    check(epf_handle_init(group, &handle));
    handle.memory = malloc(handle.memory_bytes);
    float (*rows)[HIDDEN] = malloc((size_t)handle.capacity * sizeof *rows);

    float x[TOKENS][HIDDEN] = {{1}, {2}, {3}}, y[TOKENS][HIDDEN];
    int32_t ids[TOKENS][TOPK] = {{0, 3}, {1, 2}, {3, EPF_NO_EXPERT}}, offsets[LOCAL + 1];
    float weights[TOKENS][TOPK] = {{0.5f, 0.5f}, {0.75f, 0.25f}, {1}};
    epf_routing routing = {.size = sizeof routing, .ids = ids, .weights = weights[0]};
    epf_receipt receipt = {.size = sizeof receipt, .expert_offsets = offsets};
    epf_dispatch_args out = {.size = sizeof out, .routing = &routing, .receipt = &receipt,
                             .dtype = EPF_FLOAT32, .hidden = HIDDEN, .input = x, .output = rows};
    check(epf_dispatch(group, &handle, &out, NULL));

    for (int local = 0; local < LOCAL; local++)
        for (int row = offsets[local]; row < offsets[local + 1]; row++)
            for (int at = 0; at < HIDDEN; at++)
                rows[row][at] *= (float)(rank * LOCAL + local + 1);

    epf_combine_args back = {.size = sizeof back, .dtype = EPF_FLOAT32, .hidden = HIDDEN,
                             .input = rows, .output = y};
    check(epf_combine(group, &handle, &back, NULL));
    printf("rank %d: %g %g %g\n", rank, y[0][0], y[1][0], y[2][0]); // 2.5 4.5 12

    free(rows);
    free(handle.memory);
    epf_group_destroy(group);
    epf_bootstrap_close_local(&bootstrap);
    int child_status = 0;
    return rank == 0 && (wait(&child_status) < 0 || child_status != 0);
}
