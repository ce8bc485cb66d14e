// The tests' whole framework. A program lists its cases and hands them to run_cases:
//
//     test_x [BACKEND] [CASE...]
//
// BACKEND is portable, avx2, avx512 (the CPU, forced to that instruction set), cpu (the widest)
// or cuda. One that the machine lacks gives CTest's skip code.
#ifndef EPF_TESTS_CHECK_H
#define EPF_TESTS_CHECK_H

#include <epflow/group.h>

#define SKIP_CODE 77

typedef struct test_case {
    const char *name;
    void (*run)(void);
} test_case;

#define CASE(function)                                                                             \
    { #function, function }

// The back end that the command line chose.
extern epf_backend test_backend;

int run_cases(int argc, char **argv, const test_case *cases, size_t count);

__attribute__((format(printf, 3, 4))) _Noreturn void fail_test(const char *file, int line,
                                                               const char *format, ...);

// Ends the whole program as skipped, so a case that may need it gets a CTest entry of its own.
_Noreturn void skip_test(const char *reason);

// The path of `name` under EPFLOW_TEST_DATA, valid until the next call. Skips if it is not there.
const char *test_data_path(const char *name);

// NCCL allows one rank for each GPU of a host, so this process claims a host of its own, and talks
// to the others through sockets on the loopback device.
void claim_nccl_host(int rank);
// Ends the program with a skip if the transport cannot be loaded.
void skip_without(epf_transport transport);
// Has NCCL run GIN over tests/networks/rma_plugin.c, for ranks that share a GPU.
void use_test_rma_plugin(void);

void check_status(const char *file, int line, const char *call, epf_status got, epf_status wanted,
                  const char *words);

#define CHECK_THAT(condition, ...)                                                                 \
    ((condition) ? (void)0 : fail_test(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s", #condition)
#define CHECK_OK(call) check_status(__FILE__, __LINE__, #call, (call), EPF_OK, NULL)
// The call fails with `status`, and its message holds `words`.
#define CHECK_FAILS(call, status, words)                                                           \
    check_status(__FILE__, __LINE__, #call, (call), (status), (words))

#endif
