#define LANES 4
#include "experts/cpu/epilogue.h"
#include "experts/cpu/multiply.h"

const epf_ffn_kernels epf_portable_ffn_kernels = {multiply, activate, store};
