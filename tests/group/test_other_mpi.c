// A program with an MPI of its own, which the plug-in's calls reach in place of the plug-in's MPI.
#include "core/common.h"
#include "ranks.h"

#include <stdio.h>
#include <string.h>

static const char *version;
static char message[512];

// The program's MPI. Like MPICH's, its version is far longer than Open MPI has room for.
EPF_API int MPI_Get_library_version(char *text, int *length) {
    *length = sprintf(text, "%s%*s", version, 8000, "");
    return 0;
}

static void create_over_mpi(rank_context *self) {
    epf_group_config config = small_config();
    epf_group *group = NULL;
    config.transport = EPF_TRANSPORT_MPI;
    config.node = self->rank;
    CHECK_FAILS(epf_group_create(&config, &self->bootstrap, &group), EPF_ERROR_UNAVAILABLE, "MPI");
    if (self->rank == 0)
        snprintf(message, sizeof message, "%s", epf_last_error());
}

// The other gets as far as finding that MPI is not running.
static bool is_refused(const char *full_version, const char *name) {
    version = full_version;
    run_ranks((rank_run){.function = create_over_mpi, .ranks = 2});
    bool refused = strstr(message, "another MPI");
    CHECK_THAT(strstr(message, refused ? name : "needs MPI to be running"), "%s", message);
    return refused;
}

// Which one depends on the MPI of the build.
static void one_of_the_two_families_is_refused(void) {
    CHECK(is_refused("MPICH Version: 9.1\nMPICH Release date: today", "(MPICH Version: 9.1)") !=
          is_refused("Open MPI v9.1.0, package: any", "(Open MPI v9.1.0)"));
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(one_of_the_two_families_is_refused)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
