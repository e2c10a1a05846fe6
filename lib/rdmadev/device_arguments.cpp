#include "rdmadev/device_arguments.hpp"

#include <rte_kvargs.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <span>

#include "base/failures.hpp"

namespace rpdk {

Result<DeviceArguments> DeviceArguments::parse(std::string_view text) {
    DeviceArguments arguments;
    arguments.instance_ = text.substr(0, text.find(','));
    const std::string rest{text.substr(arguments.instance_.size())};
    const std::unique_ptr<rte_kvargs, void (*)(rte_kvargs*)> list{rte_kvargs_parse(rest.c_str(), nullptr),
                                                                  rte_kvargs_free};
    if (list == nullptr) {
        return invalid("the arguments do not parse", fmt::format("give up to {} of key=value", RTE_KVARGS_MAX));
    }
    for (const rte_kvargs_pair& pair : std::span{list->pairs, list->count}) {
        if (pair.value == nullptr || *pair.value == '\0') {
            return invalid(fmt::format("'{}' has no value", pair.key), "write key=value, with commas between");
        }
        arguments.pairs_.emplace_back(pair.key, pair.value);
    }
    return arguments;
}

Result<std::string> DeviceArguments::name() const { return RPDK_TRY(text("name")).value_or(instance_); }

Result<> DeviceArguments::allow_only(std::initializer_list<std::string_view> keys) const {
    for (const auto& [key, value] : pairs_) {
        if (key != "name" && std::find(keys.begin(), keys.end(), key) == keys.end()) {
            return invalid(fmt::format("there is no argument '{}'", key),
                           fmt::format("the arguments are {} and name", comma_separated(keys)));
        }
    }
    return {};
}

std::vector<std::string> DeviceArguments::all(std::string_view key) const {
    std::vector<std::string> values;
    for (const auto& pair : pairs_) {
        if (pair.first == key) { values.push_back(pair.second); }
    }
    return values;
}

Result<std::optional<std::string>> DeviceArguments::text(std::string_view key) const {
    const std::vector<std::string> values = all(key);
    if (values.size() > 1) { return invalid(fmt::format("{}= is given {} times", key, values.size()), "give it once"); }
    return values.empty() ? std::nullopt : std::optional{values.front()};
}

Result<std::optional<std::uint32_t>> DeviceArguments::number(std::string_view key, std::uint32_t least,
                                                             std::uint32_t most) const {
    const std::optional<std::string> value = RPDK_TRY(text(key));
    if (!value) { return std::nullopt; }
    return RPDK_TRY(parse_number(key, *value, least, most));
}

Result<std::uint32_t> parse_number(std::string_view field, std::string_view text, std::uint32_t least,
                                   std::uint32_t most) {
    std::uint32_t value = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc{} || end != text.end() || value < least || value > most) {
        return invalid(fmt::format("{} is '{}'", field, text), fmt::format("give a number from {} to {}", least, most));
    }
    return value;
}

}  // namespace rpdk
