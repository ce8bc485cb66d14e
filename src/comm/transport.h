// What a network transport does for the exchange: it moves blocks of bytes between ranks, and knows
// nothing of what they hold. A plug-in calls nothing in the library but through its context.
#ifndef EPF_COMM_TRANSPORT_H
#define EPF_COMM_TRANSPORT_H

#include "core/common.h"

EPF_BEGIN_C

typedef struct epf_message {
    int32_t peer;
    char *data;
    int64_t bytes; // never 0
} epf_message;

// All ranks start the same batches in the same order. Within one, the n-th send to a peer matches
// that peer's n-th receive from this rank, which has the same size unless the transport
// `allows_short_sends`. It has at most twice as many sends, and receives, as there are ranks.
typedef struct epf_send_batch {
    const epf_message *sends, *receives;
    int32_t send_count, receive_count;
} epf_send_batch;

typedef enum epf_async_cause {
    EPF_ASYNC_NONE,
    EPF_ASYNC_TIMEOUT, // the deadline passed, or the connection was lost
    EPF_ASYNC_ABORTED
} epf_async_cause;

// How a transport tells that it has given up. In host memory that the device maps.
typedef struct epf_async_error {
    // An epf_async_cause. The transport releases it after `silent`, and before the work that
    // follows `finish` can run; that work acquires it. The exchange raises it too, once the rank
    // has failed for good. Only a reset clears it.
    uint64_t cause;
    // The peers that it still awaited. One that cannot tell sets all that it had messages from.
    uint8_t silent[EPF_MAX_RANKS];
} epf_async_error;

// A rank's surroundings. They last until `close` returns.
typedef struct epf_transport_ctx epf_transport_ctx;
struct epf_transport_ctx {
    int32_t rank, ranks;
    int32_t device;       // current during every call
    const int32_t *nodes; // [ranks], on the host
    void *communicator;   // the config's
    int64_t memory_bytes; // of messages, or with a link of a segment; the same on every rank
    // Mapped like `async_error`, at the same address on the host and the device. Any host thread
    // writes these two words, so read them relaxed each time.
    const uint64_t *timeout_ns, *aborted;
    epf_async_error *async_error;

    __attribute__((format(printf, 1, 2))) void (*set_message)(const char *format, ...);
    // Collective, and only during `open` and `reset`. Fails on all ranks unless every `status` is
    // EPF_OK; otherwise points `all` at every rank's `bytes` (0 to 512), until the next call. After
    // a failure here, the transport fails too.
    epf_status (*gather)(const epf_transport_ctx *ctx, epf_status status, const void *mine,
                         size_t bytes, const void **all);
    // For a wait on the calling thread, between two looks; `*began` is 0 at first. It yields or
    // naps, and gives a cause once the wait must end.
    epf_async_cause (*pause)(const epf_transport_ctx *ctx, int64_t *began);
    // May be NULL. After a pause: `peer` was still awaited during it.
    void (*count_wait)(const epf_transport_ctx *ctx, int peer, int64_t began);
    struct epf_bootstrap_session *session; // the library's own; set during `open` and `reset`
};

typedef struct epf_transport_ops {
    const char *version; // EPF_VERSION_TEXT, which a plug-in must share with the library
    // A receive may be longer than its send. Only for a transport whose memory is the host's.
    bool allows_short_sends;
    // Set if the exchange's own kernels drive the network (exchange/gpu_initiated/link.h). There
    // are then no send batches, and `reset` must be given: once it has returned on all ranks,
    // all puts and weak signals have landed.
    const struct epf_link_ops *link;

    // Optional: why the library that was found at run time will not do, or NULL if it will.
    const char *(*why_unusable)(void);

    // Collective. `*state` is closed even after a failure, unless it is left NULL.
    epf_status (*open)(const epf_transport_ctx *ctx, void **state);
    // Optional and collective, with no rank's work running: forgets all earlier batches. Without
    // it, a reset closes the transport and opens it again.
    epf_status (*reset)(void *state);
    // Local. False if the transport may yet touch the messages' memory, which is then never freed.
    bool (*close)(void *state);

    // One batch is under way at a time. It begins after the work that is on `stream`, and its
    // memory is the transport's until `finish`. Work put on `stream` after that may overwrite what
    // was sent, and sees what was received, unless `async_error` is set. Once it is, neither waits
    // for any peer. Both may be called under graph capture.
    epf_status (*start)(void *state, const epf_send_batch *batch, epf_stream stream);
    epf_status (*finish)(void *state, epf_stream stream);
} epf_transport_ops;

// A plug-in, libepflow-NAME.so, exports its table under this name.
#define EPF_PLUGIN_SYMBOL "epf_transport_plugin"

EPF_END_C
#endif
