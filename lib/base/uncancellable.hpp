#pragma once

#include <pthread.h>

namespace rpdk {

/// Puts off pthread_cancel(), which would otherwise unwind the program's thread from one of our system calls.
class Uncancellable {
public:
    Uncancellable() noexcept { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
    Uncancellable(const Uncancellable&) = delete;
    Uncancellable& operator=(const Uncancellable&) = delete;
    ~Uncancellable() { pthread_setcancelstate(before_, nullptr); }

private:
    int before_ = 0;
};

}  // namespace rpdk
