#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <functional>

#include "support/end.hpp"

namespace rpdk::shm {

using namespace std::chrono_literals;

/// Two devices on a fabric that no other process uses.
class Fabric : public testing::Test {
protected:
    static std::string name() {
        static const std::string shared_with_children = fmt::format("test{}", getpid());
        return shared_with_children;
    }
    static Result<Device> open(std::string_view more = "") {
        return Device::open(fmt::format("rdma_shm0,fabric={}{}", name(), more));
    }

    /// Polls these ends until `done`; false if that takes absurdly long.
    static bool poll_until(std::initializer_list<End*> ends, const std::function<bool()>& done) {
        for (const Time limit = Clock::now() + 20s; !done();) {
            if (Clock::now() > limit) { return false; }
            for (End* const end : ends) { end->poll(); }
        }
        return true;
    }
    static void poll_for(std::initializer_list<End*> ends, Duration time) {
        const Time limit = Clock::now() + time;
        poll_until(ends, [&] { return Clock::now() > limit; });
    }

    /// Of this process, with this label.
    static int mappings(std::string_view label) {
        std::ifstream maps{"/proc/self/maps"};
        int count = 0;
        for (std::string line; std::getline(maps, line);) { count += line.find(label) != std::string::npos ? 1 : 0; }
        return count;
    }

    Device near_device = must(open());
    Device far_device = must(open());
};

}  // namespace rpdk::shm
