// The split of split.h, on the CPU.
#include "balance/solve/split.h"

#include "core/status.h"

int32_t *epf_split_rows(epf_solve_args *args, int max_rounds) {
    return epf_split_phases(args, max_rounds);
}

epf_status epf_solve_split(epf_solve_args *args) {
    EPF_TRY(epf_solve_begin(args, 0));
    epf_split_rows(args, args->max_rounds);
    return EPF_OK;
}
