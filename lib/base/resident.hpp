#pragma once

#include <rpdk/error.hpp>

#include "base/bytes.hpp"

namespace rpdk {

/// Faults memory in, so that the data path never will, and so proves that it is mapped with the rights needed.
Result<> make_resident(Bytes memory, bool writable);

}  // namespace rpdk
