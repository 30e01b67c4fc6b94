foreach name : ['base', 'device', 'stream', 'memory', 'staging', 'failures']
  program = executable('test_' + name, 'test_@0@.c'.format(name),
                       dependencies: [cmocka, mircuda_internal_dep, mock_dep])
  test('runtime ' + name, program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 120)
endforeach

program = executable('test_gpu', 'test_gpu.c', dependencies: [cmocka, mircuda_internal_dep],
                     include_directories: test_includes)
test('runtime', program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 120)
