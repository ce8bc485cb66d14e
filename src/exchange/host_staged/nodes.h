// Which ranks form which node, and who relays for whom.
//
// Ranks are seated node by node. A source has one relay on each node: on its own itself, and on a
// node of the same size the rank in the same place, so that rows stay on one rail of the network.
#ifndef EPF_EXCHANGE_HOST_STAGED_NODES_H
#define EPF_EXCHANGE_HOST_STAGED_NODES_H

#include "core/common.h"

typedef struct epf_node_map {
    const int32_t *node_of, *seat_of; // [R], by rank
    const int32_t *seated;            // [R]: the rank in each seat
    const int32_t *first_seats;       // [nodes + 1]
    int32_t node, node_size, seat;    // this rank's
    int32_t slots;                    // the sources that this rank relays for, itself included
} epf_node_map;

EPF_INLINE bool epf_is_far(const epf_node_map *map, int rank) {
    return map->node_of[rank] != map->node;
}

EPF_INLINE int epf_node_size(const epf_node_map *map, int node) {
    return map->first_seats[node + 1] - map->first_seats[node];
}

// The rank of `node` whose seat equals the source's, modulo the node's size.
EPF_INLINE int epf_relay_of(const epf_node_map *map, int source, int node) {
    int first = map->first_seats[node], size = epf_node_size(map, node);
    return map->seated[first + (map->seat_of[source] + size - first % size) % size];
}

// A source's place among those of its relay on this node.
EPF_INLINE int epf_slot_of(const epf_node_map *map, int source) {
    return map->seat_of[source] / map->node_size;
}

EPF_INLINE int epf_own_slot(const epf_node_map *map) {
    return map->seat / map->node_size;
}

EPF_INLINE int epf_source_in(const epf_node_map *map, int slot) {
    return map->seated[slot * map->node_size + map->seat % map->node_size];
}

#endif
