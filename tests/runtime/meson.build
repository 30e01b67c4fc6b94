foreach name : ['base', 'device', 'stream', 'memory', 'thread_pool', 'staging', 'failures']
  program = executable(
    name + '_test',
    name + '_test.c',
    dependencies: [cmocka, mircuda_internal_dep, name == 'failures' ? faults_dep : mock_dep],
  )
  test('runtime ' + name, program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 120)
endforeach

foreach name, file : {'runtime': 'gpu_test', 'ordering': 'ordering_gpu_test'}
  program = executable(
    file,
    file + '.c',
    dependencies: [cmocka, mircuda_internal_dep],
    include_directories: test_includes,
  )
  test(name, program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 120)
endforeach
