#include "base/bytes.hpp"

namespace rpdk {

/// Above 2 KiB glibc turns from vectors to REP MOVSB, which on AMD is a third slower between a packet and a buffer.
void copy_in_pieces(std::byte* to, Bytes from) noexcept {
    // Hidden from the compiler, which would itself emit REP MOVSB for a size that it knows.
    std::size_t piece = 2048;
    asm("" : "+r"(piece));
    for (; from.size() > piece; from = from.subspan(piece), to += piece) { std::memcpy(to, from.data(), piece); }
    std::memcpy(to, from.data(), from.size());
}

}  // namespace rpdk
