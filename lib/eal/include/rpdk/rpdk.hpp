#pragma once

// The whole native API.

#include <rpdk/address.hpp>
#include <rpdk/buffer.hpp>
#include <rpdk/clock.hpp>
#include <rpdk/connection.hpp>
#include <rpdk/device.hpp>
#include <rpdk/device_info.hpp>
#include <rpdk/domain.hpp>
#include <rpdk/eal.hpp>
#include <rpdk/error.hpp>
#include <rpdk/mad.hpp>
#include <rpdk/queues.hpp>
#include <rpdk/work.hpp>
