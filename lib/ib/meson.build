sources += files('cm_lookups.cpp', 'cm_offers.cpp', 'cm_timers.cpp', 'connection_manager.cpp', 'icrc.cpp', 'roce.cpp')
