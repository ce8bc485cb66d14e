/// Types that every area shares: statuses, element types, back ends and streams.
///
/// Argument structs begin with `size`, which the caller sets to the struct's `sizeof`. Zero is
/// every other field's default, so `epf_x_args args = {.size = sizeof args, ...}` keeps working
/// when fields are added. A field that the loaded library does not know must be zero, or the call
/// is refused; in a struct that the library fills, it becomes zero. No struct is read after the
/// call that it was passed to returns.
///
/// Strides count elements, and a stride of 0 means densely packed. A *collective* call is made by
/// all ranks, in the same order; a *local* one involves no other rank. The calls here are local,
/// and safe from any thread.
#ifndef EPFLOW_CORE_H
#define EPFLOW_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EPF_VERSION_MAJOR 0
#define EPF_VERSION_MINOR 2
#define EPF_VERSION_PATCH 0

#define EPF_API __attribute__((visibility("default")))

#define EPF_MAX_RANKS 1024
#define EPF_MAX_EXPERTS 4096
#define EPF_MAX_TOPK 32
/// The one id that means "no expert".
#define EPF_NO_EXPERT (-1)

#ifdef __cplusplus
extern "C" {
#endif

/// Later versions may add errors, so treat any value but EPF_OK as a failure.
typedef enum epf_status {
    EPF_OK = 0,
    EPF_ERROR_ARGUMENT = 1,    ///< An argument breaks a rule.
    EPF_ERROR_UNAVAILABLE = 2, ///< This build or machine lacks what was asked for.
    EPF_ERROR_MEMORY = 3,      ///< An allocation failed.
    EPF_ERROR_SYSTEM = 4,      ///< The operating system, CUDA or a callback failed.
    EPF_ERROR_TIMEOUT = 5,     ///< A peer stayed silent past the deadline.
    EPF_ERROR_ABORTED = 6,     ///< The host cut a wait short.
    EPF_ERROR_MISMATCH = 7,    ///< Ranks disagree on a config or a call.
    EPF_ERROR_PEER = 8,        ///< Another rank refused or failed this call.
    EPF_ERROR_CAPACITY = 9,    ///< An output is too small for the rows that came.
    EPF_ERROR_EXPERT_ID = 10   ///< An id was out of range, and was dropped.
} epf_status;

typedef enum epf_dtype {
    EPF_DTYPE_NONE = 0,
    EPF_FLOAT32 = 1,
    EPF_FLOAT16 = 2,
    EPF_BFLOAT16 = 3,
    EPF_BYTE = 4, ///< Opaque bytes, such as FP8 or packed FP4.
    EPF_INT32 = 5,
    EPF_INT64 = 6
} epf_dtype;

/// Where a call's arrays live and its work runs.
typedef enum epf_backend {
    EPF_BACKEND_CPU = 0,
    EPF_BACKEND_CUDA = 1
} epf_backend;

/// A `cudaStream_t`, or in a HIP build a `hipStream_t`. CPU calls ignore it, and have finished when
/// they return.
typedef void *epf_stream;

/// The loaded library's version, as "major.minor.patch".
EPF_API const char *epf_version(void);

/// A short constant name for `status`.
EPF_API const char *epf_status_name(epf_status status);

/// The message of this thread's latest failed call, valid until its next failure.
EPF_API const char *epf_last_error(void);

/// Counts the devices of `backend` (1 for the CPU). With none, fails with EPF_ERROR_UNAVAILABLE
/// and a message that says why. `count` may be NULL.
EPF_API epf_status epf_device_count(epf_backend backend, int32_t *count);

/// The instruction set that CPU kernels use: "portable", "avx2" or "avx512". It is the widest that
/// the processor has, unless the environment variable EPFLOW_CPU_ISA names a narrower one.
EPF_API const char *epf_cpu_isa_name(void);

#ifdef __cplusplus
}
#endif
#endif
