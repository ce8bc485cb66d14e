#include "support/delayed.h"

#include "comm/system.h"
#include "support/random.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct entry {
    struct entry *next;
    transfer what;
    uint64_t number;
    int64_t due_ns;
    bool *report; // of its completion
    bool has_read, is_complete;
    char data[];
} entry;

struct delayed {
    delayed_ends ends;
    pthread_t thread;
    pthread_mutex_t lock; // guards the rest; only the thread changes or removes an entry
    pthread_cond_t added;
    entry *first, **end;
    uint64_t latest, random;
    int64_t lateness_ns;
    bool after_put[EPF_MAX_RANKS];
    bool stops;
};

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) {
        fprintf(stderr, "delayed transfers: no memory for %zu bytes\n", bytes);
        exit(1);
    }
    return memory;
}

static int64_t draw_due(delayed *self) {
    int64_t most = self->ends.usual_delay_ns * (random_between(&self->random, 0, 15) ? 1 : 20);
    return epf_now_ns() + random_between(&self->random, 0, most);
}

static bool must_follow_a_put(const delayed *self, const entry *signal) {
    for (const entry *other = self->first; signal->what.strong && other != signal;
         other = other->next)
        if (other->what.bytes && other->what.peer == signal->what.peer &&
            other->what.channel == signal->what.channel)
            return true;
    return false;
}

// The link to the entry that may go on soonest, or to none.
static entry **find_next(delayed *self) {
    entry **next = self->end;
    for (entry **link = &self->first; *link; link = &(*link)->next)
        if ((!*next || (*link)->due_ns < (*next)->due_ns) &&
            !((*link)->has_read && must_follow_a_put(self, *link)))
            next = link;
    return next;
}

static void complete_entry(entry *done) {
    if (!done->is_complete && done->report)
        __atomic_store_n(done->report, true, __ATOMIC_RELEASE);
    done->is_complete = true;
}

static void advance(delayed *self, entry **link) {
    entry *due = *link;
    pthread_mutex_unlock(&self->lock);
    if (due->has_read)
        self->ends.land(self->ends.context, &due->what, due->data);
    else
        self->ends.read(self->ends.context, &due->what, due->data);
    pthread_mutex_lock(&self->lock);
    if (due->has_read || !due->what.adds)
        complete_entry(due);
    if (!due->has_read) {
        due->has_read = true;
        due->due_ns = draw_due(self);
        return;
    }
    *link = due->next;
    if (!*link)
        self->end = link;
    free(due);
}

static void *run(void *argument) {
    delayed *self = argument;
    pthread_mutex_lock(&self->lock);
    while (self->first || !self->stops) {
        entry **link = find_next(self);
        if (!*link)
            pthread_cond_wait(&self->added, &self->lock);
        else if (!self->stops && (*link)->due_ns > epf_now_ns())
            epf_cond_wait_until(&self->added, &self->lock, (*link)->due_ns);
        else
            advance(self, link);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

delayed *delayed_create(delayed_ends ends, uint64_t seed) {
    delayed *self = allocate(sizeof *self);
    *self = (delayed){.ends = ends, .end = &self->first, .random = seed};
    const char *lateness = getenv("EPFLOW_TEST_LATE_SIGNALS");
    self->lateness_ns = lateness ? strtoll(lateness, NULL, 10) * EPF_NS_PER_MS : 0;
    pthread_mutex_init(&self->lock, NULL);
    epf_cond_init(&self->added);
    if (pthread_create(&self->thread, NULL, run, self) != 0) {
        fprintf(stderr, "delayed transfers: no thread\n");
        exit(1);
    }
    return self;
}

void delayed_destroy(delayed *self) {
    pthread_mutex_lock(&self->lock);
    self->stops = true;
    pthread_cond_signal(&self->added);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    pthread_cond_destroy(&self->added);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

uint64_t delayed_add(delayed *self, transfer what, bool *complete) {
    entry *added = allocate(sizeof *added + (size_t)what.bytes);
    pthread_mutex_lock(&self->lock);
    uint64_t number = ++self->latest;
    *added = (entry){NULL, what, number, draw_due(self), complete, what.bytes == 0, false};
    if (self->lateness_ns && self->after_put[what.peer] && what.bytes == 0) {
        added->due_ns += self->lateness_ns;
        complete_entry(added);
    }
    self->after_put[what.peer] = what.bytes > 0;
    *self->end = added;
    self->end = &added->next;
    pthread_cond_signal(&self->added);
    pthread_mutex_unlock(&self->lock);
    return number;
}

uint64_t delayed_latest(delayed *self) {
    pthread_mutex_lock(&self->lock);
    uint64_t latest = self->latest;
    pthread_mutex_unlock(&self->lock);
    return latest;
}

bool delayed_are_complete(delayed *self, uint64_t last, int peer, int channel) {
    bool complete = true;
    pthread_mutex_lock(&self->lock);
    for (const entry *at = self->first; complete && at && at->number <= last; at = at->next)
        complete = at->is_complete || at->what.peer != peer || at->what.channel != channel;
    pthread_mutex_unlock(&self->lock);
    return complete;
}

bool delayed_have_landed(delayed *self) {
    bool landed = true;
    pthread_mutex_lock(&self->lock);
    for (const entry *at = self->first; landed && at; at = at->next)
        landed = at->what.strong && at->what.bytes == 0;
    pthread_mutex_unlock(&self->lock);
    return landed;
}
