// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The kernels are in the header, which the ThreadSanitizer test includes too.
#include "cuda/hand_over.h"
#include "cuda/launch.h"

namespace gpu {

REGISTER_KERNEL(ask, 0);
REGISTER_KERNEL(collect, 0);

}  // namespace gpu
