subdir('programs')
subdir('fuzz')
subdir('gpu')
