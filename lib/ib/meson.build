sources += files('cm_offers.cpp', 'connection_manager.cpp', 'icrc.cpp', 'roce.cpp')
