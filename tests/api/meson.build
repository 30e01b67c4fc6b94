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

program = executable('moe_layer_test', 'moe_layer_test.c',
                     dependencies: [cmocka, faults_dep, reference_dep])
test('moe layer', program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 300)
