#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <rpdk/error.hpp>

namespace rpdk {

/// A device as the user typed it: "rdma_roce0,port=net_memif0,ip=192.0.2.1/24".
class DeviceArguments {
public:
    static Result<DeviceArguments> parse(std::string_view text);

    /// What comes before the first comma.
    [[nodiscard]] const std::string& instance() const noexcept { return instance_; }

    /// `name=`, or else the instance.
    Result<std::string> name() const;

    /// Refuses any key but these and `name`, so that a typing error never passes for a default.
    Result<> allow_only(std::initializer_list<std::string_view> keys) const;

    [[nodiscard]] std::vector<std::string> all(std::string_view key) const;

    /// For keys that may be given once.
    Result<std::optional<std::string>> text(std::string_view key) const;
    Result<std::optional<std::uint32_t>> number(std::string_view key, std::uint32_t least, std::uint32_t most) const;

private:
    std::string instance_;
    std::vector<std::pair<std::string, std::string>> pairs_;
};

/// A whole decimal number within bounds. `field` names it in the error.
Result<std::uint32_t> parse_number(std::string_view field, std::string_view text, std::uint32_t least,
                                   std::uint32_t most);

}  // namespace rpdk
