#define LANES 16
#include "experts/activation/cpu_rows.h"

void epf_activate_avx512(const epf_activation_pass *pass, int64_t first, int64_t count) {
    activate_rows(pass, first, count);
}
