#include "report.h"

#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <inttypes.h>
#include <link.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_FRAMES 32

static int64_t setting(const char *name, int64_t usual, int64_t least, int64_t most) {
    const char *text = getenv(name);
    if (!text)
        return usual;
    char *end = NULL;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (end != text && !*end && !errno && value >= least && value <= most)
        return value;
    fprintf(stderr, "emulator: %s is '%s'; it must be from %" PRId64 " to %" PRId64 "\n", name,
            text, least, most);
    _exit(1);
}

uint64_t emulated_seed(void) {
    return (uint64_t)setting("EPFLOW_EMULATED_SEED", 1, 0, INT64_MAX);
}

int emulated_sms(void) {
    return (int)setting("EPFLOW_EMULATED_SMS", 3, 1, 256);
}

void *emulated_allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory)
        emulated_give_up("there is no memory");
    return memory;
}

void emulated_print_backtrace(void) {
    void *frames[MOST_FRAMES];
    int count = backtrace(frames, MOST_FRAMES), words = 3;
    Dl_info symbol;
    struct link_map *own = NULL;
    if (!dladdr1(__builtin_return_address(0), &symbol, (void **)&own, RTLD_DL_LINKMAP))
        return;
    char program[32], addresses[MOST_FRAMES][24];
    snprintf(program, sizeof program, "/proc/%d/exe", (int)getpid());
    char *command[3 + MOST_FRAMES + 1] = {"addr2line", "-Cfipe",
                                          *own->l_name ? own->l_name : program};
    for (int at = 0; at < count; at++) {
        struct link_map *module = NULL;
        if (!dladdr1(frames[at], &symbol, (void **)&module, RTLD_DL_LINKMAP) || module != own)
            continue;
        // A return address can be on the line after the call.
        snprintf(addresses[at], sizeof addresses[at], "%#" PRIxPTR,
                 (uintptr_t)frames[at] - own->l_addr - 1);
        command[words++] = addresses[at];
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    pid_t child = 0;
    if (posix_spawnp(&child, command[0], &actions, NULL, command, environ) == 0)
        waitpid(child, NULL, 0);
    else
        backtrace_symbols_fd(frames, count, STDERR_FILENO);
    posix_spawn_file_actions_destroy(&actions);
}

// Exit handlers could wait for kernels.
void emulated_exit(void) {
    fprintf(stderr, "emulator: EPFLOW_EMULATED_SEED=%" PRIu64 " EPFLOW_EMULATED_SMS=%d\n",
            emulated_seed(), emulated_sms());
    _exit(1);
}

void emulated_give_up(const char *why) {
    fprintf(stderr, "emulator: %s\n", why);
    _exit(1);
}
