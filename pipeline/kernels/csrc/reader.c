#include "reader.h"

#include <stdlib.h>

enum { ALIGNMENT = 4096, MOST_SHARED_BYTES = 32 << 20 };

typedef struct {
    Reader *reader;
    Thread thread;
    uint8_t *buffer, *own; /* its share of the reader's memory, until a piece outgrows that */
    size_t bytes;
} Hand;

struct Reader {
    const Kernels *kernels;
    size_t chunk;
    uint8_t *memory; /* on huge pages, a piece is one segment for the drive, and not dozens */
    Lock lock;
    Signal work, ended;
    struct {
        Fill *first, **end;
        int running;
    } queues[2]; /* by whether they prefetch */
    bool stopping;
    int reading, count;
    double reading_since;
    Totals totals;
    Hand threads[];
};

static size_t aligned_up(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static Fill *next_fill(const Reader *r) {
    if (r->queues[false].first) return r->queues[false].first;
    bool idle = !r->queues[false].running && r->queues[true].running < (r->count + 1) / 2;
    return idle ? r->queues[true].first : NULL;
}

/* One thread, which wakes the next if work is left. */
static void wake(Reader *r) {
    if (next_fill(r)) signal_one(&r->work);
}

static bool is_queued(const Fill *f) { return f->at < f->count; }

static void enqueue(Reader *r, Fill *f) {
    *r->queues[f->prefetch].end = f;
    r->queues[f->prefetch].end = &f->next;
    f->next = NULL;
}

static void dequeue(Reader *r, Fill *f) {
    Fill **link = &r->queues[f->prefetch].first;
    while (*link != f) link = &(*link)->next;
    if (!(*link = f->next)) r->queues[f->prefetch].end = link;
}

/* Begins no more of its pieces. Its owner may free it as soon as it has an outcome. */
static void settle(Reader *r, Fill *f) {
    if (is_queued(f)) {
        dequeue(r, f);
        f->at = f->count;
        if (!f->trouble) f->trouble = DROPPED;
    }
    if (f->running) return;
    f->outcome = f->trouble ? f->trouble : FILLED;
    signal_all(&r->ended);
}

/* Whole panels, alike in number, that fit a chunk wherever they start. */
static int piece_rows(const Reader *r, const Matrix *m) {
    size_t fit = (r->chunk - ALIGNMENT) / (PANEL * stored_row_bytes(m));
    int panels = ceil_div(m->rows, PANEL);
    int pieces = fit >= (size_t)panels ? 1 : ceil_div(panels, most((int)fit, 1));
    return ceil_div(panels, pieces) * PANEL;
}

/* NULL unless every byte arrived. */
static const uint8_t *read_bytes(Hand *t, File file, int64_t offset, size_t bytes) {
    size_t lead = (size_t)(offset % ALIGNMENT), padded = aligned_up(lead + bytes);
    if (padded > t->bytes) {
        aligned_free(t->own);
        t->buffer = t->own = aligned_new(ALIGNMENT, padded);
        t->bytes = t->own ? padded : 0;
        if (!t->own) return NULL;
    }
    for (size_t done = 0; done < lead + bytes;) {
        size_t asked = padded - done < t->reader->chunk ? padded - done : t->reader->chunk;
        int64_t got = file_read(file, t->buffer + done, asked, offset - lead + done);
        if (got < 0 || ((size_t)got < asked && done + (size_t)got < lead + bytes)) return NULL;
        done += (size_t)got;
    }
    return t->buffer + lead;
}

/* Takes the fill's next piece. The lock is held before and after. */
static void run_piece(Hand *t, Fill *f) {
    Reader *r = t->reader;
    Placement p = f->placements[f->at];
    int first = f->row, rows = least(piece_rows(r, p.matrix), p.matrix->rows - first);
    size_t row_bytes = stored_row_bytes(p.matrix);
    bool prefetch = f->prefetch;
    if ((f->row += rows) == p.matrix->rows) {
        f->row = 0;
        if (++f->at == f->count) dequeue(r, f);
    }
    f->running++;
    r->queues[prefetch].running++;
    if (!r->reading++) r->reading_since = wall_seconds();
    bool more = next_fill(r);
    lock_give(&r->lock);
    if (more) signal_one(&r->work);

    const uint8_t *stored = read_bytes(t, p.file, p.offset + first * row_bytes, rows * row_bytes);
    lock_take(&r->lock);
    if (!--r->reading) r->totals.read_s += wall_seconds() - r->reading_since;
    lock_give(&r->lock);
    double began = thread_seconds();
    if (stored) matrix_load(r->kernels, p.matrix, first, rows, stored);
    double spent = thread_seconds() - began;

    lock_take(&r->lock);
    r->totals.repack_s += spent;
    r->totals.bytes += stored ? (int64_t)(rows * row_bytes) : 0;
    r->queues[prefetch].running--;
    f->running--;
    if (!stored && !f->trouble) f->trouble = FAILED;
    if (f->trouble || !is_queued(f)) settle(r, f);
}

static void serve(void *argument) {
    Hand *t = argument;
    Reader *r = t->reader;
    lock_take(&r->lock);
    while (!r->stopping) {
        Fill *fill = next_fill(r);
        if (fill) run_piece(t, fill);
        else signal_await(&r->work, &r->lock);
    }
    lock_give(&r->lock);
}

Reader *reader_new(const Kernels *kernels, size_t chunk, int threads) {
    size_t each = aligned_up(MOST_SHARED_BYTES / (size_t)threads);
    if (chunk < each) each = chunk;
    size_t bytes = (each * threads + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    Reader *r = calloc(1, sizeof *r + sizeof(Hand) * threads);
    if (!r) return NULL;
    r->kernels = kernels;
    r->chunk = chunk;
    for (int i = 0; i < 2; i++) r->queues[i].end = &r->queues[i].first;
    lock_init(&r->lock);
    signal_init(&r->work);
    signal_init(&r->ended);
    r->memory = aligned_new(HUGE_PAGE, bytes);
    lock_take(&r->lock);
    for (; r->memory && r->count < threads; r->count++) {
        Hand *t = &r->threads[r->count];
        *t = (Hand){.reader = r, .buffer = r->memory + each * r->count, .bytes = each};
        if (!thread_start(&t->thread, serve, t)) break;
    }
    lock_give(&r->lock);
    if (r->count == threads) return r;
    reader_free(r);
    return NULL;
}

void reader_stop(Reader *r) {
    lock_take(&r->lock);
    bool stopped = r->stopping;
    r->stopping = true;
    for (int i = 0; i < 2; i++)
        while (r->queues[i].first) settle(r, r->queues[i].first);
    signal_all(&r->work);
    lock_give(&r->lock);
    if (stopped) return;
    for (int i = 0; i < r->count; i++) {
        thread_join(&r->threads[i].thread);
        aligned_free(r->threads[i].own);
    }
    aligned_free(r->memory);
}

void reader_free(Reader *r) {
    reader_stop(r);
    signal_free(&r->work);
    signal_free(&r->ended);
    lock_free(&r->lock);
    free(r);
}

Totals reader_totals(Reader *r) {
    lock_take(&r->lock);
    Totals totals = r->totals;
    lock_give(&r->lock);
    return totals;
}

void fill_start(Reader *r, Fill *f) {
    lock_take(&r->lock);
    if (is_queued(f)) enqueue(r, f);
    if (r->stopping || !is_queued(f)) settle(r, f);
    bool first = next_fill(r) == f; /* or else a thread is on its way already */
    lock_give(&r->lock);
    if (first) signal_one(&r->work);
}

void fill_hurry(Reader *r, Fill *f) {
    lock_take(&r->lock);
    if (f->prefetch && is_queued(f)) {
        dequeue(r, f);
        f->prefetch = false;
        enqueue(r, f);
        wake(r);
    }
    lock_give(&r->lock);
}

void fill_drop(Reader *r, Fill *f) {
    lock_take(&r->lock);
    if (is_queued(f)) {
        settle(r, f);
        wake(r);
    }
    lock_give(&r->lock);
}

void fill_await(Reader *r, Fill *f) {
    lock_take(&r->lock);
    while (f->outcome == FILLING) signal_await(&r->ended, &r->lock);
    lock_give(&r->lock);
}
