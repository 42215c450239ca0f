// Double rectified linear units (Tubiana, Cocco and Monasson, 2019).
#pragma once

#include "common/units/rectified.h"

namespace fastrbm {

template <class Math>
using DReLU = Rectified<Math, /*kNumber=*/4, /*kSides=*/2>;

}  // namespace fastrbm
