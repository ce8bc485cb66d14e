#define LANES 4
#include "experts/activation/cpu_rows.h"

void epf_activate_portable(const epf_activation_pass *pass, int64_t first, int64_t count) {
    activate_rows(pass, first, count);
}
