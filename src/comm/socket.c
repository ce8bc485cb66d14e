#include "comm/socket.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_FLAGS (SOCK_CLOEXEC | SOCK_NONBLOCK)
#define FIRST_RETRY_NS 50000
#define LONGEST_RETRY_NS (20 * EPF_NS_PER_MS)

typedef struct address {
    struct sockaddr_un path;
    socklen_t length;
} address;

static address address_of(const char *name) {
    address result = {.path.sun_family = AF_UNIX};
    int length = snprintf(result.path.sun_path + 1, sizeof result.path.sun_path - 1,
                          "epflow/%u/%.*s", (unsigned)geteuid(), EPF_SOCKET_NAME_BYTES, name);
    result.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    return result;
}

// Abstract names have no permissions, so both ends check who they got.
static bool is_same_user(int link) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    return getsockopt(link, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

epf_status epf_socket_open(int *result) {
    *result = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    return *result < 0 ? epf_system_failure("opening a socket") : EPF_OK;
}

epf_status epf_socket_listen(int listener, const char *name) {
    address place = address_of(name);
    if (bind(listener, (struct sockaddr *)&place.path, place.length) == 0 &&
        listen(listener, EPF_MAX_RANKS) == 0)
        return EPF_OK;
    if (errno == EADDRINUSE)
        return EPF_FAIL(EPF_ERROR_MISMATCH, "another rank 0 is waiting under this name; give each "
                                            "set of ranks a name of its own");
    return epf_system_failure("listening on a socket");
}

epf_status epf_socket_accept(int listener, int *link) {
    *link = accept4(listener, NULL, NULL, SOCKET_FLAGS);
    if (*link < 0 && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
        return epf_system_failure("accepting a connection");
    if (*link >= 0 && !is_same_user(*link))
        epf_close(link);
    return EPF_OK;
}

epf_status epf_socket_connect(int link, const char *name, bool patient, int64_t deadline) {
    address place = address_of(name);
    int64_t pause = FIRST_RETRY_NS;
    while (connect(link, (struct sockaddr *)&place.path, place.length) != 0) {
        bool absent = errno == ECONNREFUSED || errno == ENOENT;
        if (absent && !patient)
            return EPF_ERROR_PEER;
        if (!absent && errno != EAGAIN && errno != EINTR)
            return epf_system_failure("connecting to a socket");
        int64_t left = deadline - epf_now_ns();
        if (left <= 0)
            return EPF_ERROR_TIMEOUT;
        epf_sleep_ns(epf_min(pause, left));
        pause = epf_min(2 * pause, LONGEST_RETRY_NS);
    }
    return is_same_user(link) ? EPF_OK
                              : EPF_FAIL(EPF_ERROR_SYSTEM, "another user listens under this name");
}

epf_status epf_socket_poll(struct pollfd *sockets, int count, int64_t deadline) {
    for (;;) {
        int64_t left = epf_max(deadline - epf_now_ns(), 0);
        struct timespec wait = {left / EPF_NS_PER_SECOND, left % EPF_NS_PER_SECOND};
        int ready = ppoll(sockets, (nfds_t)count, &wait, NULL);
        if (ready >= 0)
            return ready ? EPF_OK : EPF_ERROR_TIMEOUT;
        if (errno != EINTR)
            return epf_system_failure("waiting on a socket");
    }
}

// Moves at least one byte of `message`, in the direction of POLLIN or POLLOUT.
static epf_status move_some(int link, struct msghdr *message, short direction, int64_t deadline,
                            size_t *moved) {
    for (;;) {
        ssize_t count = direction == POLLOUT ? sendmsg(link, message, MSG_NOSIGNAL)
                                             : recvmsg(link, message, MSG_CMSG_CLOEXEC);
        if (count > 0) {
            *moved = (size_t)count;
            return EPF_OK;
        }
        if (count == 0 || errno == EPIPE || errno == ECONNRESET)
            return EPF_ERROR_PEER;
        if (errno != EAGAIN && errno != EINTR)
            return epf_system_failure("talking over a socket");
        EPF_TRY(epf_socket_poll(&(struct pollfd){link, direction, 0}, 1, deadline));
    }
}

static epf_status move_all(int link, char *data, size_t bytes, short direction, int64_t deadline) {
    for (size_t done = 0, moved = 0; done < bytes; done += moved) {
        struct iovec rest = {data + done, bytes - done};
        struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
        EPF_TRY(move_some(link, &message, direction, deadline, &moved));
    }
    return EPF_OK;
}

epf_status epf_socket_send(int link, const void *data, size_t bytes, int64_t deadline) {
    return move_all(link, (char *)data, bytes, POLLOUT, deadline);
}

epf_status epf_socket_receive(int link, void *data, size_t bytes, int64_t deadline) {
    return move_all(link, data, bytes, POLLIN, deadline);
}

// A descriptor rides on one byte of data.
static epf_status move_descriptor(int link, int *descriptor, short direction, int64_t deadline) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    char byte = 0;
    struct iovec data = {&byte, 1};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;
    if (direction == POLLOUT) {
        header->cmsg_len = CMSG_LEN(sizeof(int));
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(header), descriptor, sizeof(int));
    }
    size_t moved = 0;
    EPF_TRY(move_some(link, &message, direction, deadline, &moved));
    if (header->cmsg_type != SCM_RIGHTS || header->cmsg_len != CMSG_LEN(sizeof(int))) {
        // The kernel drops a descriptor for which the process has no room.
        errno = EMFILE;
        return epf_system_failure("receiving a descriptor");
    }
    memcpy(descriptor, CMSG_DATA(header), sizeof(int));
    return EPF_OK;
}

epf_status epf_socket_send_descriptor(int link, int descriptor, int64_t deadline) {
    return move_descriptor(link, &descriptor, POLLOUT, deadline);
}

epf_status epf_socket_receive_descriptor(int link, int *descriptor, int64_t deadline) {
    return move_descriptor(link, descriptor, POLLIN, deadline);
}
