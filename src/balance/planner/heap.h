// A binary heap of ids with the smallest key on top.
#ifndef EPF_BALANCE_PLANNER_HEAP_H
#define EPF_BALANCE_PLANNER_HEAP_H

#include "core/common.h"

typedef struct epf_heap_item {
    double key;
    int32_t id;
} epf_heap_item;

typedef struct epf_heap {
    epf_heap_item *items;
    int32_t count;
} epf_heap;

// Fills the hole at `at` with `item`, which first rises as far as it must.
EPF_INLINE void epf_heap_rise(epf_heap *heap, int32_t at, epf_heap_item item) {
    for (; at > 0 && item.key < heap->items[(at - 1) / 2].key; at = (at - 1) / 2)
        heap->items[at] = heap->items[(at - 1) / 2];
    heap->items[at] = item;
}

EPF_INLINE void epf_heap_push(epf_heap *heap, double key, int32_t id) {
    epf_heap_rise(heap, heap->count++, (epf_heap_item){key, id});
}

// The hole sinks to a leaf before the last item fills it, which needs no unpredictable branch.
EPF_INLINE epf_heap_item epf_heap_pop(epf_heap *heap) {
    epf_heap_item *items = heap->items;
    epf_heap_item top = items[0];
    int32_t last = --heap->count;
    int32_t hole = 0;
    for (int32_t child = 1; child < last; child = 2 * hole + 1) {
        child += items[child + 1].key < items[child].key;
        items[hole] = items[child];
        hole = child;
    }
    epf_heap_rise(heap, hole, items[last]);
    return top;
}

#endif
