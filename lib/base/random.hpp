#pragma once

#include <cstdint>
#include <cstdlib>

namespace rpdk {

/// From the kernel's CSPRNG, since keys, QP numbers and PSNs are all that keeps an off-path sender out.
[[nodiscard]] inline std::uint32_t secure_random() noexcept { return arc4random(); }

}  // namespace rpdk
