// In each round every spoke sends a request, and the hub answers all with a verdict once it has
// them all. Only the hub knows who is missing, so a spoke whose deadline passes nudges it with one
// more byte, and gets the verdict at once.
#include "comm/star.h"

#include "comm/bootstrap.h"
#include "comm/socket.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// How long a rank that is present may take to answer, once a deadline has passed.
#define GRACE_NS (EPF_NS_PER_SECOND / 2)
// No request starts with this byte, so a nudge that crossed a verdict can be skipped.
#define NUDGE 0
#define REQUEST 1

typedef struct request {
    int32_t rank, ranks;
    uint64_t bytes; // that follow
} request;

typedef struct verdict {
    int32_t status;
    uint32_t message_bytes; // that follow
} verdict;

struct epf_star {
    char name[EPF_SOCKET_NAME_BYTES];
    int rank, ranks;
    int64_t timeout_ns, deadline;
    epf_status failure;
    char message[EPF_MESSAGE_BYTES];
    bool awaited[EPF_MAX_RANKS];
    // By the other end's rank. A spoke has only the first; there the hub has its listener, at
    // first.
    struct pollfd links[];
};

static int link_count(const epf_star *star) {
    return star->rank == 0 ? star->ranks : 1;
}

static epf_status name_missing(const epf_star *star, const bool *missing) {
    return EPF_FAIL(EPF_ERROR_TIMEOUT, "%s did not come before the deadline",
                    epf_list_ranks(missing, star->ranks).text);
}

// Gives a socket's bare status its message.
static epf_status blame(const epf_star *star, epf_status status, int rank) {
    if (status == EPF_ERROR_PEER)
        return EPF_FAIL(status, "rank %d has left", rank);
    if (status != EPF_ERROR_TIMEOUT)
        return status;
    bool missing[EPF_MAX_RANKS] = {false};
    missing[rank] = true;
    return name_missing(star, missing);
}

static epf_status name_garbler(int rank) {
    return EPF_FAIL(EPF_ERROR_MISMATCH,
                    "rank %d sent a malformed message; all ranks must run the same epflow", rank);
}

// What has begun to move gets time to finish.
static int64_t patience(const epf_star *star) {
    return epf_max(star->deadline, epf_now_ns()) + GRACE_NS;
}

static epf_status send_to(const epf_star *star, int rank, const void *data, size_t bytes) {
    return blame(star, epf_socket_send(star->links[rank].fd, data, bytes, patience(star)), rank);
}

static epf_status receive_from(const epf_star *star, int rank, void *data, size_t bytes) {
    return blame(star, epf_socket_receive(star->links[rank].fd, data, bytes, patience(star)), rank);
}

static epf_status send_descriptor(const epf_star *star, int rank, int descriptor) {
    int link = star->links[rank].fd;
    return blame(star, epf_socket_send_descriptor(link, descriptor, patience(star)), rank);
}

static epf_status receive_descriptor(const epf_star *star, int rank, int *descriptor) {
    int link = star->links[rank].fd;
    return blame(star, epf_socket_receive_descriptor(link, descriptor, patience(star)), rank);
}

// ---- A spoke ----

static epf_status await_verdict(epf_star *star) {
    verdict answer;
    if (epf_socket_poll(star->links, 1, star->deadline) == EPF_ERROR_TIMEOUT)
        (void)send_to(star, 0, &(char){NUDGE}, 1);
    EPF_TRY(receive_from(star, 0, &answer, sizeof answer));
    if (answer.status == EPF_OK)
        return EPF_OK;
    bool known = answer.status == EPF_ERROR_TIMEOUT || answer.status == EPF_ERROR_MISMATCH ||
                 answer.status == EPF_ERROR_PEER;
    if (!known || answer.message_bytes >= EPF_MESSAGE_BYTES)
        return name_garbler(0);
    char message[EPF_MESSAGE_BYTES] = "";
    EPF_TRY(receive_from(star, 0, message, answer.message_bytes));
    return *message ? EPF_FAIL((epf_status)answer.status, "%s", message) : name_garbler(0);
}

static epf_status ask(epf_star *star, const void *mine, size_t bytes) {
    char head[1 + sizeof(request)] = {REQUEST};
    memcpy(head + 1, &(request){star->rank, star->ranks, bytes}, sizeof(request));
    epf_status status = send_to(star, 0, head, sizeof head);
    if (status == EPF_OK)
        status = send_to(star, 0, mine, bytes);
    // A hub that has left may have said why.
    return status == EPF_OK || status == EPF_ERROR_PEER ? await_verdict(star) : status;
}

// ---- The hub ----

static void send_failure(int link, epf_status status) {
    struct {
        verdict head;
        char message[EPF_MESSAGE_BYTES];
    } answer;
    bool own = status == EPF_ERROR_SYSTEM || status == EPF_ERROR_MEMORY;
    snprintf(answer.message, sizeof answer.message, "%s%s", own ? "on rank 0, " : "",
             epf_last_error());
    answer.head = (verdict){own ? EPF_ERROR_PEER : status, (uint32_t)strlen(answer.message)};
    (void)epf_socket_send(link, &answer, sizeof(verdict) + answer.head.message_bytes, 0);
}

static epf_status check_newcomer(const epf_star *star, const request *hello) {
    if (hello->ranks != star->ranks || hello->rank < 1 || hello->rank >= star->ranks)
        return EPF_FAIL(EPF_ERROR_MISMATCH, "ranks is %d on rank %d, but %d on rank 0",
                        hello->ranks, hello->rank, star->ranks);
    if (!star->awaited[hello->rank])
        return EPF_FAIL(EPF_ERROR_MISMATCH, "rank %d came twice", hello->rank);
    return EPF_OK;
}

static epf_status admit(epf_star *star) {
    int link = -1;
    char head[1 + sizeof(request)];
    EPF_TRY(epf_socket_accept(star->links[0].fd, &link));
    if (link < 0 || epf_socket_receive(link, head, sizeof head, patience(star)) != EPF_OK) {
        epf_close(&link);
        return EPF_OK;
    }
    request hello;
    memcpy(&hello, head + 1, sizeof hello);
    epf_status status = check_newcomer(star, &hello);
    if (status != EPF_OK) {
        send_failure(link, status);
        epf_close(&link);
        return status;
    }
    star->links[hello.rank].fd = link;
    star->awaited[hello.rank] = false;
    return EPF_OK;
}

static epf_status hear(epf_star *star, int rank, char *all, size_t bytes) {
    char kind = NUDGE;
    EPF_TRY(receive_from(star, rank, &kind, 1));
    if (!star->awaited[rank])
        star->deadline = 0;
    if (kind == NUDGE)
        return EPF_OK;
    request head;
    EPF_TRY(receive_from(star, rank, &head, sizeof head));
    if (kind != REQUEST || head.rank != rank || head.ranks != star->ranks)
        return name_garbler(rank);
    if (head.bytes != bytes)
        return EPF_FAIL(EPF_ERROR_MISMATCH,
                        "rank %d gathers %zu bytes, but rank 0 gathers %zu; they are in different "
                        "calls",
                        rank, (size_t)head.bytes, bytes);
    star->awaited[rank] = false;
    return bytes ? receive_from(star, rank, all + (size_t)rank * bytes, bytes) : EPF_OK;
}

static epf_status collect(epf_star *star, void *all, size_t bytes) {
    for (int rank = 1; rank < star->ranks; rank++)
        star->awaited[rank] = true;
    while (memchr(star->awaited, true, (size_t)star->ranks)) {
        epf_status status = epf_socket_poll(star->links, star->ranks, star->deadline);
        EPF_TRY(status == EPF_ERROR_TIMEOUT ? name_missing(star, star->awaited) : status);
        for (int rank = 0; rank < star->ranks; rank++)
            if (star->links[rank].revents)
                EPF_TRY(rank == 0 ? admit(star) : hear(star, rank, all, bytes));
    }
    return EPF_OK;
}

// A spoke that cannot be reached is not the others' concern until the next round misses it.
static void answer(epf_star *star, const void *all, size_t bytes) {
    const verdict success = {EPF_OK, 0};
    for (int rank = 1; rank < star->ranks; rank++) {
        int link = star->links[rank].fd;
        if (epf_socket_send(link, &success, sizeof success, patience(star)) == EPF_OK)
            (void)epf_socket_send(link, all, bytes, patience(star));
    }
}

static epf_status lead_round(epf_star *star, void *all, size_t bytes) {
    epf_status status = collect(star, all, bytes);
    epf_close(&star->links[0].fd);
    if (status == EPF_OK)
        answer(star, all, bytes * (size_t)star->ranks);
    for (int rank = 1; status != EPF_OK && rank < star->ranks; rank++)
        if (star->links[rank].fd >= 0)
            send_failure(star->links[rank].fd, status);
    return status;
}

// ---- Both ----

static epf_status follow_round(epf_star *star, const void *mine, void *all, size_t bytes) {
    EPF_TRY(ask(star, mine, bytes));
    return receive_from(star, 0, all, bytes * (size_t)star->ranks);
}

static void close_links(epf_star *star) {
    for (int rank = 0; rank < link_count(star); rank++)
        epf_close(&star->links[rank].fd);
}

// Closing the links tells those who wait for this rank.
static epf_status settle(epf_star *star, epf_status status) {
    if (status != EPF_OK && star->failure == EPF_OK) {
        star->failure = status;
        snprintf(star->message, sizeof star->message, "%s", epf_last_error());
        close_links(star);
    }
    return status;
}

epf_status epf_star_gather(epf_star *star, const void *mine, void *all, size_t bytes) {
    if (star->failure != EPF_OK)
        return EPF_FAIL(star->failure, "the bootstrap failed earlier, so open a new one: %s",
                        star->message);
    star->deadline = epf_now_ns() + star->timeout_ns;
    if (star->rank != 0)
        return settle(star, follow_round(star, mine, all, bytes));
    if (bytes)
        memmove(all, mine, bytes);
    return settle(star, lead_round(star, all, bytes));
}

epf_status epf_star_create(const char *name, int rank, int ranks, int64_t timeout_ns,
                           epf_star **result) {
    epf_star *star = calloc(1, sizeof *star + (size_t)ranks * sizeof star->links[0]);
    *result = star;
    if (!star)
        return epf_system_failure("allocating a bootstrap");
    snprintf(star->name, sizeof star->name, "%s", name);
    star->rank = rank;
    star->ranks = ranks;
    star->timeout_ns = timeout_ns;
    for (int at = 0; at < ranks; at++)
        star->links[at] = (struct pollfd){.fd = -1, .events = POLLIN};
    if (ranks == 1)
        return EPF_OK;
    EPF_TRY(epf_socket_open(&star->links[0].fd));
    return rank == 0 ? epf_socket_listen(star->links[0].fd, name) : EPF_OK;
}

epf_status epf_star_join(epf_star *star, bool patient) {
    star->deadline = epf_now_ns() + star->timeout_ns;
    if (star->rank == 0)
        return settle(star, lead_round(star, NULL, 0));
    epf_status status =
        blame(star, epf_socket_connect(star->links[0].fd, star->name, patient, star->deadline), 0);
    return settle(star, status == EPF_OK ? ask(star, NULL, 0) : status);
}

// The kernel limits the descriptors in flight, so each spoke acknowledges before the next is
// served.
static epf_status deal_descriptors(epf_star *star, int mine, int *all, const bool *wanted) {
    char received = 0;
    all[0] = fcntl(mine, F_DUPFD_CLOEXEC, 0);
    if (all[0] < 0)
        return epf_system_failure("copying a descriptor");
    for (int rank = 1; rank < star->ranks; rank++) {
        EPF_TRY(send_to(star, rank, &received, 1));
        EPF_TRY(receive_descriptor(star, rank, &all[rank]));
    }
    for (int rank = 1; rank < star->ranks; rank++) {
        for (int owner = 0; wanted[rank] && owner < star->ranks; owner++)
            EPF_TRY(send_descriptor(star, rank, all[owner]));
        if (wanted[rank])
            EPF_TRY(receive_from(star, rank, &received, 1));
    }
    return EPF_OK;
}

static epf_status trade_descriptors(epf_star *star, int mine, int *all) {
    char turn = 0;
    EPF_TRY(receive_from(star, 0, &turn, 1));
    EPF_TRY(send_descriptor(star, 0, mine));
    for (int owner = 0; all && owner < star->ranks; owner++)
        EPF_TRY(receive_descriptor(star, 0, &all[owner]));
    return all ? send_to(star, 0, &turn, 1) : EPF_OK;
}

epf_status epf_star_gather_descriptors(epf_star *star, int mine, int *all) {
    bool wanted[EPF_MAX_RANKS] = {false};
    EPF_TRY(epf_star_gather(star, &(bool){all != NULL}, wanted, sizeof(bool)));
    return settle(star, star->rank == 0 && all ? deal_descriptors(star, mine, all, wanted)
                                               : trade_descriptors(star, mine, all));
}

void epf_star_close(epf_star *star) {
    if (star)
        close_links(star);
    free(star);
}
