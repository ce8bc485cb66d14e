// Which ranks form which node, and who relays for whom.
//
// A rank's index is its place when ranks are sorted by node. A source has one relay on each node:
// on its own itself, and on a node of the same size the rank with the same local rank, so that rows
// stay on one rail of the network.
#ifndef EPF_EXCHANGE_HOST_STAGED_NODES_H
#define EPF_EXCHANGE_HOST_STAGED_NODES_H

#include "core/common.h"

typedef struct epf_node_map {
    const int32_t *node_of, *index_of; // [R], by rank; -1 and 0 for one that is masked
    const int32_t *ranks_by_node;      // [R]: the rank at each index
    const int32_t *node_starts;        // [nodes + 1]
    int32_t node, node_size, index;    // this rank's
    int32_t members;                   // the ranks that are not masked
    int32_t relay_slots;               // the sources that this rank relays for, itself included
} epf_node_map;

// Also true of a masked rank.
EPF_INLINE bool epf_is_internode(const epf_node_map *map, int rank) {
    return map->node_of[rank] != map->node;
}

EPF_INLINE int epf_node_size(const epf_node_map *map, int node) {
    return map->node_starts[node + 1] - map->node_starts[node];
}

// The rank of `node` whose index equals the source's, modulo the node's size.
EPF_INLINE int epf_relay_of(const epf_node_map *map, int source, int node) {
    int first = map->node_starts[node], size = epf_node_size(map, node);
    return map->ranks_by_node[first + (map->index_of[source] + size - first % size) % size];
}

// A source's place among those of its relay on this node.
EPF_INLINE int epf_relay_slot_of(const epf_node_map *map, int source) {
    return map->index_of[source] / map->node_size;
}

EPF_INLINE int epf_own_relay_slot(const epf_node_map *map) {
    return map->index / map->node_size;
}

EPF_INLINE int epf_source_in(const epf_node_map *map, int relay_slot) {
    return map->ranks_by_node[relay_slot * map->node_size + map->index % map->node_size];
}

#endif
