// Moves the spare slots' rows to the start of an array of their own, and back. It is for products
// that take only where each expert's rows end, as torch's do.
#ifndef EPF_BALANCE_COPIES_ROWS_H
#define EPF_BALANCE_COPIES_ROWS_H

#include "core/common.h"

EPF_BEGIN_C

// Both arrays are dense. Rows that either has no room for are left out.
typedef struct epf_spare_rows {
    char *all, *spare;
    int64_t all_rows, spare_rows, row_bytes;
    const int32_t *first, *end; // of the spare slots' rows in `all`; read when the work runs
    bool returns;               // from `spare` to `all`
} epf_spare_rows;

typedef struct epf_byte_run {
    char *to;
    const char *from;
    int64_t bytes;
} epf_byte_run;

EPF_INLINE epf_byte_run epf_find_spare_rows(const epf_spare_rows *rows) {
    int64_t first = epf_min(epf_max(*rows->first, 0), rows->all_rows);
    int64_t count = epf_min(epf_min(*rows->end, rows->all_rows) - first, rows->spare_rows);
    char *within = rows->all + first * rows->row_bytes;
    epf_byte_run run = {rows->returns ? within : rows->spare, rows->returns ? rows->spare : within,
                        epf_max(count, 0) * rows->row_bytes};
    return run;
}

// On CUDA, on the current device, which has a copier. Neither array may be empty.
void epf_move_spare_rows_cpu(const epf_spare_rows *rows);
epf_status epf_move_spare_rows_cuda(const epf_spare_rows *rows, epf_stream stream);

EPF_END_C
#endif
