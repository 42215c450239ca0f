// Rectified linear units: the positive side of a Gaussian.
#pragma once

#include "common/units/rectified.h"

namespace fastrbm {

template <class Math>
using ReLU = Rectified<Math, /*kNumber=*/5, /*kSides=*/1>;

}  // namespace fastrbm
