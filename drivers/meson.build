subdir('common')
subdir('roce')
subdir('shm')
