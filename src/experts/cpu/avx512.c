#define LANES 16
#include "experts/cpu/epilogue.h"
#include "experts/cpu/multiply.h"

const epf_ffn_kernels epf_avx512_ffn_kernels = {multiply, activate, store};
