// A run that is killed between steps: survivors name the dead rank, and no file stays behind.
#include "../group/ranks.h"

#include "support/device.h"

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define RANKS 3
#define VICTIM 1
#define STEPS 5
#define DEADLINE_SECONDS 0.5

// Other programs make files too, so a folder's listing alone would prove little.
static void check_shared_memory_has_no_name(void) {
    char line[4200];
    int shared = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (fgets(line, sizeof line, maps)) {
        struct stat file;
        line[strcspn(line, "\n")] = 0;
        const char *path = strchr(line, '/');
        if (!path || !strstr(line, " rw-s "))
            continue;
        shared++;
        CHECK_THAT(stat(path, &file) != 0 || !S_ISREG(file.st_mode), "%s would stay behind", path);
    }
    fclose(maps);
    CHECK(shared >= RANKS || test_backend == EPF_BACKEND_CUDA);
}

static void *from_arena(epf_group *group, size_t bytes) {
    void *memory = NULL;
    CHECK_OK(epf_group_alloc(group, bytes, &memory));
    return memory;
}

// One token, to the first and the last rank.
static epf_status dispatch_once(epf_group *group, epf_regime regime, epf_stream stream) {
    const int32_t ids[] = {0, small_config().experts - 1};
    epf_handle handle = {
        .size = sizeof handle, .regime = regime, .tokens = 1, .topk = 2, .capacity = RANKS};
    CHECK_OK(epf_handle_bytes(group, &handle, &handle.memory_bytes));
    handle.memory = from_arena(group, handle.memory_bytes);
    epf_routing routing = {.size = sizeof routing, .ids = from_arena(group, sizeof ids)};
    device_copy(test_backend, (void *)routing.ids, ids, sizeof ids, stream);
    epf_dispatch_args args = {.size = sizeof args,
                              .routing = &routing,
                              .dtype = EPF_BYTE,
                              .hidden = 16,
                              .input = from_arena(group, 16),
                              .output = from_arena(group, 4096)};
    epf_status status = epf_dispatch(group, &handle, &args, stream);
    device_sync(test_backend, stream);
    return status == EPF_OK ? epf_group_check(group) : status;
}

static void step_until_killed(rank_context *self) {
    bool silent[RANKS];
    epf_stream stream = device_stream_create(test_backend);
    epf_group *group = create_group(self, small_config());
    for (int step = 0; step < STEPS; step++)
        CHECK_OK(dispatch_once(group, (epf_regime)(step % 2), stream));
    check_shared_memory_has_no_name();
    barrier(self);
    if (self->rank != VICTIM) {
        CHECK_OK(epf_group_set_timeout(group, DEADLINE_SECONDS));
        CHECK_FAILS(dispatch_once(group, EPF_LOW_LATENCY, stream), EPF_ERROR_TIMEOUT, " 1");
        CHECK_OK(epf_group_get_silent_ranks(group, silent));
        CHECK(silent[VICTIM]);
    }
    raise(SIGKILL);
}

static size_t shared_files(void) {
    glob_t found = {0};
    glob("/dev/shm/*epf*", 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void killed_run_leaves_no_file(void) {
    char folder[] = "/tmp/epflow-killed-XXXXXX";
    CHECK(mkdtemp(folder) && chdir(folder) == 0);
    setenv("TMPDIR", folder, 1);
    setenv("XDG_RUNTIME_DIR", folder, 1);
    size_t before = shared_files();
    run_ranks((rank_run){.function = step_until_killed,
                         .ranks = RANKS,
                         .processes = RANKS,
                         .killed_processes = RANKS});
    CHECK(shared_files() <= before);
    CHECK_THAT(rmdir(folder) == 0, "the run left files in %s", folder);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(killed_run_leaves_no_file)};
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, sizeof cases / sizeof *cases);
}
