/* The fastest plain read of memory that we know of: the ceiling that decode is held against. */
#include <stdatomic.h>

#include "ops.h"
#include "prefetch.h"

enum { PIECE = 4 << 20, STRIPE = PIECE / STRIPES - 576, STEP = 128, AHEAD = 512 };

typedef struct {
    const uint8_t *data;
    atomic_uint_least64_t sum;
} Job;

static void read_piece(void *argument, int piece, __attribute__((unused)) int thread) {
    Job *job = argument;
    const uint8_t *data = job->data + (size_t)piece * PIECE;
    uint64_t sum = 0;
    for (size_t i = 0; i < PIECE / STRIPES; i += STEP)
        for (size_t stripe = 0; stripe < STRIPES; stripe++)
            for (size_t line = 0; line < STEP; line += 64) {
                const uint8_t *at = data + stripe * STRIPE + i + line;
                prefetch_weights(at, AHEAD, 1);
                sum += *at;
            }
    job->sum += sum;
}

uint64_t op_read_memory(Context *context, const uint8_t *data, size_t bytes) {
    Job job = {.data = data};
    pool_run(context->pool, (int)(bytes / PIECE), read_piece, &job);
    return job.sum;
}
