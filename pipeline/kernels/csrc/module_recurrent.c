/* The module's recurrent scans. */
#include "module.h"

PyMethodDef recurrent_functions[] = {{NULL, NULL, 0, NULL}};
