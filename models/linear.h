#pragma once

#include "ops/matmul/linear.h"
