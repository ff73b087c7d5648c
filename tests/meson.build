subdir('programs')
subdir('fuzz')
