// The whole API.
#ifndef MIRCUDA_H
#define MIRCUDA_H

#include "base.h"
#include "checkpoint.h"
#include "dequantize.h"
#include "device.h"
#include "jit.h"
#include "linear.h"
#include "matrix.h"
#include "memory.h"
#include "stream.h"
#include "weights.h"

#endif
