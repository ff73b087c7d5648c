if is_variable('muster_dep')
  subdir('programs')
endif
