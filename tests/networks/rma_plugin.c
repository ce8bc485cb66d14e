// A network for NCCL's RMA plug-in interface (version 14), over which NCCL runs GIN through its own
// proxy without a network card. Ranks are threads or processes of one host, on device 0. Puts pass
// through local sockets and the GPU's copy engines, as late and as far out of order as GIN allows.
#include "comm/system.h"
#include "device/gpu.h"
#include "support/delayed.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MOST_RANKS 16
#define MOST_REGIONS 256
#define STAGE_BYTES (1 << 20)
#define USUAL_DELAY_NS 30000

// ---- NCCL's types, which its wheel has no header for ----

enum {
    SUCCESS = 0,
    INVALID_USAGE = 5,
    HOST_MEMORY = 1,
    GPU_MEMORY = 2,
    SIGNAL_INCREMENTS = 1,
    GIN_PROXY = 2
};

typedef struct net_properties {
    const char *name, *pci_path;
    uint64_t guid;
    int memory_kinds, registers_globally, forces_flush, speed, port;
    float latency;
    int most_comms, most_receives, device_type, device_version, devices, device_numbers[8];
    size_t most_p2p_bytes, most_collective_bytes;
    int most_requests;
    int16_t rail, plane;
} net_properties;

// ---- Memory ----

#define REQUIRE(condition)                                                                         \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "the RMA plug-in: %s is false (%s)\n", #condition, epf_last_error()),  \
            _exit(1)))

// Registration is collective, so a region has the same number on every rank.
typedef struct region {
    char *base; // NULL once it is deregistered
    size_t bytes;
    int kind, number;
} region;

typedef struct comm {
    int ranks, out[MOST_RANKS], in[MOST_RANKS];
    delayed *transfers;
    pthread_t receiver;
    region regions[MOST_REGIONS]; // the copier's lock guards them
    int region_count;
} comm;

// One for the process, never freed: that would wait for kernels which wait for it.
static struct {
    pthread_mutex_t lock;
    epf_stream stream;
    char *stage;
} copier = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void copy_on_gpu(void *to, const void *from, size_t bytes) {
    REQUIRE(epf_gpu_copy(to, from, bytes, copier.stream) == EPF_OK);
    REQUIRE(epf_gpu_synchronize(copier.stream) == EPF_OK);
}

// With the lock held. What is no longer registered is left alone.
static void access_region(const region *where, int64_t offset, char *data, int64_t bytes,
                          bool writes) {
    if (!where->base)
        return;
    REQUIRE(offset >= 0 && (size_t)(offset + bytes) <= where->bytes);
    int mode = epf_gpu_relax_capture_mode();
    for (int64_t done = 0; done < bytes; done += STAGE_BYTES) {
        size_t part = (size_t)epf_min(bytes - done, STAGE_BYTES);
        char *place = where->base + offset + done;
        char *reachable = where->kind == HOST_MEMORY ? place : copier.stage;
        if (writes)
            memcpy(reachable, data + done, part);
        if (where->kind != HOST_MEMORY)
            copy_on_gpu(writes ? place : reachable, writes ? reachable : place, part);
        if (!writes)
            memcpy(data + done, reachable, part);
    }
    epf_gpu_restore_capture_mode(mode);
}

static int register_region(comm *self, char *base, size_t bytes, int kind, uint64_t flags,
                           region **handle) {
    (void)flags;
    pthread_mutex_lock(&copier.lock);
    int number = self->region_count++;
    REQUIRE(number < MOST_REGIONS);
    *handle = &self->regions[number];
    **handle = (region){base, bytes, kind, number};
    pthread_mutex_unlock(&copier.lock);
    return SUCCESS;
}

static int deregister_region(comm *self, region *handle) {
    (void)self;
    pthread_mutex_lock(&copier.lock);
    if (handle)
        handle->base = NULL;
    pthread_mutex_unlock(&copier.lock);
    return SUCCESS;
}

// ---- Transfers ----

// False if the peer has gone.
static bool pass(int socket, void *data, size_t bytes, bool sends) {
    for (char *at = data; bytes > 0;) {
        ssize_t done = sends ? send(socket, at, bytes, MSG_NOSIGNAL) : recv(socket, at, bytes, 0);
        if (done <= 0)
            return false;
        at += done;
        bytes -= (size_t)done;
    }
    return true;
}

static void read_source(void *context, const transfer *put, char *data) {
    comm *self = context;
    pthread_mutex_lock(&copier.lock);
    access_region(&self->regions[put->source_region], put->from, data, put->bytes, false);
    pthread_mutex_unlock(&copier.lock);
}

// A signal is complete once the peer has answered.
static void send_transfer(void *context, const transfer *what, const char *data) {
    int socket = ((comm *)context)->out[what->peer];
    char answer = 0;
    if (pass(socket, (void *)what, sizeof *what, true) &&
        pass(socket, (void *)data, (size_t)what->bytes, true) && what->adds)
        pass(socket, &answer, 1, false);
}

// The addition need not be atomic, since no kernel writes a word that signals add to.
static void land(comm *self, const transfer *what, char *data) {
    uint64_t word = 0;
    pthread_mutex_lock(&copier.lock);
    access_region(&self->regions[what->region], what->to, data, what->bytes, true);
    if (what->adds) {
        const region *where = &self->regions[what->word_region];
        access_region(where, what->word, (char *)&word, sizeof word, false);
        word += what->amount;
        access_region(where, what->word, (char *)&word, sizeof word, true);
    }
    pthread_mutex_unlock(&copier.lock);
}

static bool receive_transfer(comm *self, int socket) {
    transfer what;
    if (!pass(socket, &what, sizeof what, false))
        return false;
    char *data = malloc((size_t)what.bytes + 1);
    REQUIRE(data);
    bool came = pass(socket, data, (size_t)what.bytes, false);
    if (came)
        land(self, &what, data);
    free(data);
    return came && (!what.adds || pass(socket, "", 1, true));
}

// It ends when all sockets are shut down.
static void *receive(void *argument) {
    comm *self = argument;
    struct pollfd sockets[MOST_RANKS];
    for (int at = 0; at < self->ranks; at++)
        sockets[at] = (struct pollfd){self->in[at], POLLIN, 0};
    for (int open = self->ranks; open > 0;) {
        if (poll(sockets, (nfds_t)self->ranks, -1) <= 0)
            continue;
        for (int at = 0; at < self->ranks; at++) {
            if (!sockets[at].revents || receive_transfer(self, sockets[at].fd))
                continue;
            sockets[at].fd = -1;
            open--;
        }
    }
    return NULL;
}

// A request is the transfer's number.
static int put_signal(comm *self, int context, uint64_t from, const region *source, size_t bytes,
                      uint64_t to, const region *target, uint32_t rank, uint64_t word,
                      const region *words, uint64_t amount, uint32_t operation, bool strong,
                      uintptr_t *request) {
    transfer what = {.peer = (int32_t)rank,
                     .channel = context,
                     .source_region = bytes ? source->number : 0,
                     .region = bytes ? target->number : 0,
                     .word_region = words ? words->number : 0,
                     .adds = words,
                     .strong = strong,
                     .from = (int64_t)from,
                     .to = bytes ? (int64_t)to : 0,
                     .bytes = (int64_t)bytes,
                     .word = (int64_t)word,
                     .amount = operation == SIGNAL_INCREMENTS ? 1 : amount};
    *request = delayed_add(self->transfers, what);
    return SUCCESS;
}

static int put(comm *self, int context, uint64_t from, const region *source, size_t bytes,
               uint64_t to, const region *target, uint32_t rank, uintptr_t *request) {
    return put_signal(self, context, from, source, bytes, to, target, rank, 0, NULL, 0, 0, false,
                      request);
}

static int test(comm *self, uintptr_t request, int *done) {
    *done = delayed_are_complete(self->transfers, request, request, -1, -1);
    return SUCCESS;
}

// ---- Connections ----

static int init(void **context) {
    *context = &copier;
    return SUCCESS;
}

static int count_devices(int *count) {
    *count = 1;
    return SUCCESS;
}

static int describe(int device, net_properties *properties) {
    (void)device;
    *properties = (net_properties){.name = "delayed",
                                   .guid = 0x100,
                                   .memory_kinds = HOST_MEMORY | GPU_MEMORY,
                                   .speed = 10000,
                                   .most_comms = 65536,
                                   .most_receives = 8,
                                   .device_type = GIN_PROXY,
                                   .devices = 1,
                                   .most_p2p_bytes = 1 << 30,
                                   .most_collective_bytes = 1 << 30,
                                   .most_requests = 1,
                                   .rail = -1,
                                   .plane = -1};
    return SUCCESS;
}

static int start_listening(void *context, int device, void *handle, intptr_t *listener) {
    static atomic_int serial;
    (void)context, (void)device;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "epflow-rma-%d-%d", (int)getpid(),
             serial++);
    int listening = socket(AF_UNIX, SOCK_STREAM, 0);
    REQUIRE(listening >= 0 && bind(listening, (void *)&address, sizeof address) == 0);
    REQUIRE(listen(listening, MOST_RANKS) == 0);
    memcpy(handle, &address, sizeof address);
    *listener = listening;
    return SUCCESS;
}

static int stop_listening(intptr_t listener) {
    close((int)listener);
    return SUCCESS;
}

static int connect_all(void *context, void **handles, int ranks, int rank, intptr_t listener,
                       comm **made) {
    (void)context;
    comm *self = *made = calloc(1, sizeof *self);
    REQUIRE(self && ranks <= MOST_RANKS);
    pthread_mutex_lock(&copier.lock);
    if (!copier.stage) {
        REQUIRE(epf_gpu_create_stream(true, &copier.stream) == EPF_OK);
        REQUIRE(epf_gpu_allocate(EPF_MEMORY_MAPPED, STAGE_BYTES, (void **)&copier.stage) == EPF_OK);
    }
    pthread_mutex_unlock(&copier.lock);
    self->ranks = ranks;
    for (int peer = 0; peer < ranks; peer++) {
        int out = self->out[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
        REQUIRE(out >= 0 && connect(out, handles[peer], sizeof(struct sockaddr_un)) == 0);
    }
    for (int at = 0; at < ranks; at++)
        REQUIRE((self->in[at] = accept((int)listener, NULL, NULL)) >= 0);
    self->transfers = delayed_create(
        (delayed_ends){self, read_source, send_transfer, USUAL_DELAY_NS}, (uint64_t)rank + 1);
    REQUIRE(pthread_create(&self->receiver, NULL, receive, self) == 0);
    return SUCCESS;
}

static int disconnect(comm *self) {
    delayed_destroy(self->transfers);
    for (int at = 0; at < self->ranks; at++)
        shutdown(self->in[at], SHUT_RDWR);
    pthread_join(self->receiver, NULL);
    for (int at = 0; at < self->ranks; at++)
        close(self->in[at]), close(self->out[at]);
    free(self);
    return SUCCESS;
}

static int create_context(comm *self, const void *config, comm **context) {
    (void)config;
    *context = self;
    return SUCCESS;
}

static int find_error(comm *self, bool *failed) {
    (void)self;
    *failed = false;
    return SUCCESS;
}

static int do_nothing(void) {
    return SUCCESS;
}

static int refuse(void) {
    return INVALID_USAGE;
}

// In the order of ncclRma_v14_t. There is no dma-buf, no get, and so no flush of gets.
__attribute__((visibility("default")))
const void *ncclRmaPlugin_v14[] = {"delayed",       init,
                                   count_devices,   describe,
                                   start_listening, connect_all,
                                   create_context,  register_region,
                                   refuse,          deregister_region,
                                   do_nothing,      disconnect,
                                   stop_listening,  put,
                                   put_signal,      refuse,
                                   refuse,          test,
                                   do_nothing,      find_error,
                                   do_nothing};
