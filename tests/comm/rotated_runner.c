/* The rotated and shaped codecs without Python, for other processors and for sanitisers.
 * In: both sets of tables, then for each case its rows, width, row_bytes and the size of its statistics if
 * it is shaped, then those, its values, and rows of damaged bytes.
 * Out: its payload, the values decoded from that, and a byte for each damaged row that is 1
 * if it was refused. Every buffer has its exact size. */
#include <stdio.h>
#include <stdlib.h>

#include "shaped.h"

static void *read_new(size_t size) {
    void *data = malloc(size);
    if (!data || fread(data, size, 1, stdin) != 1) exit(2);
    return data;
}

static int encode(const Job *job, const Statistics *known, const float *x, uint8_t *payload) {
    return known ? encode_shaped(job, known, x, payload) : encode_rows(job, x, payload);
}

static int decode(const Job *job, const Statistics *known, const uint8_t *payload, float *x) {
    return known ? decode_shaped(job, known, payload, x) : decode_rows(job, payload, x);
}

int main(void) {
    Table *tables = read_new(2 * TABLES * sizeof(Table));
    for (int32_t sizes[4]; fread(sizes, sizeof sizes, 1, stdin);) {
        Job job = {sizes[3] ? tables : tables + TABLES, sizes[0], sizes[1], sizes[2], 0}, one = job;
        size_t values = job.rows * job.width, bytes = job.rows * job.row_bytes;
        void *arrays = sizes[3] ? read_new(sizes[3]) : NULL;
        Statistics statistics, *known = arrays ? &statistics : NULL;
        if (known && !find_statistics(known, arrays, sizes[3], job.width)) exit(4);
        float *x = read_new(values * sizeof(float));
        uint8_t *payload = malloc(bytes);
        if (encode(&job, known, x, payload) != DONE || decode(&job, known, payload, x) != DONE)
            exit(3);
        fwrite(payload, 1, bytes, stdout), fwrite(x, sizeof(float), values, stdout);
        one.rows = 1;
        for (int row = 0; row < job.rows; row++) {
            uint8_t *damaged = read_new(job.row_bytes);
            putchar(decode(&one, known, damaged, x + values - job.width) != DONE);
            free(damaged);
        }
        free(x), free(payload), free(arrays);
    }
    free(tables);
}
