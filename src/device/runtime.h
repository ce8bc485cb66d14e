// The names by which exchange/calls.c and python/native/call.c still use gpu.h.
#include "device/gpu.h"

#define epf_cuda_enter epf_gpu_enter
#define epf_cuda_leave epf_gpu_leave
