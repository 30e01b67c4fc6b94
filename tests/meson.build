cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

test_includes = include_directories('.')
test_env = {
  'CMOCKA_MESSAGE_OUTPUT': 'TAP',
  'MIRCUDA_CACHE_DIR': meson.current_build_dir() / 'kernel-cache',
}

subdir('support')
subdir('mock')
subdir('api')
subdir('runtime')
subdir('jit')
subdir('checkpoint')
subdir('reference')
subdir('harness')
subdir('gemm')
subdir('ops')
subdir('moe')
subdir('attention')
subdir('tune')
subdir('command')
subdir('python')
subdir('examples')
subdir('install')
