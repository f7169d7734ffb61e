/* The stored types. kernel_layouts.h has their block layouts, and block_types.py their rows. */
#include "weight_types.h"

#include <string.h>

/* The affine types of block_types.py: each width, group, type of scale and kind of offset. */
#define AFFINE_TYPE(bits, group, scale, size, ending, offset, offset_size) \
    {                                                                      \
        "INT" #bits "_G" #group "_" #scale ending, FORM_INT##bits, group,  \
            group *bits / 8 + size + offset_size, 1, {                     \
            group / 64, SCALE_##scale, offset, 1 << (bits - 1)             \
        }                                                                  \
    }
#define EACH_OFFSET(bits, group, scale, size)                  \
    AFFINE_TYPE(bits, group, scale, size, "", MIDDLE, 0),      \
        AFFINE_TYPE(bits, group, scale, size, "_Z", ZEROS, 1), \
        AFFINE_TYPE(bits, group, scale, size, "_B", BIASES, size)
#define EACH_SCALE(bits, group)                                         \
    EACH_OFFSET(bits, group, F32, 4), EACH_OFFSET(bits, group, F16, 2), \
        EACH_OFFSET(bits, group, BF16, 2)
#define EACH_GROUP(bits) EACH_SCALE(bits, 32), EACH_SCALE(bits, 64), EACH_SCALE(bits, 128)

static const WeightType TYPES[] = {
    {"F32", FORM_F32, 1, 4, 1, {0}},
    {"F16", FORM_F16, 1, 2, 1, {0}},
    {"BF16", FORM_BF16, 1, 2, 1, {0}},
    {"Q4_0", FORM_Q4_0, 32, 18, 1, {0}},
    {"Q4_1", FORM_Q4_1, 32, 20, 1, {0}},
    {"Q5_0", FORM_Q5_0, 32, 22, 1, {0}},
    {"Q5_1", FORM_Q5_1, 32, 24, 1, {0}},
    {"Q8_0", FORM_Q8_0, 32, 34, 1, {0}},
    {"Q2_K", FORM_Q2_K, 256, 84, 1, {0}},
    {"Q3_K", FORM_Q3_K, 256, 110, 1, {0}},
    {"Q4_K", FORM_Q4_K, 256, 144, 1, {0}},
    {"Q5_K", FORM_Q5_K, 256, 176, 1, {0}},
    {"Q6_K", FORM_Q6_K, 256, 210, 1, {0}},
    {"IQ4_NL", FORM_IQ4_NL, 32, 18, 1, {0}},
    {"IQ4_XS", FORM_IQ4_XS, 256, 136, 1, {0}},
    {"MXFP4", FORM_MXFP4, 32, 17, 0.5f, {0}},
    {"IQ1_S", FORM_IQ1_S, 256, 50, 0.125f, {0}},
    {"IQ1_M", FORM_IQ1_M, 256, 56, 0.125f, {0}},
    {"IQ2_XXS", FORM_IQ2_XXS, 256, 66, 0.125f, {0}},
    {"IQ2_XS", FORM_IQ2_XS, 256, 74, 0.125f, {0}},
    {"IQ2_S", FORM_IQ2_S, 256, 82, 0.125f, {0}},
    {"IQ3_XXS", FORM_IQ3_XXS, 256, 98, 0.25f, {0}},
    {"IQ3_S", FORM_IQ3_S, 256, 110, 1, {0}},
    {"Q1_0", FORM_INT1, 128, 18, 2, {2, SCALE_F16, MIDDLE, 0.5f}},
    {"Q2_0", FORM_INT2, 64, 18, 1, {1, SCALE_F16, MIDDLE, 1}},
    {"TQ2_0", FORM_INT2, 256, 66, 1, {3, SCALE_F16, MIDDLE, 1}},
    {"TQ1_0", FORM_TQ1_0, 256, 54, 1, {0}},
    {"NVFP4_S", FORM_NVFP4, 32, 18, 1, {0}},
    EACH_GROUP(4),
    EACH_GROUP(8),
};

const WeightType *weight_type(const char *name) {
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (!strcmp(TYPES[i].name, name)) return &TYPES[i];
    return NULL;
}
