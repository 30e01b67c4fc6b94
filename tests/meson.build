cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

test_includes = include_directories('.')

subdir('mock')
subdir('runtime')
subdir('jit')
subdir('checkpoint')
subdir('reference')
