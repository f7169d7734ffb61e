/* The stored types. kernel_layouts.h has their block layouts. */
#include "weight_types.h"

#include <string.h>

static const WeightType TYPES[] = {
    {"F32", FORM_F32, 1, 4, 1},
    {"F16", FORM_F16, 1, 2, 1},
    {"BF16", FORM_BF16, 1, 2, 1},
    {"Q4_0", FORM_Q4_0, 32, 18, 1},
    {"Q4_1", FORM_Q4_1, 32, 20, 1},
    {"Q5_0", FORM_Q5_0, 32, 22, 1},
    {"Q5_1", FORM_Q5_1, 32, 24, 1},
    {"Q8_0", FORM_Q8_0, 32, 34, 1},
    {"Q2_K", FORM_Q2_K, 256, 84, 1},
    {"Q3_K", FORM_Q3_K, 256, 110, 1},
    {"Q4_K", FORM_Q4_K, 256, 144, 1},
    {"Q5_K", FORM_Q5_K, 256, 176, 1},
    {"Q6_K", FORM_Q6_K, 256, 210, 1},
    {"IQ4_NL", FORM_IQ4_NL, 32, 18, 1},
    {"IQ4_XS", FORM_IQ4_XS, 256, 136, 1},
    {"MXFP4", FORM_MXFP4, 32, 17, 0.5f},
    {"IQ1_S", FORM_IQ1_S, 256, 50, 0.125f},
    {"IQ1_M", FORM_IQ1_M, 256, 56, 0.125f},
    {"IQ2_XXS", FORM_IQ2_XXS, 256, 66, 0.125f},
    {"IQ2_XS", FORM_IQ2_XS, 256, 74, 0.125f},
    {"IQ2_S", FORM_IQ2_S, 256, 82, 0.125f},
    {"IQ3_XXS", FORM_IQ3_XXS, 256, 98, 0.25f},
    {"IQ3_S", FORM_IQ3_S, 256, 110, 1},
};

const WeightType *weight_type(const char *name) {
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (!strcmp(TYPES[i].name, name)) return &TYPES[i];
    return NULL;
}
