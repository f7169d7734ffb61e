/* Stored rows to panels. The result is the same for every instruction set. */
#include <stdlib.h>
#include <string.h>

#include "weight_types.h"

enum { MAX_CHUNK_BYTES = 256 }; /* as stored */

/* Of a quantised type. */
static Form form_of(const WeightType *type) {
    Form f = FORMS[type->form];
    f.affine = type->affine;
    return f;
}

/* Whether a stored row has all its codes first, rather than whole blocks. */
static bool has_scales_apart(FormId id) {
    return id == FORM_INT4 || id == FORM_INT8 || id == FORM_NVFP4;
}

static size_t row_scale_bytes(const Matrix *m) {
    return scales_rows(m->type->form) ? sizeof(float) : 0;
}

size_t stored_row_bytes(const Matrix *m) {
    return (size_t)(m->columns / m->type->columns) * (size_t)m->type->bytes + row_scale_bytes(m);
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

static size_t all_header_bytes(const Matrix *m, int panels) {
    if (is_float(m->type->form)) return 0;
    Form f = form_of(m->type);
    return (count_blocks(m, panels) >> chunk_span(f)) * header_bytes(f);
}

static size_t packed_bytes(const Matrix *m, int panels) {
    return STRIPES * stripe_bytes(m, panels) + all_header_bytes(m, panels) +
           (size_t)panels * PANEL * row_scale_bytes(m);
}

/* Panel `number` of the `panels` that lie in `data`. */
static Panel panel_in(const Matrix *m, uint8_t *data, int panels, int number) {
    size_t stripe = stripe_bytes(m, panels);
    uint8_t *headers = data + STRIPES * stripe;
    float *scales = NULL;
    if (row_scale_bytes(m))
        scales = (float *)(headers + all_header_bytes(m, panels)) + number * PANEL;
    return (Panel){data,      headers, stripe,         count_blocks(m, number),
                   m->points, scales,  m->type->affine};
}

static int count_panels(const Matrix *m) { return 2 * ceil_div(m->rows, 2 * PANEL); }

size_t matrix_bytes(const Matrix *m) { return packed_bytes(m, count_panels(m)); }

/* `count` fields of `size` bytes, end to end in each stored row, go to as many headers. */
ALWAYS_INLINE void deal_fields(const uint8_t *stored, int rows, size_t row_bytes, int size,
                               int count, uint8_t *to, size_t apart) {
    for (int i = 0; i < count; i++, stored += size, to += apart) {
        for (int r = 0; r < rows; r++) memcpy(to + r * size, stored + r * row_bytes, size);
        if (rows < PANEL) memset(to + rows * size, 0, (size_t)(PANEL - rows) * size);
    }
}

static void put_fields(const uint8_t *stored, int rows, size_t row_bytes, int size, int count,
                       uint8_t *to, size_t apart) {
    if (size == 1) deal_fields(stored, rows, row_bytes, 1, count, to, apart);
    if (size == 2) deal_fields(stored, rows, row_bytes, 2, count, to, apart);
    if (size == 4) deal_fields(stored, rows, row_bytes, 4, count, to, apart);
}

/* An E4M3 float with no sign, as forms.h keeps it. That bit goes to the exponent, so that none is
 * subnormal: those from 1 to 7 move up by as many places as they lack. */
ALWAYS_INLINE uint8_t normalised(uint8_t e4m3) {
    uint8_t n = e4m3 & 127;
    return (uint8_t)(n >= 8 ? n + 24 : n >= 4 ? 2 * n + 16 : n >= 2 ? 4 * n + 8 : 8 * n);
}

/* What follows the codes in a panel's stored rows, from `stored` on. */
static void pack_scales(const Matrix *m, const uint8_t *stored, int rows, Panel panel) {
    Form f = form_of(m->type);
    size_t row_bytes = stored_row_bytes(m), apart = (size_t)header_bytes(f);
    int count = m->columns / m->type->columns, size = f.scaling == E4M3 ? 2 : scale_size(f.affine);
    uint8_t *headers = header_at(f, panel, 0);
    put_fields(stored, rows, row_bytes, size, count, headers, apart);
    if (f.scaling == E4M3)
        for (size_t i = 0; i < count * apart; i++) headers[i] = normalised(headers[i]);
    stored += rows ? count * size : 0;
    if (panel.row_scales) put_fields(stored, rows, row_bytes, 4, 1, (uint8_t *)panel.row_scales, 0);
    else
        put_fields(stored, rows, row_bytes, offset_size(f.affine), count, headers + PANEL * size,
                   apart);
}

/* One panel, of which only `rows` are stored. What it lacks is packed as zeros.
 *
 * Rows that a drive has just written are in no cache, and 16 short strides are no pattern to the
 * processor. So the next panel's are asked for, end to end. */
static void pack_panel(const Kernels *kernels, const Matrix *m, const uint8_t *stored, int rows,
                       Panel panel) {
    size_t row_bytes = stored_row_bytes(m), end = row_bytes;
    int blocks = most(m->type->columns / BLOCK, 1);
    size_t step = (size_t)blocks * BLOCK / m->type->columns * m->type->bytes;
    if (has_scales_apart(m->type->form)) {
        blocks = 1, step = (size_t)FORMS[m->type->form].bits * BLOCK / 8;
        end = count_blocks(m, 1) * step;
        pack_scales(m, rows ? stored + end : NULL, rows, panel);
    }
    for (size_t at = 0, block = 0; at < end; at += step, block += blocks) {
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
    for (int done = 0; done < count + padding; done += PANEL) {
        int rows = most(least(count - done, PANEL), 0);
        Panel panel = panel_in(m, m->data, count_panels(m), (first + done) / PANEL);
        pack_panel(kernels, m, rows ? stored + done * row_bytes : NULL, rows, panel);
    }
}

void matrix_panels(const Matrix *m, int pair, Panel out[2]) {
    out[0] = panel_in(m, m->data, count_panels(m), 2 * pair);
    out[1] = out[0];
    out[1].first += count_blocks(m, 1);
    if (out[1].row_scales) out[1].row_scales += PANEL;
}

GpuLayout gpu_layout(const WeightType *type) {
    if (is_float(type->form)) return (GpuLayout){BLOCK * PANEL * type->bytes, 0, 1};
    if (has_grid(type->form)) return (GpuLayout){0, PANEL * type->bytes, 8};
    Form f = form_of(type);
    return (GpuLayout){block_bytes(f), header_bytes(f), chunk_blocks(f)};
}

static size_t gpu_panel_bytes(const Matrix *m) {
    GpuLayout l = gpu_layout(m->type);
    return count_blocks(m, 1) * l.block_bytes +
           count_blocks(m, 1) / l.chunk_blocks * l.header_bytes + PANEL * row_scale_bytes(m);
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
            Form f = form_of(m->type);
            Panel panel = panel_in(m, scratch, 1, 0);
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
