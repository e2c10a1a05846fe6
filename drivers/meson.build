subdir('common')
subdir('roce')
