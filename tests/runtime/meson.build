foreach name : ['base', 'device', 'stream', 'memory', 'crew', 'staging', 'failures']
  program = executable(
    name + '_test',
    name + '_test.c',
    dependencies: [cmocka, mircuda_internal_dep, name == 'failures' ? faults_dep : mock_dep],
  )
  test('runtime ' + name, program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 120)
endforeach

program = executable(
  'gpu_test',
  'gpu_test.c',
  dependencies: [cmocka, mircuda_internal_dep],
  include_directories: test_includes,
)
test('runtime', program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 120)
