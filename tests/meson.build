subdir('programs')
subdir('fuzz')
subdir('gpu')
subdir('unit')
