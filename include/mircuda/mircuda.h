// The whole API.
#ifndef MIRCUDA_H
#define MIRCUDA_H

#include "attention.h"
#include "bank.h"
#include "base.h"
#include "checkpoint.h"
#include "config.h"
#include "dequantize.h"
#include "device.h"
#include "experts.h"
#include "fp8.h"
#include "head.h"
#include "jit.h"
#include "linear.h"
#include "matrix.h"
#include "memory.h"
#include "moe.h"
#include "moe_layer.h"
#include "router.h"
#include "stream.h"
#include "tune.h"
#include "weights.h"

#endif
