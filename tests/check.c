#include "check.h"

#include "core/cpu_isa.h"
#include "device/gpu.h"
#include "support/device.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

epf_backend test_backend = EPF_BACKEND_CPU;

static const char *running_case = "";

void fail_test(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "FAILED %s at %s:%d: ", running_case, file, line);
    vfprintf(stderr, format, arguments); // NOLINT(clang-analyzer-valist.Uninitialized)
    fputc('\n', stderr);
    va_end(arguments);
    // Exit handlers could block on other ranks' threads and waiting kernels.
    _exit(1);
}

void skip_test(const char *reason) {
    printf("SKIPPED %s: %s\n", running_case, reason);
    exit(SKIP_CODE);
}

const char *test_data_path(const char *name) {
    static char path[4096];
    const char *folder = getenv("EPFLOW_TEST_DATA");
    snprintf(path, sizeof path, "%s/%s", folder ? folder : DEFAULT_TEST_DATA, name);
    if (access(path, R_OK) != 0)
        skip_test("the recorded data is missing; set EPFLOW_TEST_DATA to its folder");
    return path;
}

void claim_nccl_host(int rank) {
    char host[32];
    snprintf(host, sizeof host, "test-host-%d", rank);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
}

void skip_without(epf_transport transport) {
    if (epf_transport_load(transport) == EPF_OK)
        return;
    printf("skipped: %s\n", epf_last_error());
    exit(SKIP_CODE);
}

void use_test_rma_plugin(void) {
    static const char *const settings[][2] = {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                                              {"NCCL_CUMEM_ENABLE", "1"},
                                              {"NCCL_NET_PLUGIN", "none"},
                                              {"NCCL_RAS_ENABLE", "0"},
                                              {"NCCL_MNNVL_ENABLE", "0"},
                                              {"NCCL_NVLS_ENABLE", "0"},
                                              {"NCCL_MAX_CTAS", "2"}};
    for (size_t at = 0; at < sizeof settings / sizeof *settings; at++)
        setenv(settings[at][0], settings[at][1], 1);
    char path[4096];
    const char *folder = getenv("EPFLOW_PLUGIN_PATH");
    snprintf(path, sizeof path, "%s/libepflow-test-rma.so", folder ? folder : BUILD_FOLDER);
    setenv("NCCL_RMA_PLUGIN", path, 1);
}

void check_status(const char *file, int line, const char *call, epf_status got, epf_status wanted,
                  const char *words) {
    if (got != wanted && got == EPF_ERROR_UNAVAILABLE && test_backend == EPF_BACKEND_CUDA &&
        strstr(epf_last_error(), EPF_HIP_LACKS))
        skip_test(epf_last_error());
    if (got != wanted)
        fail_test(file, line, "%s gave '%s', not '%s': %s", call, epf_status_name(got),
                  epf_status_name(wanted), got == EPF_OK ? "" : epf_last_error());
    if (words && !strstr(epf_last_error(), words))
        fail_test(file, line, "the message of %s lacks '%s': %s", call, words, epf_last_error());
}

static bool choose_backend(const char *name) {
    static const char *const isas[EPF_ISA_COUNT] = {"portable", "avx2", "avx512"};
    if (strcmp(name, "cuda") == 0) {
        test_backend = EPF_BACKEND_CUDA;
        if (epf_device_count(test_backend, NULL) != EPF_OK)
            skip_test(epf_last_error());
        return true;
    }
    for (int isa = 0; isa < EPF_ISA_COUNT; isa++) {
        if (strcmp(name, isas[isa]) != 0)
            continue;
        if (!epf_cpu_force_isa((epf_isa)isa))
            skip_test("the processor lacks this instruction set");
        return true;
    }
    return strcmp(name, "cpu") == 0;
}

static void run_case(const test_case *test) {
    double start = clock_us();
    running_case = test->name;
    test->run();
    printf("ok %s (%.2f s)\n", test->name, (clock_us() - start) * 1e-6);
    fflush(stdout);
}

int run_cases(int argc, char **argv, const test_case *cases, size_t count) {
    int first_name = argc > 1 && choose_backend(argv[1]) ? 2 : 1;
    for (size_t at = 0; first_name == argc && at < count; at++)
        run_case(&cases[at]);
    for (int name = first_name; name < argc; name++) {
        size_t at = 0;
        while (at < count && strcmp(argv[name], cases[at].name) != 0)
            at++;
        CHECK_THAT(at < count, "there is no case or back end named '%s'", argv[name]);
        run_case(&cases[at]);
    }
    return 0;
}
