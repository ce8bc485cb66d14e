#include "core/overlap.h"

void epf_add_region(epf_regions *regions, const epf_region *region) {
    bool empty = !region->begin || region->bytes <= 0;
    uintptr_t end = region->begin + (uintptr_t)region->bytes;
    for (int dim = 0; dim < EPF_REGION_DIMS; dim++) {
        empty |= region->counts[dim] <= 0;
        end += (uintptr_t)(region->counts[dim] - 1) * (uintptr_t)region->strides[dim];
    }
    if (empty || regions->count == EPF_MAX_REGIONS)
        return;
    regions->at[regions->count] = *region;
    regions->at[regions->count++].end = end;
}

// A sum of terms, each `stride` times any number from 0 to `most`. Strides descend and differ.
typedef struct terms {
    int count;
    int64_t strides[2 * EPF_REGION_DIMS + 1], most[2 * EPF_REGION_DIMS + 1];
} terms;

static void add_term(terms *sum, int64_t stride, int64_t most) {
    if (stride == 0 || most == 0)
        return;
    int at = 0;
    while (at < sum->count && sum->strides[at] > stride)
        at++;
    if (at < sum->count && sum->strides[at] == stride) {
        sum->most[at] += most;
        return;
    }
    for (int later = sum->count++; later > at; later--) {
        sum->strides[later] = sum->strides[later - 1];
        sum->most[later] = sum->most[later - 1];
    }
    sum->strides[at] = stride;
    sum->most[at] = most;
}

// Whether the terms from `at` on, which add up to `reach` at most, can add up to `target`.
// NOLINTNEXTLINE(misc-no-recursion): one level for each term
static bool can_reach(const terms *sum, int at, int64_t reach, int64_t target) {
    if (at == sum->count)
        return target == 0;
    int64_t stride = sum->strides[at], rest = reach - stride * sum->most[at];
    int64_t last = epf_min(sum->most[at], target / stride);
    for (int64_t times = epf_div_up(epf_max(target - rest, 0), stride); times <= last; times++)
        if (can_reach(sum, at + 1, rest, target - times * stride))
            return true;
    return false;
}

// A byte lies in both if its distance from the start of `a` and its distance from the last byte of
// `b` add up to the distance between those two.
static bool share_a_byte(const epf_region *a, const epf_region *b) {
    terms sum = {0};
    add_term(&sum, 1, a->bytes - 1 + b->bytes - 1);
    for (int dim = 0; dim < EPF_REGION_DIMS; dim++) {
        add_term(&sum, a->strides[dim], a->counts[dim] - 1);
        add_term(&sum, b->strides[dim], b->counts[dim] - 1);
    }
    uintptr_t reach = a->end - 1 - a->begin + (b->end - 1 - b->begin);
    // No memory is that large, but the strides may say so.
    return reach > INT64_MAX / 2 ||
           can_reach(&sum, 0, (int64_t)reach, (int64_t)(b->end - 1 - a->begin));
}

static bool works_in_place(const epf_region *a, const epf_region *b) {
    unsigned both = a->use & b->use;
    bool one_row = a->counts[0] == 1;
    if (both & EPF_WRITTEN || (!one_row && a->strides[0] != b->strides[0]))
        return false;
    if (both & EPF_ELEMENTWISE)
        return a->begin == b->begin && a->bytes == b->bytes;
    int64_t shift = (int64_t)(b->begin - a->begin);
    int64_t span = epf_max(a->bytes, shift + b->bytes) - epf_min(shift, 0);
    return both & EPF_ROWWISE && (one_row || span <= a->strides[0]);
}

static bool conflict(const epf_region *a, const epf_region *b) {
    return a->begin < b->end && b->begin < a->end && (a->use | b->use) & EPF_WRITTEN &&
           a->use & b->use & EPF_ALL_STAGES && !works_in_place(a, b) && share_a_byte(a, b);
}

epf_status epf_require_apart(const epf_regions *regions) {
    const epf_region *end = regions->at + regions->count;
    for (const epf_region *a = regions->at; a < end; a++) {
        for (const epf_region *b = a + 1; b < end; b++) {
            if (!conflict(a, b))
                continue;
            const epf_region *output = a->use & EPF_WRITTEN ? a : b, *other = output == a ? b : a;
            bool may_be_equal = a->use & b->use & EPF_ELEMENTWISE;
            return EPF_FAIL(
                EPF_ERROR_ARGUMENT, "%s (at %#jx) overlaps %s (at %#jx); they must lie apart%s",
                output->name, (uintmax_t)output->begin, other->name, (uintmax_t)other->begin,
                may_be_equal ? ", or be the very same rows" : "");
        }
    }
    return EPF_OK;
}
