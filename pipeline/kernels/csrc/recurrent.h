/* The kernels of the recurrent scans. */
#pragma once

#include "forms.h"

typedef struct {
    int unused;
} RecurrentKernels;
