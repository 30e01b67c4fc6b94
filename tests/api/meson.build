test(
  'api',
  executable(
    'api_test',
    'api_test.c',
    dependencies: cmocka,
    include_directories: [public_includes, test_includes],
  ),
  depends: libmircuda.get_shared_lib(),
  env: test_env + {
    'CC': ' '.join(cc.cmd_array()),
    'CXX': find_program('c++').full_path(),
    'NM': find_program('nm').full_path(),
    'INCLUDE': meson.project_source_root() / 'include',
    'LIBRARY': libmircuda.get_shared_lib().full_path(),
  },
  protocol: 'tap',
  suite: 'host',
  timeout: 120,
)
