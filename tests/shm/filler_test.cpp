#include "shm/filler.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace rpdk::shm {
namespace {

/// Whichever way it prefers on this machine, it tries both in each period.
TEST(Filler, CopiesExactlyAtAnyLengthAndAlignment) {
    std::mt19937 random{1};
    std::vector<std::byte> source(8192);
    std::ranges::generate(source, [&] { return static_cast<std::byte>(random() | 1); });
    Filler filler;
    for (int i = 0; i < 10'000; ++i) {
        const std::size_t length = Filler::least_bytes + random() % 3073;
        const std::size_t at = random() % 128;
        const Bytes from = Bytes{source}.subspan(random() % 128, length);
        std::vector<std::byte> target(source.size());
        std::vector<std::byte> expected = target;
        std::memcpy(&expected[at], from.data(), length);
        static_cast<void>(filler.copy(&target[at], from));
        ASSERT_EQ(std::memcmp(target.data(), expected.data(), target.size()), 0) << "copy " << i;
    }
}

}  // namespace
}  // namespace rpdk::shm
