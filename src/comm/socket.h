// Unix sockets between the processes of one user. Their names are abstract, so that they vanish
// with their owners. Deadlines are times of epf_now_ns.
//
// EPF_ERROR_TIMEOUT and EPF_ERROR_PEER (the other end has closed) come with no message, since only
// the caller knows who was meant to be there.
#ifndef EPF_COMM_SOCKET_H
#define EPF_COMM_SOCKET_H

#include "comm/system.h"

#include <poll.h>

#define EPF_SOCKET_NAME_BYTES 80

epf_status epf_socket_open(int *result);

epf_status epf_socket_listen(int listener, const char *name);
// Gives -1 if nobody is waiting, or another user was.
epf_status epf_socket_accept(int listener, int *link);
// If nobody listens, a `patient` call keeps trying, and any other gives EPF_ERROR_PEER.
epf_status epf_socket_connect(int link, const char *name, bool patient, int64_t deadline);

epf_status epf_socket_poll(struct pollfd *sockets, int count, int64_t deadline);

epf_status epf_socket_send(int link, const void *data, size_t bytes, int64_t deadline);
epf_status epf_socket_receive(int link, void *data, size_t bytes, int64_t deadline);

epf_status epf_socket_send_descriptor(int link, int descriptor, int64_t deadline);
epf_status epf_socket_receive_descriptor(int link, int *descriptor, int64_t deadline);

#endif
