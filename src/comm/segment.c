#include "comm/segment.h"

#include <pthread.h>
#include <stdlib.h>

#define BUCKETS 256

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static epf_segment *registry[BUCKETS];

// With a descriptor of -1, the memory is new.
static epf_status add(const epf_memory_kind *kind, const epf_segment_name *name, int descriptor,
                      epf_segment **result) {
    *result = NULL;
    epf_segment *segment = malloc(sizeof *segment);
    if (!segment)
        return epf_system_failure("allocating a segment's record");
    *segment = (epf_segment){.kind = kind,
                             .name = *name,
                             .imported = descriptor >= 0,
                             .descriptor = -1,
                             .references = 1};
    epf_status status =
        segment->imported ? kind->import(segment, descriptor) : kind->create(segment);
    if (status != EPF_OK) {
        kind->destroy(segment);
        free(segment);
        return status;
    }
    pthread_mutex_init(&segment->mapping_lock, NULL);
    pthread_mutex_lock(&registry_lock);
    segment->next = registry[name->key % BUCKETS];
    registry[name->key % BUCKETS] = segment;
    pthread_mutex_unlock(&registry_lock);
    *result = segment;
    return EPF_OK;
}

epf_status epf_segment_create(const epf_memory_kind *kind, size_t bytes, epf_segment **segment) {
    epf_segment_name name = {.bytes = bytes};
    EPF_TRY(epf_random_id(&name.key));
    return add(kind, &name, -1, segment);
}

epf_status epf_segment_import(const epf_memory_kind *kind, const epf_segment_name *name,
                              int descriptor, epf_segment **segment) {
    return add(kind, name, descriptor, segment);
}

epf_segment *epf_segment_find(uint64_t key) {
    pthread_mutex_lock(&registry_lock);
    epf_segment *segment = registry[key % BUCKETS];
    while (segment && segment->name.key != key)
        segment = segment->next;
    if (segment)
        segment->references++;
    pthread_mutex_unlock(&registry_lock);
    return segment;
}

epf_status epf_segment_enable_access(epf_segment *segment) {
    if (!segment->kind->enable_access)
        return EPF_OK;
    pthread_mutex_lock(&registry_lock);
    epf_status status = segment->kind->enable_access(segment);
    pthread_mutex_unlock(&registry_lock);
    return status;
}

epf_status epf_segment_remap(epf_segment *segment, const epf_segment *shown,
                             const epf_segment *fresh) {
    epf_segment_lock_mapping(segment);
    epf_status status = segment->kind->remap(segment, shown, fresh);
    epf_segment_unlock_mapping(segment);
    return status;
}

void epf_segment_lock_mapping(epf_segment *segment) {
    pthread_mutex_lock(&segment->mapping_lock);
}

void epf_segment_unlock_mapping(epf_segment *segment) {
    pthread_mutex_unlock(&segment->mapping_lock);
}

void epf_segment_release(epf_segment *segment) {
    if (!segment)
        return;
    pthread_mutex_lock(&registry_lock);
    bool last = --segment->references == 0;
    if (last) {
        epf_segment **link = &registry[segment->name.key % BUCKETS];
        while (*link != segment)
            link = &(*link)->next;
        *link = segment->next;
    }
    pthread_mutex_unlock(&registry_lock);
    if (last) {
        segment->kind->destroy(segment);
        pthread_mutex_destroy(&segment->mapping_lock);
        free(segment);
    }
}
