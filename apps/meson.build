rpdk_perf = executable(
  'rpdk-perf',
  'perf/bandwidth.cpp',
  'perf/handshake.cpp',
  'perf/latency.cpp',
  'perf/main.cpp',
  'perf/meter.cpp',
  'perf/options.cpp',
  'perf/pattern.cpp',
  'perf/plan.cpp',
  'perf/report.cpp',
  'perf/session.cpp',
  dependencies: [rpdk_dep, fmt, dependency('CLI11'), dependency('nlohmann_json')],
  install: true,
)

subdir('run')
