/* Stored rows to panels. The result is the same for every instruction set. */
#include <string.h>

#include "weight_types.h"

/* Puts `width` bits of each of a block's 32 codes, from bit `from` up, into one row's planes. */
ALWAYS_INLINE void put_planes(uint8_t *planes, const uint8_t *codes, int width, int from) {
    uint32_t steps[STEPS];
    memcpy(steps, codes, sizeof steps);
    for (int plane = 0; plane < width; plane++) {
        uint32_t word = 0, mask = ((1u << width) - 1) * 0x01010101;
        for (int i = 0; i < 8 / width; i++)
            word |= (steps[plane * 8 / width + i] >> from & mask) << i * width;
        memcpy(planes + plane * PLANE, &word, 4);
    }
}

ALWAYS_INLINE void put_chunk(Form f, const Fields *fields, int row, Panel panel, int first) {
    uint8_t *header = header_at(f, panel, first);
    if (f.scaling == POWER) header[row] = fields->header[0];
    for (int i = 0; i < header_bytes(f) / PANEL / 2; i++)
        memcpy(header + 2 * (i * PANEL + row), fields->header + 2 * i, 2);
    for (int b = 0; b < chunk_blocks(f); b++) {
        uint8_t *block = block_at(f, panel, first + b);
        const uint8_t *codes = fields->codes + b * BLOCK;
        put_planes(block + 4 * row, codes, low_bits(f), 0);
        put_planes(block + low_bits(f) * PLANE + 4 * row, codes, f.bits - low_bits(f), low_bits(f));
        for (int g = 0; tail_bytes(f) && g < BLOCK / f.group; g++) {
            uint8_t *tail = block + f.bits * PLANE + g * tail_bytes(f);
            tail[row] = fields->sub[b * BLOCK / f.group + g];
            if (f.scaling == SUB_MIN) tail[PANEL + row] = fields->min[b * BLOCK / f.group + g];
        }
    }
}

ALWAYS_INLINE void pack_quantised(Form f, const Matrix *m, const uint8_t *stored, int row,
                                  Panel panel) {
    for (int b = 0; b < m->columns / BLOCK; b += chunk_blocks(f)) {
        Fields fields;
        if (stored) m->type->parse(stored + b / chunk_blocks(f) * m->type->bytes, m->grid, &fields);
        else fields = (Fields){0};
        put_chunk(f, &fields, row, panel, b);
    }
}

ALWAYS_INLINE void pack_floats(int size, int columns, const uint8_t *stored, int row, Panel panel) {
    for (int c = 0; c < round_up(columns, BLOCK); c++) {
        uint32_t value = 0;
        if (stored && c < columns) memcpy(&value, stored + c * size, (size_t)size);
        memcpy(floats_at(size, panel, c / BLOCK, c % BLOCK) + row * size, &value, (size_t)size);
    }
}

static void pack_row(const Matrix *m, const uint8_t *stored, int row, Panel panel) {
    switch (m->type->form) {
#define X(name, ...) \
    case FORM_##name: pack_quantised((Form){__VA_ARGS__}, m, stored, row, panel); break;
        EACH_FORM(X)
#undef X
    case FORM_F32: pack_floats(4, m->columns, stored, row, panel); break;
    default: pack_floats(2, m->columns, stored, row, panel);
    }
}

size_t stored_row_bytes(const Matrix *m) {
    return (size_t)(m->columns / m->type->columns) * (size_t)m->type->bytes;
}

static size_t count_blocks(const Matrix *m, int panels) {
    return (size_t)panels * (size_t)ceil_div(m->columns, BLOCK);
}

/* An odd number of cache lines, so that the stripes fall in different cache sets. */
static size_t stripe_bytes(const Matrix *m, int panels) {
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
    return (Panel){data, data + STRIPES * stripe, stripe, 0};
}

static int count_panels(const Matrix *m) { return 2 * ceil_div(m->rows, 2 * PANEL); }

size_t matrix_bytes(const Matrix *m) {
    int panels = count_panels(m);
    return m->type->grid_bytes ? (size_t)panels * PANEL * stored_row_bytes(m)
                               : packed_bytes(m, panels);
}

static void pack_rows(const Matrix *m, Panel panel, int first, int count, const uint8_t *stored) {
    for (int row = first; row < first + count; row++) {
        panel.first = count_blocks(m, row / PANEL);
        pack_row(m, stored ? stored + (row - first) * stored_row_bytes(m) : NULL, row % PANEL,
                 panel);
    }
}

void matrix_load(const Matrix *m, int first, int count, const uint8_t *stored) {
    int padding = first + count == m->rows ? count_panels(m) * PANEL - m->rows : 0;
    size_t row_bytes = stored_row_bytes(m);
    if (m->grid) {
        memcpy(m->data + first * row_bytes, stored, count * row_bytes);
        memset(m->data + m->rows * row_bytes, 0, padding * row_bytes);
        return;
    }
    Panel panel = first_panel(m, m->data, count_panels(m));
    pack_rows(m, panel, first, count, stored);
    pack_rows(m, panel, m->rows, padding, NULL);
}

size_t matrix_scratch(const Matrix *m) { return m->grid ? (packed_bytes(m, 2) + 63) / 64 * 64 : 0; }

void matrix_panels(const Matrix *m, int pair, uint8_t *scratch, Panel out[2]) {
    if (m->grid) {
        out[0] = first_panel(m, scratch, 2);
        pack_rows(m, out[0], 0, 2 * PANEL, m->data + pair * 2 * PANEL * stored_row_bytes(m));
    } else {
        out[0] = first_panel(m, m->data, count_panels(m));
        out[0].first = count_blocks(m, 2 * pair);
    }
    out[1] = out[0];
    out[1].first += count_blocks(m, 1);
}
