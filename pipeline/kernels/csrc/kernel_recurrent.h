#pragma once

#define RECURRENT_KERNELS {0}
