// The part of DLPack's ABI (major version 1) that the extension uses, under DLPack's own names.
#ifndef EPY_DLPACK_H
#define EPY_DLPACK_H

#include "core/common.h"

// As in PyTorch, "CUDA" stands for the GPUs of this build: with HIP, kDLROCM and kDLROCMHost.
enum {
    kDLCPU = 1,
    kDLCUDA = EPF_WITH_HIP ? 10 : 2,
    kDLCUDAHost = EPF_WITH_HIP ? 11 : 3,
    EPY_OTHER_GPU = EPF_WITH_HIP ? 2 : 10
};

enum {
    kDLInt = 0,
    kDLUInt = 1,
    kDLFloat = 2,
    kDLBfloat = 4,
    kDLComplex = 5,
    kDLBool = 6,
    kDLFloat8_e4m3fn = 10,
    kDLFloat8_e4m3fnuz = 11
};

typedef struct DLDevice {
    int32_t device_type;
    int32_t device_id;
} DLDevice;

typedef struct DLDataType {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} DLDataType;

typedef struct DLTensor {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; // in elements; NULL means row-major
    uint64_t byte_offset;
} DLTensor;

// What a capsule named "dltensor" holds.
typedef struct DLManagedTensor {
    DLTensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensor *self);
} DLManagedTensor;

// What a type's `__dlpack_c_exchange_api__` capsule holds. The functions return 0, or set a Python
// exception.
typedef struct DLPackExchangeAPI {
    uint32_t major, minor;
    const struct DLPackExchangeAPI *prev_api;
    void (*managed_tensor_allocator)(void);
    void (*managed_tensor_from_py_object_no_sync)(void);
    void (*managed_tensor_to_py_object_no_sync)(void);
    int (*dltensor_from_py_object_no_sync)(void *object, DLTensor *view); // may be NULL
    int (*current_work_stream)(int32_t device_type, int32_t device_id, void **stream);
} DLPackExchangeAPI;

#endif
