// A process often has an older NCCL than the nccl_gin plug-in was built with, because torch pins
// it.
#include "check.h"

static int version;

// The plug-in finds this one before NCCL's.
__attribute__((visibility("default"))) int ncclGetVersion(int *given) {
    *given = version;
    return 0;
}

static void an_older_one_is_named(void) {
    version = 22809;
    CHECK_FAILS(epf_transport_load(EPF_TRANSPORT_NCCL_GIN), EPF_ERROR_UNAVAILABLE,
                "has NCCL 2.28.9, and it needs 2.");
    version = 29900;
    CHECK_OK(epf_transport_load(EPF_TRANSPORT_NCCL_GIN));
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(an_older_one_is_named)};
    return run_cases(argc, argv, cases, 1);
}
