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

ALWAYS_INLINE void put_chunk(Form f, const Fields *fields, int row, uint8_t *chunk) {
    if (f.scaling == POWER) chunk[row] = fields->header[0];
    for (int i = 0; i < header_bytes(f) / PANEL / 2; i++)
        memcpy(chunk + 2 * (i * PANEL + row), fields->header + 2 * i, 2);
    for (int b = 0; b < chunk_blocks(f); b++) {
        uint8_t *block = chunk + header_bytes(f) + b * block_bytes(f);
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
                                  uint8_t *panel) {
    for (int c = m->columns / m->type->columns; c--;) {
        Fields fields;
        m->type->parse(stored, m->grid, &fields);
        put_chunk(f, &fields, row, panel);
        stored += m->type->bytes;
        panel += chunk_bytes(f);
    }
}

ALWAYS_INLINE void pack_floats(size_t size, int columns, const uint8_t *stored, int row,
                               uint8_t *panel) {
    for (size_t c = 0; c < (size_t)columns; c++)
        memcpy(panel + (c * PANEL + (size_t)row) * size, stored + c * size, size);
}

static void pack_row(const Matrix *m, const uint8_t *stored, int row, uint8_t *panel) {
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

static size_t resident_panel_bytes(const Matrix *m) {
    return m->grid ? PANEL * stored_row_bytes(m) : panel_bytes(m->type->form, m->columns);
}

size_t matrix_bytes(const Matrix *m) {
    return (size_t)ceil_div(m->rows, PANEL) * resident_panel_bytes(m);
}

void matrix_load(const Matrix *m, int first, int count, const uint8_t *stored) {
    uint8_t *panels = m->data + (size_t)(first / PANEL) * resident_panel_bytes(m);
    if (m->grid) {
        memcpy(panels, stored, (size_t)count * stored_row_bytes(m));
        return;
    }
    for (int i = 0; i < count; i++, stored += stored_row_bytes(m))
        pack_row(m, stored, i % PANEL, panels + (size_t)(i / PANEL) * resident_panel_bytes(m));
}

size_t matrix_panel_scratch(const Matrix *m) {
    return m->grid ? panel_bytes(m->type->form, m->columns) : 0;
}

const uint8_t *matrix_panel(const Matrix *m, int panel, uint8_t *scratch) {
    const uint8_t *data = m->data + (size_t)panel * resident_panel_bytes(m);
    if (!m->grid) return data;
    for (int row = 0; row < PANEL; row++, data += stored_row_bytes(m))
        pack_row(m, data, row, scratch);
    return scratch;
}
