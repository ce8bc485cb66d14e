// Streams, and the scheduler that runs their work. Any thread may call these.
#ifndef EPF_TESTS_EMULATED_STREAM_H
#define EPF_TESTS_EMULATED_STREAM_H

#include "block.h"

typedef struct emulated_stream emulated_stream;

// Passed once the stream has completed so many operations. Without a stream it has been passed.
typedef struct emulated_mark {
    emulated_stream *stream;
    uint64_t operations;
} emulated_mark;

typedef enum emulated_operation_kind {
    EMULATED_LAUNCH,
    EMULATED_COPY,
    EMULATED_FILL,
    EMULATED_WAIT,
    EMULATED_TIMESTAMP // stores the host's time at `to`, as an int64_t of nanoseconds
} emulated_operation_kind;

// It holds no pointer into itself, so that a graph can copy it.
typedef struct emulated_operation {
    struct emulated_operation *next;
    emulated_operation_kind kind;
    emulated_grid grid;
    void *to;
    const void *from; // NULL for `data`
    size_t bytes;
    int byte;
    emulated_mark awaited;
    // A launch's arguments, each at the next multiple of the alignment, or the bytes to copy.
    size_t data_bytes;
    _Alignas(128) char data[];
} emulated_operation;

// A copy of `fields`, with room for its `data_bytes`. It is released with free.
emulated_operation *emulated_operation_create(const emulated_operation *fields);
// Where the argument after `count` others lies in `data`.
size_t emulated_argument_offset(const emulated_signature *signature, int count);

emulated_stream *emulated_stream_create(void);
// Its work still completes, and its marks stay valid.
void emulated_stream_destroy(emulated_stream *stream);
// Takes the operation.
void emulated_stream_submit(emulated_stream *stream, emulated_operation *operation);
emulated_mark emulated_stream_end(emulated_stream *stream);

bool emulated_has_passed(emulated_mark mark);
void emulated_await(emulated_mark mark);
void emulated_await_all_streams(void);

#endif
