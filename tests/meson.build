gtest = [dependency('gtest'), dependency('gmock')]

subdir('conformance')
subdir('tools')
subdir('bench')
