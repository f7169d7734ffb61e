/* Runs the native ops without Python, so that an emulator can run them.
 *
 * Usage: runner ISA. It reads cases from standard input, each a line of text and then raw arrays,
 * and writes the results to standard output as float32.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "op_experts.h"
#include "op_index.h"
#include "op_scan.h"
#include "system.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

static void require(bool holds) {
    if (!holds) exit(3);
}

static void *zeros(size_t bytes) {
    void *data = aligned_new(64, (bytes + 63) / 64 * 64);
    require(data);
    return memset(data, 0, bytes);
}

static void *take(size_t bytes) {
    void *data = zeros(bytes);
    require(fread(data, 1, bytes, stdin) == bytes);
    return data;
}

static float *floats(int count) { return take(sizeof(float) * count); }
static void give(const float *values, int count) { fwrite(values, sizeof *values, count, stdout); }

/* A square matrix: its last row, its product with ever more tokens, and MLPs and experts of it. */
static void products(Context *context, const char *type, int size, int tokens) {
    Matrix m = {.type = weight_type(type), .rows = size, .columns = size};
    const Matrix *stack[] = {&m};
    require(m.type);
    if (has_grid(m.type->form)) m.points = take(4 * grid_points(m.type->form));
    m.data = zeros(matrix_bytes(&m));
    matrix_load(context->kernels, &m, 0, size, take(size * stored_row_bytes(&m)));
    Norm norm = {floats(size), 1e-5f};
    float *x = floats(tokens * size), *out = zeros(sizeof(float) * tokens * size);
    Output result = {out, false, 1};
    require(op_take_row(context, &m, size - 1, out));
    give(out, size);
    for (int done = 0, count = 1; done < tokens; done += count, count += count / 2 + 1) {
        count = least(count, tokens - done);
        require(op_linear(context, (Source){x + done * size, NULL}, count, norm, stack, 1, NULL,
                          result));
        give(out, count * size);
    }
    Mlp mlp = {.matrices = {&m, &m, &m}}, experts[] = {mlp, mlp, mlp, mlp, mlp, mlp};
    for (Activation activation = {SILU, 1}; activation.kind <= RELU2; activation.kind++) {
        require(op_gated_mlp(context, x, 3, norm, &mlp, activation, result));
        give(out, 3 * size);
    }
    if (size >= 256 && strcmp(type, "Q4_K")) return;
    int32_t *ids = zeros(sizeof *ids * tokens * 3);
    float *weights = zeros(sizeof *weights * tokens * 3);
    op_route(context, &(Routing){6, 3, 1, 1, false, true, 1, NULL, NULL, false, NULL}, x, tokens,
             ids, weights);
    memset(out, 0, sizeof(float) * tokens * size);
    require(op_experts(context, x, tokens, experts, 6, (Activation){SILU, 0},
                       (Choices){3, ids, weights, {0, 6}}, out));
    give(out, tokens * size);
}

/* One KV head with five queries a token: a prompt, and then one token more. */
static void attention(Context *context, const char *cache, int dim, int tokens) {
    CacheType type = !strcmp(cache, "f32")   ? CACHE_F32
                     : !strcmp(cache, "f16") ? CACHE_F16
                                             : CACHE_Q8_0;
    AttentionSpec spec = {5, 1, 90, 0.25f, 0, head_layout(type, dim, 0), .rotary = dim};
    uint8_t **pages = zeros(sizeof *pages * ceil_div(tokens, PAGE_TOKENS));
    for (int i = 0; i < ceil_div(tokens, PAGE_TOKENS); i++) pages[i] = zeros(spec.layout.bytes);
    Run runs[] = {{pages, 0, tokens - 1, 0}, {pages, tokens - 1, 1, 0}};
    float *qkv = floats(tokens * 7 * dim), *rotation = floats(tokens * dim);
    float *out = zeros(sizeof(float) * tokens * 5 * dim);
    for (Run *run = runs; run < runs + 2; run++) {
        int at = run->start * dim;
        require(op_attend(context, &spec, qkv + 7 * at, rotation + at, run, 1, (Sight){0},
                          out + 5 * at));
    }
    give(out, tokens * 5 * dim);

    /* 70 tokens for a gated head with a sink, and 70 for three latent heads. */
    Run run = {pages, 0, 70, 0};
    spec = (AttentionSpec){
        1, 1, 0, 0.25f, 2, spec.layout, .sinks = rotation, .gated = true, .rotary = 8};
    require(op_attend(context, &spec, floats(70 * 4 * dim), rotation, &run, 1, (Sight){0}, out));
    give(out, 70 * dim);
    spec = (AttentionSpec){3, 1, 0, 0.25f, 0, head_layout(type, dim, dim - 8), .rotary = 8};
    for (int i = 0; i < 2; i++) pages[i] = zeros(spec.layout.bytes);
    require(op_attend(context, &spec, floats(70 * 4 * dim), rotation, &run, 1, (Sight){0}, out));
    give(out, 70 * 3 * (dim - 8));
}

/* Five heads choose 70 positions, by keys that are also the latent keys which they attend to. */
static void sparse(Context *context, const char *cache, int dim, int tokens) {
    CacheType type = !strcmp(cache, "f16") ? CACHE_F16 : CACHE_Q8_0;
    AttentionSpec spec = {5, 1, 0, 0.25f, 0, head_layout(type, dim, dim), .rate = 1};
    Run run = {zeros(sizeof(uint8_t *) * ceil_div(tokens, PAGE_TOKENS)), 0, tokens, 0};
    for (int i = 0; i < ceil_div(tokens, PAGE_TOKENS); i++) run.pages[i] = zeros(spec.layout.bytes);
    float *qkv = floats(tokens * 6 * dim), *out = zeros(sizeof(float) * tokens * 5 * dim);
    int32_t *chosen = zeros(sizeof *chosen * tokens * 71);
    op_store(context, &spec, qkv, &run, tokens);
    require(op_choose(context, &spec, qkv, qkv, (Choice){70, false}, &run, tokens, chosen));
    spec.layout.sparse = true;
    require(
        op_attend(context, &spec, qkv, NULL, &run, 1, (Sight){.chosen = chosen, .most = 70}, out));
    give(out, tokens * 5 * dim);
}

/* Six heads over two key heads, or six for kda: a prompt, and then one token more. */
static void scans(Context *context, const char *rule, int value_dim, int tokens) {
    ScanSpec spec = {.delta = strcmp(rule, "mamba"),
                     .by_row = !strcmp(rule, "kda"),
                     .heads = 6,
                     .key_heads = strcmp(rule, "kda") ? 2 : 6,
                     .key_dim = 24,
                     .value_dim = value_dim,
                     .taps = 4};
    int channels = (int)scan_channels(&spec), width = (int)scan_row_width(&spec),
        values = 6 * value_dim;
    spec.conv = floats(4 * channels);
    spec.conv_bias = spec.delta ? NULL : floats(channels);
    spec.step_bias = floats((int)scan_steps(&spec));
    spec.rate = floats(6);
    spec.skip = spec.delta ? NULL : floats(6);
    spec.norm = (Norm){floats(spec.delta ? value_dim : values), 1e-5f};
    float *rows = floats(tokens * width), *out = zeros(sizeof(float) * tokens * values);
    float *state = zeros(sizeof(float) * scan_state_floats(&spec));
    int last = tokens - 1;
    require(op_scan(context, &spec, rows, &(ScanRun){state, last}, 1, out));
    require(
        op_scan(context, &spec, rows + last * width, &(ScanRun){state, 1}, 1, out + last * values));
    give(out, tokens * values);
}

static void convolution(Context *context, const char *rule, int channels, int tokens) {
    ScanSpec spec = {.conv_only = !strcmp(rule, "conv"),
                     .heads = 1,
                     .key_heads = 1,
                     .value_dim = channels,
                     .taps = 3};
    spec.conv = floats(3 * channels);
    float *rows = floats(tokens * 3 * channels), *out = zeros(sizeof(float) * tokens * channels);
    ScanRun run = {zeros(sizeof(float) * scan_state_floats(&spec)), tokens};
    require(op_scan(context, &spec, rows, &run, 1, out));
    give(out, tokens * channels);
}

int main(int argc, char **argv) {
#ifdef _WIN32
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
#endif
    int i = 0, size, tokens;
    while (argc == 2 && usable_kernels(i) && strcmp(usable_kernels(i)->name, argv[1])) i++;
    require(argc == 2 && usable_kernels(i));
    Context *context = context_new(usable_kernels(i), 2);
    char op[16], type[16];
    while (scanf("%15s %15s %d %d", op, type, &size, &tokens) == 4 && getchar() == '\n')
        (!strcmp(op, "products")      ? products
         : !strcmp(op, "scans")       ? scans
         : !strcmp(op, "convolution") ? convolution
         : !strcmp(op, "sparse")      ? sparse
                                      : attention)(context, type, size, tokens);
    context_free(context);
    return 0;
}
