#define LANES 8
#include "experts/cpu/epilogue.h"
#include "experts/cpu/multiply.h"

const epf_ffn_kernels epf_avx2_ffn_kernels = {multiply, activate, store};
