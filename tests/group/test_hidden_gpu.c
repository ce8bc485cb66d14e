// Importing a peer's GPU memory, against a fake driver, so that it needs no GPU. Creation turns to
// NCCL on EPF_ERROR_UNAVAILABLE alone, as test_nccl_starts.c shows.
#include "check.h"
#include "comm/segment.h"
#include "device/cuda/driver.h"

static CUresult import_result;

static CUresult import(CUmemGenericAllocationHandle *handle, void *shared,
                       CUmemAllocationHandleType type) {
    (void)handle, (void)shared, (void)type;
    return import_result;
}

static CUresult describe(CUresult result, const char **text) {
    (void)result;
    *text = "the driver's words";
    return CUDA_SUCCESS;
}

// The driver's other functions stay NULL: a failed import has nothing to map or free.
static epf_status import_with(CUresult result) {
    epf_segment *segment = NULL;
    epf_driver.cuMemImportFromShareableHandle = import;
    epf_driver.cuGetErrorString = describe;
    import_result = result;
    return epf_segment_import(&epf_gpu_memory, &(epf_segment_name){.bytes = 1}, 0, &segment);
}

static void a_hidden_gpu_is_unavailable(void) {
    CHECK_FAILS(import_with(CUDA_ERROR_INVALID_DEVICE), EPF_ERROR_UNAVAILABLE, "hidden");
}

static void other_failures_keep_their_status(void) {
    CHECK_FAILS(import_with(CUDA_ERROR_OUT_OF_MEMORY), EPF_ERROR_MEMORY, "the driver's words");
    CHECK_FAILS(import_with(CUDA_ERROR_OPERATING_SYSTEM), EPF_ERROR_SYSTEM, "the driver's words");
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(a_hidden_gpu_is_unavailable),
                                      CASE(other_failures_keep_their_status)};
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
