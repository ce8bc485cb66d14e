// Random routing that follows given loads.
#ifndef EPF_SUPPORT_DRAW_H
#define EPF_SUPPORT_DRAW_H

#include <epflow/core.h>

// Fills `ids`, [tokens, topk], with distinct experts for each token. `sums` are the running sums of
// the experts' loads, and `topk` is at most `experts`.
void draw_tokens(const double *sums, int experts, int64_t tokens, int topk, uint64_t *seed,
                 int32_t *ids);

#endif
