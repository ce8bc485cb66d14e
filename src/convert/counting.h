// A checked count of destinations, and the rules that both back ends read it by.
#ifndef EPF_CONVERT_COUNTING_H
#define EPF_CONVERT_COUNTING_H

#include "core/dtype.h"

#include <epflow/convert.h>

// The API layer has filled in every default.
typedef epf_count_args epf_counting;

EPF_INLINE int64_t epf_counted_id(const epf_counting *call, int64_t token, int k) {
    return epf_load_id(call->ids, call->ids_dtype, token * call->ids_stride + k);
}

EPF_INLINE bool epf_is_counted(const epf_counting *call, int64_t id) {
    return (uint64_t)id < (uint64_t)call->experts;
}

EPF_INLINE int epf_counted_nodes(const epf_counting *call) {
    return (call->ranks + call->node_ranks - 1) / call->node_ranks;
}

EPF_INLINE int epf_holder_of(const epf_counting *call, int expert) {
    int share = call->experts / call->ranks, longer = call->experts % call->ranks;
    return expert < longer * (share + 1) ? expert / (share + 1) : (expert - longer) / share;
}

EPF_BEGIN_C
void epf_count_cpu(const epf_counting *call);
// On the current device.
epf_status epf_count_cuda(const epf_counting *call, epf_stream stream);
epf_status epf_count_cuda_preload(void);
EPF_END_C

#endif
