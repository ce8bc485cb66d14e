// In each round every leaf sends a request, and the root (rank 0) responds to all once it has them
// all. Only the root knows who is missing, so a leaf whose deadline passes nudges it with one more
// byte, and gets the response at once.
#include "comm/rendezvous.h"

#include "comm/socket.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// How long a rank that is present may take to answer, once a deadline has passed.
#define GRACE_NS (EPF_NS_PER_SECOND / 2)
// No request starts with this byte, so a nudge that crossed a response can be skipped.
#define NUDGE 0
#define REQUEST 1

typedef struct request {
    int32_t rank, ranks;
    uint64_t bytes; // that follow
} request;

typedef struct response {
    int32_t status;
    uint32_t message_bytes; // that follow
} response;

struct epf_rendezvous {
    char name[EPF_SOCKET_NAME_BYTES];
    int rank, ranks;
    int64_t timeout_ns, deadline;
    epf_status failure;
    char message[EPF_MESSAGE_BYTES];
    bool awaited[EPF_MAX_RANKS];
    // By the other end's rank. A leaf has only the first, where the root begins with its listener.
    struct pollfd links[];
};

static int link_count(const epf_rendezvous *self) {
    return self->rank == 0 ? self->ranks : 1;
}

static epf_status fail_missing(const epf_rendezvous *self, const bool *missing) {
    return EPF_FAIL(EPF_ERROR_TIMEOUT, "%s did not come before the deadline",
                    epf_list_ranks(missing, self->ranks).text);
}

// Gives a socket's bare status its message.
static epf_status blame(const epf_rendezvous *self, epf_status status, int rank) {
    if (status == EPF_ERROR_PEER)
        return EPF_FAIL(status, "rank %d has left", rank);
    if (status != EPF_ERROR_TIMEOUT)
        return status;
    bool missing[EPF_MAX_RANKS] = {false};
    missing[rank] = true;
    return fail_missing(self, missing);
}

static epf_status fail_malformed(int rank) {
    return EPF_FAIL(EPF_ERROR_MISMATCH,
                    "rank %d sent a malformed message; all ranks must run the same epflow", rank);
}

// What has begun to move gets time to finish.
static int64_t grace_deadline(const epf_rendezvous *self) {
    return epf_max(self->deadline, epf_now_ns()) + GRACE_NS;
}

static epf_status send_to(const epf_rendezvous *self, int rank, const void *data, size_t bytes) {
    return blame(self, epf_socket_send(self->links[rank].fd, data, bytes, grace_deadline(self)),
                 rank);
}

static epf_status receive_from(const epf_rendezvous *self, int rank, void *data, size_t bytes) {
    return blame(self, epf_socket_receive(self->links[rank].fd, data, bytes, grace_deadline(self)),
                 rank);
}

static epf_status send_descriptor(const epf_rendezvous *self, int rank, int descriptor) {
    int link = self->links[rank].fd;
    return blame(self, epf_socket_send_descriptor(link, descriptor, grace_deadline(self)), rank);
}

static epf_status receive_descriptor(const epf_rendezvous *self, int rank, int *descriptor) {
    int link = self->links[rank].fd;
    return blame(self, epf_socket_receive_descriptor(link, descriptor, grace_deadline(self)), rank);
}

// ---- A leaf ----

static epf_status await_response(epf_rendezvous *self) {
    response answer;
    if (epf_socket_poll(self->links, 1, self->deadline) == EPF_ERROR_TIMEOUT)
        (void)send_to(self, 0, &(char){NUDGE}, 1);
    EPF_TRY(receive_from(self, 0, &answer, sizeof answer));
    if (answer.status == EPF_OK)
        return EPF_OK;
    bool known = answer.status == EPF_ERROR_TIMEOUT || answer.status == EPF_ERROR_MISMATCH ||
                 answer.status == EPF_ERROR_PEER;
    if (!known || answer.message_bytes >= EPF_MESSAGE_BYTES)
        return fail_malformed(0);
    char message[EPF_MESSAGE_BYTES] = "";
    EPF_TRY(receive_from(self, 0, message, answer.message_bytes));
    return *message ? EPF_FAIL((epf_status)answer.status, "%s", message) : fail_malformed(0);
}

static epf_status ask(epf_rendezvous *self, const void *mine, size_t bytes) {
    char head[1 + sizeof(request)] = {REQUEST};
    memcpy(head + 1, &(request){self->rank, self->ranks, bytes}, sizeof(request));
    epf_status status = send_to(self, 0, head, sizeof head);
    if (status == EPF_OK)
        status = send_to(self, 0, mine, bytes);
    // A root that has left may have said why.
    return status == EPF_OK || status == EPF_ERROR_PEER ? await_response(self) : status;
}

// ---- The root ----

static void send_failure(int link, epf_status status) {
    struct {
        response head;
        char message[EPF_MESSAGE_BYTES];
    } answer;
    bool own = status == EPF_ERROR_SYSTEM || status == EPF_ERROR_MEMORY;
    snprintf(answer.message, sizeof answer.message, "%s%s", own ? "on rank 0, " : "",
             epf_last_error());
    answer.head = (response){own ? EPF_ERROR_PEER : status, (uint32_t)strlen(answer.message)};
    (void)epf_socket_send(link, &answer, sizeof(response) + answer.head.message_bytes, 0);
}

static epf_status check_newcomer(const epf_rendezvous *self, const request *hello) {
    if (hello->ranks != self->ranks || hello->rank < 1 || hello->rank >= self->ranks)
        return EPF_FAIL(EPF_ERROR_MISMATCH, "ranks is %d on rank %d, but %d on rank 0",
                        hello->ranks, hello->rank, self->ranks);
    if (!self->awaited[hello->rank])
        return EPF_FAIL(EPF_ERROR_MISMATCH, "rank %d came twice", hello->rank);
    return EPF_OK;
}

static epf_status accept_rank(epf_rendezvous *self) {
    int link = -1;
    char head[1 + sizeof(request)];
    EPF_TRY(epf_socket_accept(self->links[0].fd, &link));
    if (link < 0 || epf_socket_receive(link, head, sizeof head, grace_deadline(self)) != EPF_OK) {
        epf_close(&link);
        return EPF_OK;
    }
    request hello;
    memcpy(&hello, head + 1, sizeof hello);
    epf_status status = check_newcomer(self, &hello);
    if (status != EPF_OK) {
        send_failure(link, status);
        epf_close(&link);
        return status;
    }
    self->links[hello.rank].fd = link;
    self->awaited[hello.rank] = false;
    return EPF_OK;
}

static epf_status read_request(epf_rendezvous *self, int rank, char *all, size_t bytes) {
    char kind = NUDGE;
    EPF_TRY(receive_from(self, rank, &kind, 1));
    if (!self->awaited[rank])
        self->deadline = 0;
    if (kind == NUDGE)
        return EPF_OK;
    request head;
    EPF_TRY(receive_from(self, rank, &head, sizeof head));
    if (kind != REQUEST || head.rank != rank || head.ranks != self->ranks)
        return fail_malformed(rank);
    if (head.bytes != bytes)
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "rank %d gathers %zu bytes, but rank 0 gathers %zu; they are in different "
                        "calls",
                        rank, (size_t)head.bytes, bytes);
    self->awaited[rank] = false;
    return bytes ? receive_from(self, rank, all + (size_t)rank * bytes, bytes) : EPF_OK;
}

static epf_status collect(epf_rendezvous *self, void *all, size_t bytes) {
    for (int rank = 1; rank < self->ranks; rank++)
        self->awaited[rank] = true;
    while (memchr(self->awaited, true, (size_t)self->ranks)) {
        epf_status status = epf_socket_poll(self->links, self->ranks, self->deadline);
        EPF_TRY(status == EPF_ERROR_TIMEOUT ? fail_missing(self, self->awaited) : status);
        for (int rank = 0; rank < self->ranks; rank++)
            if (self->links[rank].revents)
                EPF_TRY(rank == 0 ? accept_rank(self) : read_request(self, rank, all, bytes));
    }
    return EPF_OK;
}

// A leaf that cannot be reached is not the others' concern until the next round misses it.
static void answer(epf_rendezvous *self, const void *all, size_t bytes) {
    const response success = {EPF_OK, 0};
    for (int rank = 1; rank < self->ranks; rank++) {
        int link = self->links[rank].fd;
        if (epf_socket_send(link, &success, sizeof success, grace_deadline(self)) == EPF_OK)
            (void)epf_socket_send(link, all, bytes, grace_deadline(self));
    }
}

static epf_status lead_round(epf_rendezvous *self, void *all, size_t bytes) {
    epf_status status = collect(self, all, bytes);
    epf_close(&self->links[0].fd);
    if (status == EPF_OK)
        answer(self, all, bytes * (size_t)self->ranks);
    for (int rank = 1; status != EPF_OK && rank < self->ranks; rank++)
        if (self->links[rank].fd >= 0)
            send_failure(self->links[rank].fd, status);
    return status;
}

// ---- Both ----

static epf_status follow_round(epf_rendezvous *self, const void *mine, void *all, size_t bytes) {
    EPF_TRY(ask(self, mine, bytes));
    return receive_from(self, 0, all, bytes * (size_t)self->ranks);
}

static void close_links(epf_rendezvous *self) {
    for (int rank = 0; rank < link_count(self); rank++)
        epf_close(&self->links[rank].fd);
}

// Closing the links tells those who wait for this rank.
static epf_status close_on_failure(epf_rendezvous *self, epf_status status) {
    if (status != EPF_OK && self->failure == EPF_OK) {
        self->failure = status;
        snprintf(self->message, sizeof self->message, "%s", epf_last_error());
        close_links(self);
    }
    return status;
}

epf_status epf_rendezvous_gather(epf_rendezvous *self, const void *mine, void *all, size_t bytes) {
    if (self->failure != EPF_OK)
        return EPF_FAIL(self->failure, "the bootstrap failed earlier, so open a new one: %s",
                        self->message);
    self->deadline = epf_now_ns() + self->timeout_ns;
    if (self->rank != 0)
        return close_on_failure(self, follow_round(self, mine, all, bytes));
    if (bytes)
        memmove(all, mine, bytes);
    return close_on_failure(self, lead_round(self, all, bytes));
}

epf_status epf_rendezvous_create(const char *name, int rank, int ranks, int64_t timeout_ns,
                                 epf_rendezvous **result) {
    epf_rendezvous *self = calloc(1, sizeof *self + (size_t)ranks * sizeof self->links[0]);
    *result = self;
    if (!self)
        return epf_system_failure("allocating a bootstrap");
    snprintf(self->name, sizeof self->name, "%s", name);
    self->rank = rank;
    self->ranks = ranks;
    self->timeout_ns = timeout_ns;
    for (int at = 0; at < ranks; at++)
        self->links[at] = (struct pollfd){.fd = -1, .events = POLLIN};
    if (ranks == 1)
        return EPF_OK;
    EPF_TRY(epf_socket_open(&self->links[0].fd));
    return rank == 0 ? epf_socket_listen(self->links[0].fd, name) : EPF_OK;
}

epf_status epf_rendezvous_join(epf_rendezvous *self, bool patient) {
    self->deadline = epf_now_ns() + self->timeout_ns;
    if (self->rank == 0)
        return close_on_failure(self, lead_round(self, NULL, 0));
    epf_status status =
        blame(self, epf_socket_connect(self->links[0].fd, self->name, patient, self->deadline), 0);
    return close_on_failure(self, status == EPF_OK ? ask(self, NULL, 0) : status);
}

// The kernel limits the descriptors in flight, so each leaf acknowledges before the next is served.
static epf_status distribute_descriptors(epf_rendezvous *self, int mine, int *all,
                                         const bool *wanted) {
    char received = 0;
    all[0] = fcntl(mine, F_DUPFD_CLOEXEC, 0);
    if (all[0] < 0)
        return epf_system_failure("copying a descriptor");
    for (int rank = 1; rank < self->ranks; rank++) {
        EPF_TRY(send_to(self, rank, &received, 1));
        EPF_TRY(receive_descriptor(self, rank, &all[rank]));
    }
    for (int rank = 1; rank < self->ranks; rank++) {
        for (int owner = 0; wanted[rank] && owner < self->ranks; owner++)
            EPF_TRY(send_descriptor(self, rank, all[owner]));
        if (wanted[rank])
            EPF_TRY(receive_from(self, rank, &received, 1));
    }
    return EPF_OK;
}

static epf_status swap_descriptors(epf_rendezvous *self, int mine, int *all) {
    char go = 0;
    EPF_TRY(receive_from(self, 0, &go, 1));
    EPF_TRY(send_descriptor(self, 0, mine));
    for (int owner = 0; all && owner < self->ranks; owner++)
        EPF_TRY(receive_descriptor(self, 0, &all[owner]));
    return all ? send_to(self, 0, &go, 1) : EPF_OK;
}

epf_status epf_rendezvous_gather_descriptors(epf_rendezvous *self, int mine, int *all) {
    bool wanted[EPF_MAX_RANKS] = {false};
    EPF_TRY(epf_rendezvous_gather(self, &(bool){all != NULL}, wanted, sizeof(bool)));
    return close_on_failure(self, self->rank == 0 && all
                                      ? distribute_descriptors(self, mine, all, wanted)
                                      : swap_descriptors(self, mine, all));
}

void epf_rendezvous_close(epf_rendezvous *self) {
    if (self)
        close_links(self);
    free(self);
}
