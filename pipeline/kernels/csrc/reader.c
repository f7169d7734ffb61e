#include "reader.h"

#include <stdlib.h>

enum { ALIGNMENT = 4096, MOST_SHARED_BYTES = 32 << 20 };

/* What each thread has to itself. */
typedef struct {
    Fill *fill;    /* whose piece it runs */
    bool prefetch; /* whether that piece began as one */
    uint8_t *buffer, *own; /* its share of the reader's memory, until a piece outgrows that */
    size_t bytes;
} Worker;

struct Reader {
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
    Worker threads[];
};

static size_t aligned_up(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static Fill *next_fill(const Reader *r) {
    if (r->queues[false].first) return r->queues[false].first;
    bool idle = !r->queues[false].running && r->queues[true].running < (r->count + 1) / 2;
    return idle ? r->queues[true].first : NULL;
}

/* Wakes one thread, which wakes the next if work is left. */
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
static const uint8_t *read_bytes(Reader *r, Worker *t, File file, int64_t offset, size_t bytes) {
    size_t lead = (size_t)(offset % ALIGNMENT), padded = aligned_up(lead + bytes);
    if (padded > t->bytes) {
        aligned_free(t->own);
        t->buffer = t->own = aligned_new(ALIGNMENT, padded);
        t->bytes = t->own ? padded : 0;
        if (!t->own) return NULL;
    }
    for (size_t done = 0; done < lead + bytes;) {
        size_t asked = padded - done < r->chunk ? padded - done : r->chunk;
        int64_t got = file_read(file, t->buffer + done, asked, offset - lead + done);
        if (got < 0 || ((size_t)got < asked && done + (size_t)got < lead + bytes)) return NULL;
        done += (size_t)got;
    }
    return t->buffer + lead;
}

/* The lock is held before, and not after. `f->at` is already past the piece. */
static void begin_piece(Reader *r, Worker *t, Fill *f) {
    if (!is_queued(f)) dequeue(r, f);
    t->fill = f;
    t->prefetch = f->prefetch;
    f->running++;
    r->queues[f->prefetch].running++;
    bool more = next_fill(r);
    lock_give(&r->lock);
    if (more) signal_one(&r->work);
}

/* The lock is held. */
static void end_piece(Reader *r, Worker *t, bool succeeded) {
    Fill *f = t->fill;
    t->fill = NULL;
    r->queues[t->prefetch].running--;
    f->running--;
    if (!succeeded && !f->trouble) f->trouble = FAILED;
    if (f->trouble || !is_queued(f)) settle(r, f);
}

/* Reads and repacks the next rows of the fill's matrices. The lock is held before and after. */
static void fill_rows(Reader *r, Worker *t, Fill *f) {
    Placement p = f->placements[f->at];
    int first = f->row, rows = least(piece_rows(r, p.matrix), p.matrix->rows - first);
    size_t row_bytes = stored_row_bytes(p.matrix), bytes = rows * row_bytes;
    if ((f->row += rows) == p.matrix->rows) {
        f->row = 0;
        f->at++;
    }
    if (!r->reading++) r->reading_since = wall_seconds();
    begin_piece(r, t, f);

    const uint8_t *stored = read_bytes(r, t, p.file, p.offset + first * row_bytes, bytes);
    lock_take(&r->lock);
    if (!--r->reading) r->totals.read_s += wall_seconds() - r->reading_since;
    lock_give(&r->lock);
    double began = thread_seconds();
    if (stored) matrix_load(f->kernels, p.matrix, first, rows, stored);
    double spent = thread_seconds() - began;

    lock_take(&r->lock);
    r->totals.repack_s += spent;
    r->totals.bytes += stored ? (int64_t)bytes : 0;
    end_piece(r, t, stored != NULL);
}

int64_t reader_serve(Reader *r, int thread) {
    Worker *t = &r->threads[thread];
    lock_take(&r->lock);
    while (!r->stopping) {
        Fill *f = next_fill(r);
        if (!f) signal_await(&r->work, &r->lock);
        else if (f->placements) fill_rows(r, t, f);
        else {
            f->at++;
            begin_piece(r, t, f);
            return f->ticket;
        }
    }
    lock_give(&r->lock);
    return -1;
}

void reader_end_piece(Reader *r, int thread, bool succeeded) {
    lock_take(&r->lock);
    if (r->threads[thread].fill) end_piece(r, &r->threads[thread], succeeded);
    lock_give(&r->lock);
}

Reader *reader_new(size_t chunk, int threads) {
    size_t each = aligned_up(MOST_SHARED_BYTES / (size_t)threads);
    if (chunk < each) each = chunk;
    Reader *r = calloc(1, sizeof *r + sizeof(Worker) * threads);
    if (!r) return NULL;
    r->memory = aligned_new(HUGE_PAGE, (each * threads + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE);
    if (!r->memory) {
        free(r);
        return NULL;
    }
    r->chunk = chunk;
    r->count = threads;
    for (int i = 0; i < threads; i++)
        r->threads[i] = (Worker){.buffer = r->memory + each * i, .bytes = each};
    for (int i = 0; i < 2; i++) r->queues[i].end = &r->queues[i].first;
    lock_init(&r->lock);
    signal_init(&r->work);
    signal_init(&r->ended);
    return r;
}

void reader_stop(Reader *r) {
    lock_take(&r->lock);
    r->stopping = true;
    for (int i = 0; i < 2; i++)
        while (r->queues[i].first) settle(r, r->queues[i].first);
    signal_all(&r->work);
    lock_give(&r->lock);
}

void reader_free(Reader *r) {
    for (int i = 0; i < r->count; i++) aligned_free(r->threads[i].own);
    aligned_free(r->memory);
    signal_free(&r->work);
    signal_free(&r->ended);
    lock_free(&r->lock);
    free(r);
}

int reader_threads(const Reader *r) { return r->count; }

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
