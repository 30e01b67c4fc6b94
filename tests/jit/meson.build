foreach name : ['cache', 'kernel']
  program = executable(
    name + '_test',
    name + '_test.c',
    dependencies: [cmocka, mircuda_internal_dep, mock_dep],
  )
  test('jit ' + name, program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 120)
endforeach

probe = executable('probe', 'probe.c', dependencies: [mircuda_dep, threads])
test(
  'jit process',
  executable(
    'process_test',
    'process_test.c',
    dependencies: cmocka,
    include_directories: [internal_includes, test_includes],
  ),
  depends: [probe, mock_driver, mock_nvrtc, mock_builtins],
  env: mock_env + {'PROBE': probe.full_path(), 'FAKE': mock_nvrtc.full_path(),
                   'BUILTINS': mock_builtins.full_path()},
  protocol: 'tap',
  suite: 'host',
  timeout: 120,
)
