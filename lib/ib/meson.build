sources += files('cm_lookups.cpp', 'cm_offers.cpp', 'connection_manager.cpp', 'icrc.cpp', 'roce.cpp')
