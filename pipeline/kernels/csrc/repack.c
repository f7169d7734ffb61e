/* Stored rows to panels. The result is the same for every instruction set. */
#include <stdlib.h>
#include <string.h>

#include "weight_types.h"

enum { MAX_CHUNK_BYTES = 256 }; /* as stored */

size_t stored_row_bytes(const Matrix *m) {
    return (size_t)(m->columns / m->type->columns) * (size_t)m->type->bytes;
}

static size_t count_blocks(const Matrix *m, int panels) {
    return (size_t)panels * (size_t)ceil_div(m->columns, BLOCK);
}

/* An odd number of cache lines, so that the stripes fall in different cache sets. */
ALWAYS_INLINE size_t stripe_bytes(const Matrix *m, int panels) {
    FormId id = m->type->form;
    size_t blocks = count_blocks(m, panels);
    size_t bytes = is_float(id) ? blocks * BLOCK * PANEL * float_bytes(id) / STRIPES
                                : (blocks + STRIPES - 1) / STRIPES * block_bytes(FORMS[id]);
    return ((bytes + 63) / 64 | 1) * 64;
}

static size_t packed_bytes(const Matrix *m, int panels) {
    FormId id = m->type->form;
    size_t headers =
        is_float(id) ? 0
                     : count_blocks(m, panels) / chunk_blocks(FORMS[id]) * header_bytes(FORMS[id]);
    return STRIPES * stripe_bytes(m, panels) + headers;
}

static Panel first_panel(const Matrix *m, uint8_t *data, int panels) {
    size_t stripe = stripe_bytes(m, panels);
    return (Panel){data, data + STRIPES * stripe, stripe, 0, m->points};
}

static int count_panels(const Matrix *m) { return 2 * ceil_div(m->rows, 2 * PANEL); }

size_t matrix_bytes(const Matrix *m) { return packed_bytes(m, count_panels(m)); }

/* One panel, of which only `rows` are stored. What it lacks is packed as zeros.
 *
 * Rows that a drive has just written are in no cache, and 16 short strides are no pattern to the
 * processor. So the next panel's are asked for, end to end. */
static void pack_panel(const Kernels *kernels, const Matrix *m, const uint8_t *stored, int rows,
                       Panel panel) {
    size_t row_bytes = stored_row_bytes(m);
    int blocks = most(m->type->columns / BLOCK, 1);
    size_t step = (size_t)blocks * BLOCK / m->type->columns * m->type->bytes;
    for (size_t at = 0, block = 0; at < row_bytes; at += step, block += blocks) {
        if (rows == PANEL && at + step <= row_bytes) {
            for (size_t ahead = 0; ahead < PANEL * step; ahead += 64)
                __builtin_prefetch(stored + PANEL * (row_bytes + at) + ahead, 0, 2);
            kernels->pack(m->type->form, stored + at, row_bytes, panel, (int)block);
            continue;
        }
        uint8_t padded[PANEL][MAX_CHUNK_BYTES] = {0};
        for (int r = 0; r < rows; r++)
            memcpy(padded[r], stored + r * row_bytes + at, least((int)step, (int)(row_bytes - at)));
        kernels->pack(m->type->form, padded[0], sizeof *padded, panel, (int)block);
    }
}

void matrix_load(const Kernels *kernels, const Matrix *m, int first, int count,
                 const uint8_t *stored) {
    int padding = count && first + count == m->rows ? count_panels(m) * PANEL - m->rows : 0;
    size_t row_bytes = stored_row_bytes(m);
    Panel panel = first_panel(m, m->data, count_panels(m));
    for (int done = 0; done < count + padding; done += PANEL) {
        int rows = most(least(count - done, PANEL), 0);
        panel.first = count_blocks(m, (first + done) / PANEL);
        pack_panel(kernels, m, rows ? stored + done * row_bytes : NULL, rows, panel);
    }
}

void matrix_panels(const Matrix *m, int pair, Panel out[2]) {
    out[0] = first_panel(m, m->data, count_panels(m));
    out[0].first = count_blocks(m, 2 * pair);
    out[1] = out[0];
    out[1].first += count_blocks(m, 1);
}

GpuLayout gpu_layout(const WeightType *type) {
    if (is_float(type->form)) return (GpuLayout){BLOCK * PANEL * type->bytes, 0, 1};
    if (has_grid(type->form)) return (GpuLayout){0, PANEL * type->bytes, 8};
    Form f = FORMS[type->form];
    return (GpuLayout){block_bytes(f), header_bytes(f), chunk_blocks(f)};
}

static size_t gpu_panel_bytes(const Matrix *m) {
    GpuLayout l = gpu_layout(m->type);
    return count_blocks(m, 1) * l.block_bytes +
           count_blocks(m, 1) / l.chunk_blocks * l.header_bytes;
}

size_t gpu_matrix_bytes(const Matrix *m) { return ceil_div(m->rows, PANEL) * gpu_panel_bytes(m); }

/* Takes `unit` bytes of each of a panel's rows in turn. */
ALWAYS_INLINE void interleave(const uint8_t *stored, int rows, size_t row_bytes, size_t unit,
                              uint8_t *out) {
    size_t at = 0;
    for (; at + unit <= row_bytes; at += unit, out += PANEL * unit)
        for (int r = 0; r < rows; r++) memcpy(out + r * unit, stored + r * row_bytes + at, unit);
    for (int r = 0; at < row_bytes && r < rows; r++)
        memcpy(out + r * unit, stored + r * row_bytes + at, row_bytes - at);
}

bool gpu_matrix_load(const Kernels *kernels, const Matrix *m, const uint8_t *stored) {
    uint8_t *scratch = malloc(packed_bytes(m, 1)), *out = m->data;
    if (!scratch) return false;
    size_t row_bytes = stored_row_bytes(m), panel_bytes = gpu_panel_bytes(m);
    for (int first = 0; first < m->rows; first += PANEL, out += panel_bytes) {
        const uint8_t *from = stored + first * row_bytes;
        int rows = least(PANEL, m->rows - first);
        memset(out, 0, panel_bytes);
        if (is_float(m->type->form)) interleave(from, rows, row_bytes, 4, out);
        else if (has_grid(m->type->form))
            interleave(from, rows, row_bytes, (size_t)m->type->bytes, out);
        else {
            Form f = FORMS[m->type->form];
            Panel panel = first_panel(m, scratch, 1);
            pack_panel(kernels, m, from, rows, panel);
            size_t size = (size_t)block_bytes(f), at = 0;
            for (int b = 0; b < m->columns / BLOCK; b++, at += size)
                memcpy(out + at, block_at(f, panel, b), size);
            memcpy(out + at, panel.headers, panel_bytes - at);
        }
    }
    free(scratch);
    return true;
}
