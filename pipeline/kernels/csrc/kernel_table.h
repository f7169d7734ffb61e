/* Included by each instruction set after its vector layer: compiles every kernel over it. */
#pragma once

#include "kernel_attention.h"
#include "kernel_encoder.h"
#include "kernel_layouts.h"
#include "kernel_matmul.h"
#include "kernel_recurrent.h"
#include "kernel_rows.h"

#define KERNEL_TABLE(name)                                                                        \
    {                                                                                             \
        name, rms_norm, quantise, unpack, activate, soft_cap, exponentiate, multiply, dequantise, \
            pack, ATTENTION_KERNELS, RECURRENT_KERNELS, ENCODER_KERNELS                           \
    }
