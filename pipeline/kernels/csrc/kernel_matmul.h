/* Two panels times some tokens.
 *
 * A tile is one or both panels by a few tokens. Few tokens are bound by memory, and a tile decodes
 * weights as it meets them. Many are bound by arithmetic, so the first tile also keeps what it
 * decodes, a slab of columns at a time, in the first-level cache. To the tiles that follow, that is
 * just another form. A grid form or TQ1_0 is always expanded first, by a loop of its own.
 */
#pragma once

#include "kernel_grids.h"

enum {
    SLAB_BLOCKS = 16,
    SMALL_TILE = 4,
    FLOAT_TILE = ACCUMULATORS / PARTS > 12 ? 12 : ACCUMULATORS / PARTS,
};

/* A token's row. A tile that runs past the last token repeats it. */
INLINE int tile_token(const Activations *x, int token) {
    token = least(token, x->tokens - 1);
    return x->rows ? x->rows[token] : token;
}

/* Starts a tile at a block of `x`, with the sums so far. */
INLINE Tile begin_tile(int panels, int tokens, const Activations *x, int token, int block,
                       const float *out, TileSums sums) {
    Tile tile = {.panels = panels, .tokens = tokens};
    UNROLLED_FOR (int t = 0; t < tokens; t++) {
        tile.x[t] = x->quantised + (size_t)tile_token(x, token + t) * x->blocks + block;
        UNROLLED_FOR (int h = 0; h < panels * PARTS; h++)
            sums[t][h] = vf_load(out + (token + t) * BLOCK + h * LANES);
    }
    return tile;
}

INLINE void end_tile(const Tile *tile, int token, TileSums sums, float *out) {
    UNROLLED_FOR (int t = 0; t < tile->tokens; t++)
        UNROLLED_FOR (int h = 0; h < tile->panels * PARTS; h++)
            vf_store(out + (token + t) * BLOCK + h * LANES, sums[t][h]);
}

INLINE void prefetch_block(Form f, Panel panel, int block) {
    prefetch_weights(header_at(f, panel, block), 0, 1);
    prefetch_weights(block_at(f, panel, block), 0, block_bytes(f));
}

/* Past a panel's end, goes on into the panel that takes its place in the next tile. */
INLINE int onwards(int block, int blocks) {
    return block < blocks ? block : block + (TILE_PANELS - 1) * blocks;
}

/* All the tokens in one tile, straight from memory. One panel at a time keeps each stripe one
 * stream. */
INLINE void stream_tiles(FormId id, Form f, const Panel panels[], const Activations *x, int tokens,
                         float *restrict out) {
    _Alignas(64) uint8_t chunk[GRID_CHUNK][EXPANDED_BLOCK_BYTES];
    const int ahead = weights_ahead(tokens, f.bits);
    ROLLED_FOR (int p = 0; p < 2; p++, out += PANEL) {
        Panel panel = panels[p];
        TileSums sums;
        Tile tile = begin_tile(1, tokens, x, 0, 0, out, sums);
        for (int b = 0, blocks = x->blocks; b < blocks; b++) {
            if (is_expanded_first(f)) {
                if (b % GRID_CHUNK == 0) expand_grid(id, panels + p, b, *chunk, sizeof *chunk);
                tile.blocks[0] = chunk[b % GRID_CHUNK];
            } else {
                tile.headers[0] = header_at(f, panel, b);
                tile.blocks[0] = block_at(f, panel, b);
                prefetch_weights(tile.headers[0], ahead / 3, 1);
                prefetch_weights(tile.blocks[0], ahead, block_bytes(f));
                hold_factors(f, &tile, b);
            }
            multiply_block(is_expanded_first(f) ? expanded(f) : f, &tile, sums);
            UNROLLED_FOR (int t = 0; t < tokens; t++) tile.x[t]++;
        }
        end_tile(&tile, 0, sums, out);
    }
}

/* As stream_tiles, for one token and a form whose chunks have one block in each stripe.
 * Addresses then only need adding to, which shows in the time where arithmetic is the bound. */
INLINE void stream_chunks(Form f, const Panel panels[], const Activations *x, float *restrict out) {
    const int ahead = weights_ahead(1, f.bits);
    ROLLED_FOR (int p = 0; p < 2; p++, out += PANEL) {
        TileSums sums;
        Tile tile = begin_tile(1, 1, x, 0, 0, out, sums);
        const uint8_t *first = block_at(f, panels[p], 0);
        const size_t stripe = panels[p].stripe_bytes;
        tile.headers[0] = header_at(f, panels[p], 0);
        for (int left = x->blocks; left > 0; left -= STRIPES, first += block_bytes(f)) {
            prefetch_weights(tile.headers[0], ahead / 3, 1);
            hold_factors(f, &tile, 0);
            tile.headers[0] += header_bytes(f);
            ROLLED_FOR (int i = 0; i < STRIPES; i++, tile.x[0]++) {
                tile.blocks[0] = first + i * stripe;
                prefetch_weights(tile.blocks[0], ahead, block_bytes(f));
                multiply_block(f, &tile, sums);
            }
        }
        end_tile(&tile, 0, sums, out);
    }
}

/* Spreads the fetching of the next slab evenly over the work on this one: a burst would stall. */
typedef struct {
    const Panel *panels;
    int first; /* the next slab's first block */
    unsigned fetched;
    int credit, steps; /* a step is one block of one tile */
} Fetcher;

INLINE void fetch_step(Form f, Fetcher *next) {
    for (next->credit += SLAB_BLOCKS * TILE_PANELS; next->credit > 0; next->credit -= next->steps) {
        unsigned i = next->fetched++;
        prefetch_block(f, next->panels[i % TILE_PANELS], next->first + (int)(i / TILE_PANELS));
    }
}

/* A slab's first tile fills it. */
INLINE void slab_tile(Form f, bool fills, uint8_t *slab, const Activations *x, int token,
                      int tokens, int from, int count, Fetcher *next, float *restrict out) {
    TileSums sums;
    Tile tile = begin_tile(TILE_PANELS, tokens, x, token, from, out, sums);
    tile.expands = fills;
    tile.zipped = !fills && !is_expanded_first(f);
    for (int b = from; b < from + count; b++) {
        fetch_step(f, next);
        UNROLLED_FOR (int p = 0; p < TILE_PANELS; p++, slab += block_bytes(expanded(f))) {
            tile.expansions[p] = slab;
            tile.headers[p] = fills ? header_at(f, next->panels[p], b) : NULL;
            tile.blocks[p] = fills ? block_at(f, next->panels[p], b) : slab;
        }
        if (fills) hold_factors(f, &tile, b);
        multiply_block(fills ? f : expanded(f), &tile, sums);
        UNROLLED_FOR (int t = 0; t < tokens; t++) tile.x[t]++;
    }
    end_tile(&tile, token, sums, out);
}

/* TILE_PANELS panels times many tokens. */
INLINE void multiply_slabs(FormId id, Form f, const Panel panels[], const Activations *x,
                           float *restrict out) {
    _Alignas(64) uint8_t slab[SLAB_BLOCKS * TILE_PANELS * EXPANDED_BLOCK_BYTES];
    int tiles = ceil_div(x->tokens, SLAB_TILE);
    for (int from = 0; from < x->blocks; from += SLAB_BLOCKS) {
        int count = least(SLAB_BLOCKS, x->blocks - from);
        Fetcher next = {panels, onwards(from + count, x->blocks), 0, 0, tiles * count};
        const int size = block_bytes(expanded(f)), filled = !is_expanded_first(f);
        if (filled) slab_tile(f, true, slab, x, 0, SLAB_TILE, from, count, &next, out);
        for (int b = 0; !filled && b < count; b += GRID_CHUNK)
            for (int p = 0; p < TILE_PANELS; p++)
                expand_grid(id, panels + p, from + b, slab + (b * TILE_PANELS + p) * size,
                            TILE_PANELS * size);
        for (int tile = filled, token = filled * SLAB_TILE; tile < tiles; tile++) {
            /* The last tiles are small ones, where those reach the last token. */
            if (SLAB_TILE > 4 && (tiles - tile) * SMALL_TILE >= x->tokens - token) {
                slab_tile(f, false, slab, x, token, SMALL_TILE, from, count, &next, out);
                token += SMALL_TILE;
            } else {
                slab_tile(f, false, slab, x, token, SLAB_TILE, from, count, &next, out);
                token += SLAB_TILE;
            }
        }
    }
}

INLINE void multiply_quantised(FormId id, Form f, const Panel panels[], const Activations *x,
                               float *restrict out) {
    if (x->tokens == 1 && f.grid.columns) {
        const QuantBlock *row = x->quantised + (size_t)tile_token(x, 0) * x->blocks;
        ROLLED_FOR (int p = 0; p < 2; p++)
            multiply_grid(f, panels + p, row, x->blocks, out + p * PANEL);
        return;
    }
    /* With a header for every block, asking how to read each one shows in the time. The usual
     * type of that kind, which is Kimi K2.5's, gets a loop that does not ask. */
    if (x->tokens == 1 && id == FORM_INT4 && !f.affine.span && f.affine.scale == SCALE_BF16 &&
        f.affine.offset == MIDDLE) {
        f.affine = (Affine){0, SCALE_BF16, MIDDLE, 8};
        return stream_tiles(id, f, panels, x, 1, out);
    }
    if (x->tokens == 1 && id == FORM_INT4 && 1 << f.affine.span == STRIPES)
        return stream_chunks(f, panels, x, out);
    if (x->tokens == 1) return stream_tiles(id, f, panels, x, 1, out);
    if (x->tokens == 2 && STREAM_TILE > 2) return stream_tiles(id, f, panels, x, 2, out);
    if (x->tokens <= 4 && STREAM_TILE > 4) return stream_tiles(id, f, panels, x, 4, out);
    if (x->tokens <= 6 && STREAM_TILE > 6) return stream_tiles(id, f, panels, x, 6, out);
    if (x->tokens <= STREAM_TILE) return stream_tiles(id, f, panels, x, STREAM_TILE, out);
    ROLLED_FOR (int p = 0; p < 2; p += TILE_PANELS)
        multiply_slabs(id, f, panels + p, x, out + p * PANEL);
}

INLINE vf load_floats(FormId form, const uint8_t *weights, int index) {
    if (form == FORM_F32) return vf_load(weights + 4 * index);
    if (form == FORM_F16) return vf_load_f16(weights + 2 * index);
    return (vf)vi_shift(vi_load_u16(weights + 2 * index), 16);
}

/* Each block is summed apart and then added, so that successive blocks overlap in the processor. */
INLINE void float_tile(FormId form, Panel panel, const Activations *x, int token, int tile,
                       int from, int end, float *restrict out) {
    const int run = BLOCK / STRIPES, size = float_bytes(form), ahead = weights_ahead(1, 8 * size);
    const float *rows[FLOAT_TILE];
    UNROLLED_FOR (int t = 0; t < tile; t++)
        rows[t] = x->values + tile_token(x, token + t) * float_stride(x->blocks) * BLOCK;
    for (int b = from; b < end; b++) {
        vf sums[FLOAT_TILE][PARTS];
        UNROLLED_FOR (int t = 0; t < tile; t++)
            UNROLLED_FOR (int h = 0; h < PARTS; h++) sums[t][h] = (vf){0};
        UNROLLED_FOR (int column = 0; column < BLOCK; column += run) {
            const uint8_t *weights = floats_at(size, panel, b, column);
            prefetch_weights(weights, ahead, run * PANEL * size);
            UNROLLED_FOR (int i = 0; i < run; i++) {
                vf w[PARTS];
                UNROLLED_FOR (int h = 0; h < PARTS; h++)
                    w[h] = load_floats(form, weights, i * PANEL + h * LANES);
                UNROLLED_FOR (int t = 0; t < tile; t++)
                    UNROLLED_FOR (int h = 0; h < PARTS; h++)
                        sums[t][h] = (vf)vi_pin((vi)vf_fma(
                            w[h], vf_all((rows[t] + b * BLOCK + column)[i]), sums[t][h]));
            }
        }
        UNROLLED_FOR (int t = 0; t < tile; t++)
            UNROLLED_FOR (int h = 0; h < PARTS; h++) {
                float *o = out + (token + t) * BLOCK + h * LANES;
                vf_store(o, vf_load(o) + sums[t][h]);
            }
    }
}

INLINE void multiply_floats(FormId form, Panel panel, const Activations *x, float *restrict out) {
    const int slab = 2 * SLAB_BLOCKS / float_bytes(form); /* 16 KiB */
    for (int from = 0; from < x->blocks; from += slab)
        for (int token = 0; token < x->tokens; token += FLOAT_TILE) {
            int left = x->tokens - token, end = least(from + slab, x->blocks);
            if (left == 1 && FLOAT_TILE > 1) float_tile(form, panel, x, token, 1, from, end, out);
            else if (left == 2 && FLOAT_TILE > 2)
                float_tile(form, panel, x, token, 2, from, end, out);
            else if (left <= 4 && FLOAT_TILE > 4)
                float_tile(form, panel, x, token, 4, from, end, out);
            else float_tile(form, panel, x, token, FLOAT_TILE, from, end, out);
        }
}

/* A function for each form, so that each has the registers to itself. */
#define X(name, ...)                                                                          \
    KERNEL void multiply_##name(const Panel panels[], const Activations *x, float *out) {     \
        multiply_quantised(FORM_##name, (Form){__VA_ARGS__, panels->affine}, panels, x, out); \
    }
EACH_FORM(X)
#undef X

KERNEL void multiply(FormId form, const Panel panels[2], const Activations *x, float *out) {
    switch (form) {
#define X(name, ...) \
    case FORM_##name: return multiply_##name(panels, x, out);
        EACH_FORM(X)
#undef X
    default:
        for (int p = 0; p < 2; p++, out += PANEL) {
            if (form == FORM_F32) multiply_floats(FORM_F32, panels[p], x, out);
            else if (form == FORM_F16) multiply_floats(FORM_F16, panels[p], x, out);
            else multiply_floats(FORM_BF16, panels[p], x, out);
        }
    }
}

INLINE void dequantise_row(FormId id, Form f, Panel panel, int blocks, int row, float *out) {
    _Alignas(64) uint8_t chunk[GRID_CHUNK][EXPANDED_BLOCK_BYTES];
    for (int b = 0; b < blocks; b++, out += BLOCK) {
        if (is_expanded_first(f) && b % GRID_CHUNK == 0)
            expand_grid(id, &panel, b, *chunk, sizeof *chunk);
        if (is_expanded_first(f))
            dequantise_block(expanded(f), NULL, chunk[b % GRID_CHUNK], row, out);
        else dequantise_block(f, header_at(f, panel, b), block_at(f, panel, b), row, out);
        for (int i = 0; scales_rows(id) && i < BLOCK; i++) out[i] *= panel.row_scales[row];
    }
}

KERNEL void dequantise(FormId form, const Panel *panel, int blocks, int row, float *out) {
    switch (form) {
#define X(name, ...)                                                                               \
    case FORM_##name:                                                                              \
        dequantise_row(FORM_##name, (Form){__VA_ARGS__, panel->affine}, *panel, blocks, row, out); \
        break;
        EACH_FORM(X)
#undef X
    default:
        for (int c = 0; c < blocks * BLOCK; c++) {
            const uint8_t *column = floats_at(float_bytes(form), *panel, c / BLOCK, c % BLOCK);
            out[c] = load_floats(form, column, row / LANES * LANES)[row % LANES];
        }
    }
}
