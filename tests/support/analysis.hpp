// GoogleTest's assertions as the static analyser should see them: a failure ends the path. Otherwise each assertion
// doubles the paths, and the analyser spends its whole budget for a test on how failures are printed. .ci/tidy.py puts
// this before each source that it analyses with GoogleTest; no build includes it.
#pragma once

#pragma GCC system_header  // As the macros that it replaces are in.

#include <gtest/gtest.h>

namespace rpdk::analysis {

[[noreturn]] testing::Message& failure();

bool evaluated(const auto&... /*operands*/) { return true; }

}  // namespace rpdk::analysis

#define RPDK_ASSUME(condition)    \
    GTEST_AMBIGUOUS_ELSE_BLOCKER_ \
    if (condition) {              \
    } else                        \
        ::rpdk::analysis::failure()

#undef GTEST_TEST_BOOLEAN_
#undef GTEST_PRED_FORMAT1_
#undef GTEST_PRED_FORMAT2_
#define GTEST_TEST_BOOLEAN_(condition, ...) RPDK_ASSUME(condition)
#define GTEST_PRED_FORMAT1_(predicate, a, ...) RPDK_ASSUME(::rpdk::analysis::evaluated(a))
#define GTEST_PRED_FORMAT2_(predicate, a, b, ...) RPDK_ASSUME(::rpdk::analysis::evaluated(a, b))
